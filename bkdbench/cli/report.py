from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import bkdbench
from bkdbench.cli.terminal import console, write_output


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"
    latex = "latex"
    html = "html"


_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex", ".html": "html"}


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders that `matrix` wrote.")],
    format: Annotated[Format | None, typer.Option(help="[default: by the suffix of --output, else table]")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write there, not to stdout.")] = None,
) -> None:
    """Show or export stored results. Of several with one recipe, the newest counts."""
    from bkdbench.cli.tables import print_report

    results = bkdbench.report(*folders)
    format = format or Format(_BY_SUFFIX.get(output.suffix.lower() if output else "", "table"))
    if format is Format.table:
        screen = console(plain=output is not None)
        with screen.capture() as captured:
            print_report(results, screen)
        text = captured.get()
    else:
        text = getattr(results, f"to_{format}")()
    write_output(text.removesuffix("\n") + "\n", output)
