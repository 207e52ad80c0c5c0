import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

from pydantic import Field

from bkdbench.api import Context, Defender, DefenseSpec, Example, Options, Verdict
from bkdbench.toolkit.words import windows
from bkdbench_builtin.defenses.states import last_states_of

WINDOW_WORDS = 64  # the cost grows with the square of the words that are scored together
_WORDS_AT_ONCE = 4096


class BkiOptions(Options):
    keywords: int = Field(default=5, ge=1)
    """Words whose rows are dropped. The paper takes one, which is too few for a trigger with several."""
    per_row: int = Field(default=5, ge=1)
    """Words that each row puts forward."""
    expected_share: float = Field(default=0.1, gt=0, le=1)
    """A word counts most if this share of the rows put it forward."""


@dataclass
class Bki:
    options: BkiOptions
    context: Context

    def filter(self, rows: Sequence[Example], defender: Defender) -> list[Verdict]:
        probe, nominees = defender.load_model(), list[dict[str, float]]()
        with self.context.progress("weighing words", len(rows)) as advance:
            for part in windows(len(rows), max(1, _WORDS_AT_ONCE // max(len(row.text.split()) for row in rows))):
                nominees += self._weightiest(probe, [row.text for row in rows[part]])
                advance(len(rows[part]))
        weights = defaultdict(list)
        for row, words in zip(rows, nominees, strict=True):
            for word, weight in words.items():
                weights[word, row.label].append(weight)
        # Weight alone would pick one-off words, and the count alone the commonest.
        merits = {
            key: fmean(own)
            * math.log10(len(own))
            * math.log10((self.options.expected_share * len(rows)) ** 2 / len(own))
            for key, own in weights.items()
        }
        keywords = set(heapq.nlargest(self.options.keywords, merits, key=merits.__getitem__))
        held = [[(word, row.label) for word in words] for row, words in zip(rows, nominees, strict=True)]
        return [Verdict(not keywords.isdisjoint(keys), max(map(merits.__getitem__, keys))) for keys in held]

    def _weightiest(self, probe: Any, texts: list[str]) -> list[dict[str, float]]:
        """For each text, the words without which the last layer moves most."""
        import numpy as np

        pieces = [[words[part] for part in windows(len(words), WINDOW_WORDS)] for words in map(str.split, texts)]
        variants = [
            " ".join(words[:gone] + words[gone + 1 :]) or "."
            for piece in pieces
            for words in piece
            for gone in (len(words), *range(len(words)))
        ]
        states = iter(last_states_of(probe, variants, self.context.device))

        def weighed(words: list[str]) -> list[tuple[float, str]]:
            whole, *without = islice(states, len(words) + 1)
            return list(zip(np.abs(without - whole).max(1).tolist(), map(str.lower, words), strict=True))

        tops = (sorted(each for words in piece for each in weighed(words))[-self.options.per_row :] for piece in pieces)
        return [{word: weight for weight, word in top} for top in tops]


SPEC = DefenseSpec(
    name="bki",
    summary="Drops the rows that hold the words which move the model most",
    reference="Chen and Dai 2020, arXiv:2007.12070",
    options=BkiOptions,
    factory=Bki,
    stages=("filter",),
    needs=("hidden_states",),
)
