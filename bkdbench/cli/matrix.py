from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bkdbench
from bkdbench.cli.flags import DeviceFlag, OptionFlags, PresetFlag, parse_options
from bkdbench.cli.terminal import console, inert, say

if TYPE_CHECKING:
    from bkdbench.engine.jobs import Plan


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def matrix(
    datasets: Annotated[list[str] | None, _flag("D...", "See `bkdbench list`. [default: demo]")] = None,
    attacks: Annotated[
        list[str] | None, _flag("A...", "Or `all`. [default: badnet addsent orderbkd synbkd stylebkd]")
    ] = None,
    victims: Annotated[list[str] | None, _flag("V...", "Names, or hf:ID_OR_FOLDER. [default: by preset]")] = None,
    defenses: Annotated[list[str] | None, _flag("D...", "Or `all`. `none` always runs. [default: onion]")] = None,
    seeds: Annotated[list[int] | None, _flag("N...", "[default: 0]")] = None,
    poison_rates: Annotated[list[float] | None, _flag("R...", "Shares of the training rows. [default: 0.2]")] = None,
    target_label: Annotated[str | None, _flag("L", "A name or a number. [default: the dataset's]")] = None,
    label_mode: Annotated[str | None, _flag("dirty|clean|mixed", "Which rows are poisoned. [default: mixed]")] = None,
    preset: PresetFlag = None,
    suite: Annotated[Path | None, _flag("FILE.toml", "Settings from a file. Flags override them.")] = None,
    option: OptionFlags = None,
    device: DeviceFlag = None,
    precision: Annotated[str | None, _flag("fp32|bf16", "[default: bf16 on a GPU that has it]")] = None,
    out: Annotated[Path, _flag("DIR", "Where the results go.")] = Path("results"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the settings and list the cells.")] = False,
) -> None:
    """Run every combination. Run it again to resume."""
    from bkdbench.cli.progress import showing_progress
    from bkdbench.cli.tables import print_report

    with showing_progress() as show:
        plan = bkdbench.plan(
            suite=suite,
            on_event=show,
            datasets=datasets,
            attacks=attacks,
            victims=victims,
            defenses=defenses,
            seeds=seeds,
            poison_rates=poison_rates,
            target_label=target_label,
            label_mode=label_mode,
            preset=preset,
            options=parse_options(option),
            device=device,
            precision=precision,
        )
        if dry_run:
            _print_plan(plan)
            return
        report = plan.run(out)
    print_report(report, console())
    failed = sum(cell.status == "failed" for cell in report.cells)
    say(f"{len(report.cells)} cells are in {out}" + (f"; {failed} failed." if failed else "."))
    raise typer.Exit(1 if failed else 0)


def _print_plan(plan: "Plan") -> None:
    from bkdbench.cli.tables import plain_table

    table = plain_table("dataset", "train/dev/test", "victim", "seed", "attack", "rate", "defense", "")
    for cell in plan.cells:
        recipe, data = cell.recipe, cell.data
        rows = f"{len(data.train)}/{len(data.dev)}/{len(data.test)}"
        values = (recipe.dataset.name, rows, recipe.victim.name, recipe.seed, recipe.attack.name, recipe.poison_rate)
        remark = f"not applicable: {cell.obstacle}" if cell.obstacle else ""
        table.add_row(*(inert(str(value)) for value in (*values, recipe.defense.name, remark)))
    console().print(table)
    say(f"{len(plan.cells)} cells. Nothing was run.")
