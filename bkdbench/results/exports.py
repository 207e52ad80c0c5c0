"""A report as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence

from bkdbench.results import sheets
from bkdbench.results.escaping import for_latex, for_markdown, for_spreadsheet
from bkdbench.results.grid import grids
from bkdbench.results.record import Cell, Inversion, Result
from bkdbench.results.rows import flat_row
from bkdbench.results.sheets import Entry, Sheet


def to_csv(cells: Sequence[Cell]) -> str:
    rows, out = list(map(flat_row, cells)), io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys(column for row in rows for column in row)), lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {key: for_spreadsheet(value) if isinstance(value, str) else value for key, value in row.items()}
        )
    return out.getvalue()


def every_sheet(results: Sequence[Result], inversions: Sequence[Inversion]) -> Iterator[Sheet]:
    for grid in grids(results):
        yield from filter(None, (sheets.main_sheet(grid, grid.defenses), sheets.stealth_sheet(grid)))
    yield from sheets.inversion_sheets(inversions)


def markdown(sheet: Sheet) -> str:
    rows = [list(map(for_markdown, sheet.header)), ["---"] * len(sheet.header), *_dressed(sheet.rows, for_markdown)]
    table = "\n".join(map(_markdown_row, rows)) if sheet.rows else ""
    notes = (for_markdown(note.text) for note in sheet.notes)
    return "\n\n".join(filter(None, [f"## {for_markdown(sheet.title)}", table, *notes])) + "\n"


def _markdown_row(cells: list[str]) -> str:
    """A table is cut at its bars before code spans are read."""
    return "| " + " | ".join(re.sub(r"(\\*)\|", r"\1\1\\|", cell) for cell in cells) + " |"


def latex(sheet: Sheet) -> str:
    header, *rows = (
        " & ".join(row) + r" \\" for row in [list(map(for_latex, sheet.header)), *_dressed(sheet.rows, for_latex)]
    )
    caption = " ".join([f"{sheet.title}.", *(note.text for note in sheet.notes)])
    lines = [r"\begin{table}", r"\centering", rf"\begin{{tabular}}{{{'l' * len(sheet.header)}}}", r"\toprule", header]
    lines += [
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        rf"\caption{{{for_latex(caption)}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _dressed(rows: list[list[Entry]], escape: Callable[[str], str]) -> list[list[str]]:
    return [[escape(f"{entry.text} {entry.error}".strip()) for entry in row] for row in rows]
