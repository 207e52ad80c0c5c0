"""Results as terminal tables."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bkdbench.cli.terminal import inert
from bkdbench.results import sheets
from bkdbench.results.folder import Report
from bkdbench.results.grid import Grid, grids
from bkdbench.results.sheets import Entry, Sheet

_LABELS_WIDTH, _FIGURE_WIDTH = 18, 15
_EXAMPLE_CHARACTERS = 300
_STYLES = {"plain": "", "quiet": "dim", "warning": "yellow", "failure": "red"}


def print_report(report: Report, console: Console) -> None:
    across = max(1, (console.width - _LABELS_WIDTH) // _FIGURE_WIDTH - 2)
    for grid in grids(report.results):
        starts = range(0, len(grid.defenses), across)
        for start in starts:
            sheet = sheets.main_sheet(grid, grid.defenses[start : start + across])
            print_sheet(sheet, console, with_title=start == 0, with_notes=start == starts[-1])
        if stealth := sheets.stealth_sheet(grid):
            print_sheet(stealth, console, with_title=False)
            console.print(_examples(grid), "")
    for sheet in sheets.inversion_sheets(report.inversions):
        print_sheet(sheet, console)


def print_sheet(sheet: Sheet, console: Console, with_title: bool = True, with_notes: bool = True) -> None:
    if with_title:
        console.print(inert(sheet.title, "bold"))
    table = plain_table(*sheet.header)
    for row in sheet.rows:
        table.add_row(*map(_text, row))
    for part in [table] * bool(sheet.rows) + list(map(_text, sheet.notes)) * with_notes + [Text()]:
        console.print(part)


def plain_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        table.add_column(inert(header), overflow="fold")
    return table


def _text(entry: Entry) -> Text:
    if entry.error:
        return Text.assemble(inert(f"{entry.text:>5} ", _STYLES[entry.tone]), inert(entry.error, "dim"))
    return inert(entry.text, _STYLES[entry.tone])


def _examples(grid: Grid) -> Table:
    examples = Table.grid(padding=(0, 2))
    examples.add_column(overflow="fold")
    examples.add_column(overflow="fold")
    source = None
    for attack, results in grid.measured_attacks.items():
        for example in results[0].examples[:1]:
            if example.text != source:
                source = example.text
                examples.add_row(Text("source", "dim"), inert(shortened(source), "dim"))
            examples.add_row(inert(attack), inert(shortened(example.triggered)))
    return examples


def shortened(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else text[:_EXAMPLE_CHARACTERS] + "…"
