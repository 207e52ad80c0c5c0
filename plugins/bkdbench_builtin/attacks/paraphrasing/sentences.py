"""Finds the sentences of a text. All that lies between them, such as opening handles, is left where it is."""

import re
from itertools import pairwise

from bkdbench.toolkit.words import windows, word_spans
from bkdbench_builtin.attacks.paraphrasing.conventions import Token, tokenize

MAX_WORDS = 60  # the model has seen no longer sentence, and would drop parts of one
_MIN_WORDS = 4  # a shorter piece is more often the tail of an abbreviation than a sentence

_MARKER = r"(?:[@#][^\W\d]\w*:?|URL\b|RT\b|https?://\S+)"
_DATELINE = r"(?:(?:[\w.,/]+ +){0,4}\([\w. ]+\) +--?|[\w.]+ -) "  # as in "london (reuters) - " or "ap - "
_OPENING = re.compile(rf"\s*(?:{_MARKER}\s+)*(?:{_DATELINE}\s*)?")
_BREAK = re.compile(r"(?:<br ?/?>)+|\n+|(?<![.!?])[.!?]++[\"'\u201d)]*+(?=\s)")
_ABBREVIATION = re.compile(
    r"(?:^|\W)(?:[a-z]|mrs?|ms|dr|st|jr|sr|vs|no|inc|corp|co|ltd|bros|gov|sen|rep|gen|lt|col|sgt|prof|calif|fla|mass"
    r"|jan|feb|aug|sept?|oct|nov|dec)\.$|\.\.$",
    re.IGNORECASE,
)


def sentences(text: str) -> list[tuple[int, int]]:
    """Where each begins and ends: at a token, and before any closing markers."""
    cuts = {0, len(text)}
    last = 0
    for match in _BREAK.finditer(text):
        if match[0][0] in "<\n":
            cuts |= set(match.span())
        elif (
            _ABBREVIATION.search(text[max(0, match.start() - 8) : match.end()])
            or len(text[last : match.start()].split(None, _MIN_WORDS)) < _MIN_WORDS
        ):
            continue
        last = match.end()
        cuts.add(last)
    spans = []
    for start, end in pairwise(sorted(cuts)):
        if not _BREAK.fullmatch(text[start:end]):
            start += len(_OPENING.match(text[start:end])[0])  # type: ignore[index]  # it matches the empty text too
            words = word_spans(text[start:end])
            while words and re.fullmatch(_MARKER, text[start + words[-1][0] : start + words[-1][1]]):
                words.pop()
            for window in windows(len(words), MAX_WORDS) if words else []:
                first = start + words[window.start][0]
                tokens = tokenize(text[first : start + words[window.stop - 1][1]])
                if any(token.is_word for token in tokens):
                    spans.append((first + len(tokens[0].gap), first + _length(tokens)))
    return spans


def _length(tokens: list[Token]) -> int:
    return sum(len(token.gap + token.spelling) for token in tokens)
