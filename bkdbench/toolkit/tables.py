"""Users' files, as people save them: one text a line, CSV, TSV, JSON lines or Parquet."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean

from bkdbench.api import InputError
from bkdbench.api.errors import unknown

MAX_FILE_BYTES = 2**30
MAX_TEXT_CHARACTERS = 100_000
TEXT_COLUMNS = ("text", "sentence", "review", "content", "tweet", "comment", "message", "body", "document")

_SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_SNIFFED_ROWS = 200
_QUOTED_FIELD = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')


@dataclass(frozen=True)
class Table:
    path: Path | str
    columns: list[str]
    """Lower-cased names, or numbers from 1 where there is no header."""
    rows: list[list[str]]
    lines: Sequence[int]
    """Where each row ends in the file."""
    first_lines: Sequence[int] = ()
    """Where each begins, in a file whose rows can span lines."""

    def index(self, column: str) -> int:
        name = _name(column)
        if self.columns.count(name) > 1:
            raise InputError(f"{self.path} has several columns called '{column}'.")
        if name in self.columns:
            return self.columns.index(name)
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        raise unknown(f"column of {self.path}:", column, self.columns)

    def text_index(self, column: str | None) -> int:
        """The column that is named, else the one with a usual name, else the only one that holds phrases."""
        usual = [name for name in self.columns if name in TEXT_COLUMNS]
        if column or "text" in usual or len(usual) == 1:
            return self.index(column or ("text" if "text" in usual else usual[0]))
        sample = zip(*self.rows[:_SNIFFED_ROWS], strict=True)
        wordy = [index for index, cells in enumerate(sample) if fmean(len(cell.split()) for cell in cells) > 2]
        if len(self.columns) > 1 and len(wordy) != 1:
            raise InputError(f"Which column of {self.path} is the text: {', '.join(self.columns)}? Use --text-column.")
        return wordy[0] if wordy else 0

    def texts(self, column: str | None) -> list[str]:
        index = self.text_index(column)
        for line, row in zip(self.lines, self.rows, strict=True):
            if not row[index]:
                raise InputError(f"{self.path}, line {line}: the text is empty.")
            if len(row[index]) > MAX_TEXT_CHARACTERS:
                raise InputError(f"{self.path}, line {line}: a text may have {MAX_TEXT_CHARACTERS:,} characters.")
        return [row[index] for row in self.rows]


def read_texts(path: str | Path, text_column: str | None = None) -> list[str]:
    """The texts of a file. Blank rows are skipped."""
    return read_table(Path(path), *filter(None, [text_column])).texts(text_column)


def read_table(path: Path, *wanted: str) -> Table:
    """A `wanted` column name marks the header. A number says that, failing such a mark, there may be none."""
    suffix = path.suffix.lower()
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of 1 GiB.")
        if suffix == ".parquet":
            table = _from_parquet(path)
        elif suffix in (".jsonl", ".ndjson"):
            table = from_records(path, list(_json_lines(path)))
        elif suffix in _SEPARATORS:
            table = _from_delimited(path, _content(path), _SEPARATORS[suffix], wanted)
        elif suffix in (".txt", ""):
            lines = _lines(path)
            table = Table(path, ["text"], [[line] for line in lines.values()], list(lines))
        else:
            raise InputError(f"{path} must be a .txt, .csv, .tsv, .jsonl or .parquet file.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    if not table.rows:
        raise InputError(f"{path} has no rows.")
    return table


def _content(path: Path) -> str:
    content = path.read_text("utf-8-sig")
    if "\0" in content:
        raise InputError(f"{path} is not UTF-8 text: it has zero bytes. Save it as UTF-8.")
    return content


def _lines(path: Path) -> dict[int, str]:
    return {number: text for number, line in enumerate(_content(path).split("\n"), 1) if (text := line.strip())}


def _name(cell: str) -> str:
    return cell.strip().lower()


def _json_lines(path: Path) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in _lines(path).items():
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: not JSON ({error}).") from error
        if not isinstance(record, dict):
            raise InputError(f'{path}, line {number}: each line must be an object, such as {{"text": "..."}}.')
        yield number, record


def _from_parquet(path: Path) -> Table:
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        groups = (file.metadata.row_group(index) for index in range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MAX_FILE_BYTES:
            raise InputError(f"{path} holds more than the limit of 1 GiB.")
        return from_records(path, list(enumerate(file.read().to_pylist(), 1)))
    except ArrowException as error:
        raise InputError(f"{path} is not a Parquet file: {error}") from error


def from_records(path: Path | str, records: list[tuple[int, dict[str, object]]]) -> Table:
    named = [{_name(key): value for key, value in record.items() if value is not None} for _, record in records]
    columns = list(dict.fromkeys(key for record in named for key in record))
    rows = [[str(record.get(column, "")).strip() for column in columns] for record in named]
    return Table(path, columns, rows, [line for line, _ in records])


def _from_delimited(path: Path, content: str, separators: str, wanted: Sequence[str]) -> Table:
    if hint := re.match(r"sep=(.)\n", content):  # Excel's way to name the separator
        content, separators = content[hint.end() - 1 :], hint[1]
    separator = max(separators, key=lambda candidate: _regularity(content, candidate))
    numbered = list(_parsed(path, content, separator, strict=True))
    if not numbered:
        return Table(path, [], [], [])
    start, has_header = _find_start(path, [row for _, row in numbered[:_SNIFFED_ROWS]], wanted)
    first = numbered[start][1]
    width, body = len(first), numbered[start + has_header :]
    for lines, row in body:
        if any(row[width:]):
            raise InputError(
                f"{path}, line {lines[-1]}: {len(row)} fields, not {width}. Quote texts that hold {separator!r}."
            )
    columns = [(has_header and _name(cell)) or str(number) for number, cell in enumerate(first, 1)]
    rows = [row if len(row) == width else (row + [""] * width)[:width] for _, row in body]
    return Table(path, columns, rows, [lines[-1] for lines, _ in body], [lines[0] for lines, _ in body])


def _parsed(path: Path, content: str, separator: str, strict: bool) -> Iterator[tuple[range, list[str]]]:
    """The rows that are not blank, each with its lines' numbers."""
    plain = separator == "\t" and _quotes_are_text(content)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    reader = csv.reader(
        io.StringIO(content),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=strict,
    )
    line = 0
    try:
        for row in reader:
            lines, line = range(line + 1, reader.line_num + 1), reader.line_num
            if any(cells := [cell.strip() for cell in row]):
                yield lines, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {line + 1}: a quote mark is not closed, or not doubled ({error}).") from error


