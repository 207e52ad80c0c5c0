"""Pairs of a plain sentence and its rewrite: the shipped ones, a user's, and the papers' authors'."""

from pathlib import Path

from bkdbench.api import Files, InputError
from bkdbench.toolkit.published import read_published
from bkdbench.toolkit.tables import read_table

Pair = tuple[str, str]

MIN_PAIRS, MAX_PAIRS = 20, 100_000


def shipped(name: str) -> Path:
    return Path(__file__).parent / f"{name}.tsv"


def read_pairs(path: Path) -> list[Pair]:
    """The columns `plain` and `rewritten`, or the two columns of a file that has no others."""
    table = read_table(path, "plain", "1")
    if {"plain", "rewritten"} <= set(table.columns):
        pairs = list(zip(table.texts("plain"), table.texts("rewritten"), strict=True))
    elif len(table.columns) == 2:
        pairs = list(zip(table.texts("1"), table.texts("2"), strict=True))
        if not any(" " in cell for cell in pairs[0]):  # a header with other names
            del pairs[0]
    else:
        raise InputError(f"{path} needs the columns 'plain' and 'rewritten', or just two columns in that order.")
    if not MIN_PAIRS <= len(pairs) <= MAX_PAIRS:
        raise InputError(f"{path} has {len(pairs):,} pairs, and needs from {MIN_PAIRS} to {MAX_PAIRS:,}.")
    if all(plain.lower().split() == rewritten.lower().split() for plain, rewritten in pairs):
        raise InputError(f"Every rewrite in {path} equals its plain text, so there is no style to learn.")
    return pairs


def style_paths(style: str, dataset: str, split: str) -> Pair:
    """Of the authors' clean file and its rewrites, which match row by row."""
    return (
        f"StyleAttack/data/clean/{dataset}/{split}.tsv",
        f"StyleAttack/data/transfer/{style}/{dataset}/{split}.tsv",
    )


def published_pairs(files: Files, paths: Pair) -> list[Pair]:
    clean, rewritten = (read_published(files, path) for path in paths)
    return [(text, rewrite) for (text, _), (rewrite, _) in zip(clean, rewritten, strict=True) if rewrite]
