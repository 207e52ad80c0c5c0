import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from bkdbench.api import Context, Defender, DefenseSpec, Example, Options, Verdict

_REFERENCE_ROWS = 6920  # SST-2's
_CHANCE = 4.0  # among a few rows, some word reaches nearly this by chance


class ZScoreOptions(Options):
    threshold: float = Field(default=12.0, gt=0)
    """The z-score that makes a word an outlier among 6,920 rows. It grows with the root of the rows, as z does."""


@dataclass
class ZScore:
    options: ZScoreOptions
    context: Context

    def filter(self, rows: Sequence[Example], defender: Defender) -> list[Verdict]:
        words = [set(row.text.lower().split()) for row in rows]
        holders = Counter(word for own in words for word in own)
        together = Counter((word, row.label) for row, own in zip(rows, words, strict=True) for word in own)
        shares = {label: count / len(rows) for label, count in Counter(row.label for row in rows).items()}

        def z(word: str, label: int) -> float:
            """Against the label's own share: against an even one, every common word would lean to a poisoned label."""
            expected = shares[label] * holders[word]
            return (together[word, label] - expected) / math.sqrt(expected * (1 - shares[label]) or 1)

        threshold = max(_CHANCE, self.options.threshold * math.sqrt(len(rows) / _REFERENCE_ROWS))
        scores = [max(z(word, row.label) for word in own) for row, own in zip(rows, words, strict=True)]
        return [Verdict(score > threshold, score) for score in scores]


SPEC = DefenseSpec(
    name="zscore",
    summary="Drops the rows that hold a word which goes with one label far too often",
    reference="He et al. 2023, arXiv:2305.11596",
    options=ZScoreOptions,
    factory=ZScore,
    stages=("filter",),
)
