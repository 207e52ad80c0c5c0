"""Intervals and AUROC, in plain Python so that a report starts at once."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from bkdbench.results.record import Interval

_Z = 1.959963984540054  # the normal quantile for 95%


def wilson(count: int, total: int) -> Interval:
    centre = (count + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(count * (total - count) / total + _Z**2 / 4) / (total + _Z**2)
    low, high = 0.0 if count == 0 else centre - half, 1.0 if count == total else centre + half
    return Interval(low=low, high=high, count=count, total=total)


def paired_difference(first: Sequence[bool], second: Sequence[bool]) -> Interval:
    """For the first rate minus the second, on the same rows: Bonett and Price's adjusted Wald interval (2012)."""
    gains = sum(a and not b for a, b in zip(first, second, strict=True))
    losses = sum(b and not a for a, b in zip(first, second, strict=True))
    rows = len(first) + 2
    gain, loss = (gains + 1) / rows, (losses + 1) / rows
    half = _Z * math.sqrt((gain + loss - (gain - loss) ** 2) / rows)
    low, high = max(-1.0, gain - loss - half), min(1.0, gain - loss + half)
    return Interval(low=low, high=high, count=gains - losses, total=len(first))


def auroc(positives: Sequence[float], negatives: Sequence[float]) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    ordered = sorted(negatives)
    halves = sum(bisect_left(ordered, score) + bisect_right(ordered, score) for score in positives)
    return halves / (2 * len(positives) * len(negatives))
