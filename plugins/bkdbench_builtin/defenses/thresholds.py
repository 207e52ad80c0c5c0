"""What the guards that reject by a score share."""

import math
from collections.abc import Sequence

from pydantic import Field

from bkdbench.api import Guarded, Options, Row


class RejectionOptions(Options):
    false_rejections: float = Field(default=0.05, ge=0, lt=1)
    """The threshold rejects at most this share of the clean dev rows that it applies to."""


def threshold_for(clean_scores: Sequence[float], share: float) -> float:
    return float(sorted(clean_scores, reverse=True)[math.floor(share * len(clean_scores))])


def judged(rows: Sequence[Row], scores: Sequence[float], threshold: float) -> list[Guarded]:
    return [Guarded(row.text, score > threshold, score) for row, score in zip(rows, scores, strict=True)]
