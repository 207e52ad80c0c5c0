from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import bkdbench
from bkdbench.cli.terminal import console, write_output


class Format(StrEnum):
    table = "table"
    json = "json"


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Folders that `matrix` wrote.")],
    format: Annotated[Format, typer.Option(help="What to write.")] = Format.table,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write there, not to stdout.")] = None,
) -> None:
    """Show stored results. Of several with one recipe, the newest counts."""
    from bkdbench.cli.tables import print_report

    results = bkdbench.report(*folders)
    if format is Format.json:
        text = results.to_json() + "\n"
    else:
        screen = console(plain=output is not None)
        with screen.capture() as captured:
            print_report(results, screen)
        text = captured.get()
    write_output(text, output)
