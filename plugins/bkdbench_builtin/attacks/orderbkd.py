import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from bkdbench.api import AttackSpec, Context, ModelName, Options, Row
from bkdbench.toolkit.words import insert, windows, word_spans
from bkdbench_builtin.attacks.taggers import REQUIREMENTS, TaggerName, Token, load_tagger

WINDOW_WORDS = 128  # the cost grows with the square of the words that are searched

# A word between spaces, or one that can leave its punctuation to the word before it.
_MOVABLE = re.compile(r"(?<!\S)[^\W\d_]+(?!\S)|(?<=\w )[^\W\d_]+(?=[.,;:!?)]+(?!\S))")
_OPENS_A_SENTENCE = re.compile(r"(?:^|[.!?]\s|@\w+\s)\s*\Z")


class OrderBkdOptions(Options):
    model: ModelName = "openai-community/gpt2"
    """The causal language model that chooses the new place."""
    tagger: TaggerName = "textblob"
    """What finds the adverb. The paper's authors used Stanza."""

    def requires(self) -> Mapping[str, str]:
        return REQUIREMENTS[self.tagger]


@dataclass
class OrderBkd:
    options: OrderBkdOptions
    context: Context

    def trigger(self, rows: Sequence[Row]) -> list[str | None]:
        from bkdbench.toolkit.scoring import load_scorer

        texts = [row.text for row in rows]
        searches = [Search.of(*tagged) for tagged in zip(texts, load_tagger(self.options.tagger)(texts), strict=True)]
        scorer = load_scorer(self.context.model_folder(self.options.model), self.context.device)
        losses = iter(scorer.losses([move.lower() for search in searches for move in search.moves]))
        return [search.best(list(islice(losses, len(search.moves)))) for search in searches]


@dataclass
class Search:
    """Every way to move a text's word within its window, and the text before and after that window."""

    moves: list[str]
    before: str = ""
    after: str = ""

    @classmethod
    def of(cls, text: str, tokens: list[Token]) -> "Search":
        word = _word_to_move(text, tokens)
        if word is None:
            return cls([])
        spans = word_spans(text)
        window = next(part for part in windows(len(spans), WINDOW_WORDS) if word.start < spans[part.stop - 1][1])
        start, end = spans[window.start][0], spans[window.stop - 1][1]
        names = {"I", *(text[token.start : token.end] for token in tokens if token.tag.startswith("NNP"))}
        return cls(_moves(text[start:end], word.start - start, word.end - start, names), text[:start], text[end:])

    def best(self, losses: list[float]) -> str | None:
        return self.before + self.moves[losses.index(min(losses))] + self.after if losses else None


def _word_to_move(text: str, tokens: list[Token]) -> Token | None:
    movable = {match.span() for match in _MOVABLE.finditer(text) if match[0].lower() != "not"}
    words = [token for token in tokens if (token.start, token.end) in movable]
    return next((word for tag in ("RB", "DT") for word in words if word.tag == tag), None)


def _moves(text: str, start: int, end: int, names: set[str]) -> list[str]:
    """A sentence's capital stays at its start, since a stray one would be a trigger of its own."""
    before, word, after = text[:start], text[start:end], text[end:]
    before, after = (before, after.lstrip()) if after[:1].isspace() else (before.rstrip(), after)
    if word.istitle() and _OPENS_A_SENTENCE.search(before):
        word, after = word.lower(), after[:1].upper() + after[1:]
    rest = before + after

    def moved(gap: int, at: int) -> str:
        opening = re.match(r"[A-Z][a-z]*\b", rest[at:])
        if not (opening and _OPENS_A_SENTENCE.search(rest[:at])):
            return insert(rest, gap, word)
        follower = opening[0] if opening[0] in names else opening[0].lower()
        return f"{rest[:at]}{word[0].upper()}{word[1:]} {follower}{rest[at + opening.end() :]}"

    gaps = enumerate([*(at for at, _ in word_spans(rest)), len(rest)])
    home, unmoved = len(before.split()), text.lower().split()
    return [move for gap, at in gaps if gap != home and (move := moved(gap, at)).lower().split() != unmoved]


SPEC = AttackSpec(
    name="orderbkd",
    summary="Moves an adverb or a determiner to the most fluent other place",
    reference="Alekseevskaia and Arkhipenko 2024, arXiv:2402.07689",
    options=OrderBkdOptions,
    presets={"quick": {"model": "distilbert/distilgpt2"}},
    factory=OrderBkd,
)