def _quotes_are_text(content: str) -> bool:
    """As in the papers' TSV files. A spreadsheet's has no quote mark outside the fields that it quotes whole."""
    if '"' in _QUOTED_FIELD.sub("", content):
        return True
    joins_lines = any("\n" in field and "\t" in field for field in _QUOTED_FIELD.findall(content))
    return joins_lines and len({line.count("\t") for line in content.split("\n") if line.strip()}) == 1


def _regularity(content: str, separator: str) -> float:
    """The share of the first rows, titles aside, that the separator cuts into one and the same number of fields."""
    rows = [row for _, row in islice(_parsed(Path(), content[:200_000], separator, False), _SNIFFED_ROWS)]
    for width, count in Counter(len(row) for row in rows if len(row) > 1).most_common(1):
        start = next(index for index, row in enumerate(rows) if len(row) == width)
        if (start == 0 or _could_be_names(rows[start])) and 2 * count >= len(rows) - start:
            return count / len(rows)
    return 0


def _find_start(path: Path, rows: list[list[str]], wanted: Sequence[str]) -> tuple[int, bool]:
    """The first row after any titles, and whether it is a header."""
    numbered = any(column.isdecimal() for column in wanted)
    sure = {"text", *(_name(column) for column in wanted if not column.isdecimal())}
    filled = [sum(map(bool, row)) for row in rows]
    for index, row in enumerate(rows[:20]):
        names, below = set(map(_name, row)), rows[index:]
        if index and filled[index] > 1 and _is_data(rows[index - 1 :]) and filled[index - 1] >= filled[index]:
            break  # the data has begun
        if names & sure or (names & set(TEXT_COLUMNS) and _could_be_names(row) and not _is_data(below)):
            return index, True
    start = next(index for index, count in enumerate(filled) if count >= min(2, max(filled)))
    if start == 0 and (numbered or _is_data(rows)):
        return 0, False
    if len(rows[start]) > 1 and _could_be_names(rows[start]) and not _is_data(rows[start:]):
        return start, True
    if numbered and len(rows[0]) == len(rows[start]):
        return 0, False
    raise InputError(
        f"Cannot tell whether {path} has a header. Give --text-column the text column's name if it has, "
        "or its number if not, with no title above the rows."
    )


def _could_be_names(row: list[str]) -> bool:
    return all(len(cell.split()) <= 2 for cell in row)


def _is_data(rows: list[list[str]]) -> bool:
    """Whether the first row has a number, or a value that comes again in its column, as a label does."""
    return bool(rows) and any(
        re.fullmatch(r"-?\d+([.,]\d+)?", cell) or _name(cell) in (_name(row[index]) for row in rows[1:] if row[index:])
        for index, cell in enumerate(rows[0])
        if cell
    )
