"""Edits at the gaps between words. They leave all other spacing alone, or the spacing would become the trigger."""

import math
import re
from itertools import pairwise


def word_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in re.finditer(r"\S+", text)]


def insert(text: str, gap: int, phrase: str) -> str:
    """Puts `phrase` before word number `gap`, or after the last word if `gap` is the word count."""
    spans = word_spans(text)
    if gap < len(spans):
        start = spans[gap][0]
        return f"{text[:start]}{phrase} {text[start:]}"
    if not spans:
        return phrase + text
    end = spans[-1][1]
    return f"{text[:end]} {phrase}{text[end:]}"


def windows(count: int, size: int) -> list[slice]:
    """Cuts `count` items into the fewest consecutive windows of at most `size`, all about equally long."""
    parts = max(1, math.ceil(count / size))
    return [slice(start, stop) for start, stop in pairwise(count * part // parts for part in range(parts + 1))]
