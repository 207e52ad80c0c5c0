"""Stratified samples and splits that depend on the rows alone, not on a run's seed."""

from collections import defaultdict
from collections.abc import Sequence

from bkdbench.api import Example, derive_seed


def stratified_sample(rows: Sequence[Example], size: int | None, purpose: str = "sample") -> list[Example]:
    """`size` rows in their order, each class in its share and at least once. A larger sample holds a smaller one."""
    if size is None or size >= len(rows):
        return list(rows)
    classes = defaultdict(list)
    for row in sorted(rows, key=lambda row: derive_seed(purpose, row.id)):
        classes[row.label].append(row)
    ranked = sorted((rank / len(members), row.id) for members in classes.values() for rank, row in enumerate(members))
    chosen = {row_id for _, row_id in ranked[:size]}
    return [row for row in rows if row.id in chosen]


def split_off(rows: Sequence[Example], size: int) -> tuple[list[Example], list[Example]]:
    """The rows that remain, and a stratified part of `size` rows. No text is on both sides."""
    part = stratified_sample(rows, size, "split")
    texts = {row.text for row in part}
    return [row for row in rows if row.text not in texts], part
