"""Copies of a user's table that lack some rows and are otherwise the same."""

import io
from collections.abc import Sequence
from pathlib import Path

from bkdbench.api import InputError
from bkdbench.data.labelled import Columns
from bkdbench.toolkit.tables import read_table


def require_copy(source: Path | None, copy: Path) -> None:
    suffixes = dict.fromkeys([*([source.suffix.lower()] if source else []), ".jsonl"])
    if copy.exists():
        raise InputError(f"{copy} already exists. Name a new file for the cleaned copy.")
    if copy.suffix.lower() not in suffixes:
        raise InputError(f"The cleaned copy must be a {' or '.join(suffixes)} file.")


def copy_without(source: Path, columns: Columns, dropped: Sequence[bool], copy: Path) -> None:
    table = read_table(source, *columns.named)
    if len(table.rows) != len(dropped):
        raise InputError(f"{source} has changed since it was read.")
    if source.suffix.lower() == ".parquet":
        from pyarrow import parquet

        buffer = io.BytesIO()
        parquet.write_table(parquet.read_table(source).filter([not drop for drop in dropped]), buffer)
        write_new(copy, buffer.getvalue())
        return
    spans = zip(table.first_lines or table.lines, table.lines, dropped, strict=True)
    gone = {line for first, last, drop in spans if drop for line in range(first, last + 1)}
    lines = enumerate(source.read_bytes().splitlines(keepends=True), 1)
    write_new(copy, b"".join(line for number, line in lines if number not in gone))


def write_new(path: Path, content: bytes) -> None:
    try:
        with path.open("xb") as file:
            try:
                file.write(content)
                file.flush()
            except OSError:
                path.unlink()  # a part would pass for the whole
                raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
