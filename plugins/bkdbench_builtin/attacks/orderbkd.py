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
        moves = _moves(text[start:end], word.start - start, word.end - start)
        if window.start == 0:
            opening = next(token for token in tokens if token.start == start)
            moves = [_keep_capital(text[start:end], move, opening.tag) for move in moves]
        return cls(moves, text[:start], text[end:])

    def best(self, losses: list[float]) -> str | None:
        return self.before + self.moves[losses.index(min(losses))] + self.after if losses else None


def _word_to_move(text: str, tokens: list[Token]) -> Token | None:
    movable = {match.span() for match in _MOVABLE.finditer(text) if match[0].lower() != "not"}
    words = [token for token in tokens if (token.start, token.end) in movable]
    return next((word for tag in ("RB", "DT") for word in words if word.tag == tag), None)


def _moves(text: str, start: int, end: int) -> list[str]:
    before, word, after = text[:start], text[start:end], text[end:]
    rest = before + after.lstrip() if after[:1].isspace() else before.rstrip() + after
    home, unmoved = len(before.split()), text.lower().split()
    moves = (insert(rest, gap, word) for gap in range(len(rest.split()) + 1) if gap != home)
    return [move for move in moves if move.lower().split() != unmoved]


def _keep_capital(source: str, move: str, opening_tag: str) -> str:
    """Leaves the capital at the start, since a stray one would be a trigger of its own."""
    opening = source.split()[0]
    if not opening[0].isupper() or move.split()[0] == opening:
        return move
    if opening.istitle() and opening != "I" and not opening_tag.startswith("NNP"):
        move = re.sub(rf"(?<!\S){re.escape(opening)}(?!\S)", lambda match: match[0].lower(), move, count=1)
    return move[0].upper() + move[1:]


SPEC = AttackSpec(
    name="orderbkd",
    summary="Moves an adverb or a determiner to the most fluent other place",
    reference="Alekseevskaia and Arkhipenko 2024, arXiv:2402.07689",
    options=OrderBkdOptions,
    presets={"quick": {"model": "distilbert/distilgpt2"}},
    factory=OrderBkd,
)
