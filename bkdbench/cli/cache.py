from typing import Annotated

import typer

import bkdbench
from bkdbench.cli.terminal import console, inert, say

app = typer.Typer(help="Look after the stage store. Results never depend on it.", no_args_is_help=True)


@app.command()
def info() -> None:
    """Show where the store is, and its size by stage."""
    from rich.filesize import decimal

    from bkdbench.cli.tables import plain_table

    store = bkdbench.Store()
    stages = store.usage()
    table = plain_table("stage", "entries", "size")
    for stage, usage in stages.items():
        table.add_row(inert(stage), f"{usage.entries:,}", decimal(usage.bytes))
    console().print(inert(f"{store.root}: {decimal(sum(usage.bytes for usage in stages.values()))}"), soft_wrap=True)
    if stages:
        console().print(table)


@app.command()
def prune(
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Keep what was used since.")] = 30,
    everything: Annotated[bool, typer.Option("--all", help="Empty the store.")] = False,
) -> None:
    """Remove stages that no run has used for a while."""
    from rich.filesize import decimal

    removed = bkdbench.Store().prune(0 if everything else older_than)
    say(f"Removed {removed.entries:,} entries, {decimal(removed.bytes)}.")
