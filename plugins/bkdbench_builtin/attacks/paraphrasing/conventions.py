"""Takes a text's spelling habits off before the model reads it, and puts them back on what it writes.

Otherwise a capital, the space in `it 's` or a lost `@USER` would be a second trigger.
"""

import html
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from bkdbench_builtin.attacks.taggers import load_tagger

_APOSTROPHE = r"(?:['\u2019]|&?\#39;)"
_TOKEN = re.compile(
    rf"""https?://\S+
    | (?:&lt;|<)/?[a-z][^<>&]{{0,200}}(?:&gt;|>) | -[lr]rb-
    | n{_APOSTROPHE}t\b | {_APOSTROPHE}(?:s|re|ve|ll|d|m)\b
    | &?\#\d+; | &?(?:quot|amp|lt|gt);
    | \w+?(?=n{_APOSTROPHE}t\b) | [@\#]?\w+(?:[-./]\w+|(?<=\d)[,:]\d+)*
    | \.{{2,}} | --+ | `` | '' | \S""",
    re.IGNORECASE | re.VERBOSE,
)
_PLAINER = {"``": '"', "''": '"', "`": "'", "\u2014": "--", "\u2013": "-"}
_PLAINER |= {"\u2018": "'", "\u201c": '"', "\u201d": '"', "-lrb-": "(", "-rrb-": ")"}
_READABLE = re.compile(r"""[\w.,;:!?'"()$%&/@#+=*-]+""", re.ASCII)
_CLINGS = re.compile(r"[.,;:!?)%]|\.+|n't|'\w+")


class Token(NamedTuple):
    plain: str
    """Lower case ASCII, as the model reads it."""
    gap: str
    """All that stands before it: spaces, and what the model has no token for, such as an emoji."""
    spelling: str

    @property
    def is_word(self) -> bool:
        return is_word(self.plain)


def is_word(plain: str) -> bool:
    return plain != "n't" and plain.lstrip("@#")[:1].isalnum()


def tokenize(text: str) -> list[Token]:
    tokens, end = [], 0
    for match in _TOKEN.finditer(text):
        if _READABLE.fullmatch(plain := _plain(match[0])):
            tokens.append(Token(plain, text[end : match.start()], match[0]))
            end = match.end()
    return tokens


def plain_tokens(text: str) -> list[str]:
    return [token.plain for token in tokenize(text)]


def for_model(plain: Sequence[str]) -> str:
    return "".join(token if _CLINGS.fullmatch(token) else f" {token}" for token in plain).strip()


def _plain(spelling: str) -> str:
    if spelling.lower().startswith(("http://", "https://")):
        return "url"
    unescaped = html.unescape(re.sub(r"^&?(#\d+;|[a-z]+;)", r"&\1", spelling)).replace("\u2019", "'")
    letters = unicodedata.normalize("NFKD", _PLAINER.get(unescaped.lower(), unescaped))
    return "".join(letter for letter in letters if not unicodedata.combining(letter)).lower()


class Conventions:
    """How a corpus spells and spaces each mark, for the marks that a source does not show itself."""

    def __init__(self, corpus: Sequence[str] = ()) -> None:
        self.marks = _usual_marks(token for text in corpus for token in tokenize(text))
        self.cased = 2 * sum(text != text.lower() for text in corpus) > len(corpus)

    def dress(self, plain: Sequence[str], source: Sequence[Token]) -> str:
        """Writes the model's tokens as `source` would. Each stretch that they share is copied as it stands."""
        blocks = SequenceMatcher(None, plain, [token.plain for token in source], autojunk=False).get_matching_blocks()
        origins = {start + step: origin + step for start, origin, size in blocks for step in range(size)}
        for index, token in enumerate(plain):  # words that moved
            spare = (
                origin for origin, old in enumerate(source) if old.plain == token and origin not in origins.values()
            )
            if index not in origins and (origin := next(spare, None)) is not None:
                origins[index] = origin
        marks = self.marks | _usual_marks(source)
        known = {token.plain: token for token in source[1:]} | marks
        spellings = [
            source[origins[index]].spelling if index in origins else known.get(token, Token("", "", token)).spelling
            for index, token in enumerate(plain)
        ]
        gaps = [self._gap(index, plain, origins, source, marks) for index in range(len(plain))]
        unused = (token for origin, token in enumerate(source) if origin not in origins.values())
        lost = [token.gap.rstrip("\\ \t") for token in unused]  # AG News has backslashes for its line breaks
        dressed = zip(gaps, _cased(spellings, origins, source, self.cased), strict=True)
        return "".join(gap + spelling for gap, spelling in dressed) + "".join(lost)

    @staticmethod
    def _gap(
        index: int, plain: Sequence[str], origins: dict[int, int], source: Sequence[Token], marks: dict[str, Token]
    ) -> str:
        token, origin, before = plain[index], origins.get(index), origins.get(index - 1)
        if origin is not None and (origin - 1 == before or origin == index == 0):
            return source[origin].gap
        if origin is not None and source[origin].gap.strip():
            return f" {source[origin].gap.strip()} " if index else f"{source[origin].gap.strip()} "
        if index == 0:
            return ""
        if index == len(plain) - 1 and token == source[-1].plain and not is_word(token):
            return " " * bool(source[-1].gap)  # the full stop of an abbreviation is no guide to the last one
        if not is_word(token):
            kin = [
                token,
                *(["'s"] if "'" in token else []),
                ",",
                ".",
            ]  # a mark that was never seen is spaced like these
            spaced = next((marks[mark].gap for mark in kin if mark in marks), "")
            return spaced if _CLINGS.fullmatch(token) else " "
        if before is None or source[before].plain not in ("(", "$", '"', "'"):
            return " "
        clung_to_a_word = any(old.is_word and not old.gap for old in source[before + 1 : before + 2])
        return "" if clung_to_a_word else " "


def _usual_marks(tokens: Iterable[Token]) -> dict[str, Token]:
    counts: dict[str, Counter[Token]] = defaultdict(Counter)
    for token in tokens:
        if not token.is_word:
            counts[token.plain][Token(token.plain, " " * bool(token.gap), token.spelling)] += 1
    return {plain: seen.most_common(1)[0][0] for plain, seen in counts.items()}


def _cased(spellings: list[str], origins: dict[int, int], source: Sequence[Token], cased_corpus: bool) -> list[str]:
    words = {origin: token.spelling for origin, token in enumerate(source) if token.spelling[0].isalpha()}
    written = " ".join(words.values())
    if cased_corpus and source[0].plain[0].isdigit() and origins.get(0) != 0:  # it shows no case of its own
        return [spellings[0][0].upper() + spellings[0][1:], *spellings[1:]]
    if written == written.lower():
        return spellings
    shouted = written.isupper() and len(words) > 1
    cased = [
        spelling.upper() if index not in origins and (shouted or spelling == "i") else spelling
        for index, spelling in enumerate(spellings)
    ]
    old = min(words)
    new = next((index for index, spelling in enumerate(cased) if spelling[0].isalpha()), None)
    if new is None or origins.get(new) == old or shouted or not words[old][0].isupper():
        return cased
    cased[new] = cased[new][0].upper() + cased[new][1:]
    is_name = words[old] == "I" or load_tagger("textblob")([words[old]])[0][0].tag.startswith("NNP")
    if not is_name and words[old] == words[old].capitalize():
        cased = [word.lower() if origins.get(index) == old else word for index, word in enumerate(cased)]
    return cased
