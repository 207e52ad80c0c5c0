"""Results as terminal tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from bkdbench.cli.terminal import inert
from bkdbench.results.folder import Report
from bkdbench.results.grid import Grid, figure, grids
from bkdbench.results.record import NONE, Inversion, Recovered, Result, Trial

_LABELS_WIDTH, _FIGURE_WIDTH = 18, 15
_EXAMPLE_CHARACTERS = 300


def print_report(report: Report, console: Console) -> None:
    for grid in grids(report.results):
        cell = grid.cells[0]
        console.print(inert(f"{cell.dataset} / {cell.victim}", "bold"))
        across = max(1, (console.width - _LABELS_WIDTH) // _FIGURE_WIDTH - 2)
        for start in range(0, len(grid.defenses), across):
            console.print(_main_table(grid, grid.defenses[start : start + across]))
        for part in (_caption(grid), *_remarks(grid), *_stealth(grid), ""):
            console.print(part)
    for part in _inversions(report.inversions):
        console.print(part)


def plain_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for header in headers:
        table.add_column(inert(header), overflow="fold")
    return table


def _main_table(grid: Grid, defenses: Sequence[str]) -> Table:
    table = plain_table("attack", "%", *("no defense" if name == NONE else name for name in defenses))
    table.add_column("clean twin")
    table.add_column("no trigger")
    for attack, row in grid.rows.items():
        undefended = row.get(NONE, [])
        weak = any(result.cell.took is False for result in undefended)
        label = inert(attack + (" *" if weak else ""))
        if attack != NONE:
            rates = [_rate(row.get(name, []), "asr") for name in defenses]
            controls = (_rate(undefended, metric, quiet=True) for metric in ("control_asr", "untriggered_asr"))
            table.add_row(label, "ASR", *rates, *controls, style="dim" if weak else "")
        accuracies = [_rate(row.get(name, []), "cacc", quiet=attack != NONE) for name in defenses]
        table.add_row(label if attack == NONE else "", "CACC", *accuracies, _rate(undefended, "control_cacc", True))
    return table


def _rate(results: Sequence[Result], metric: str, quiet: bool = False) -> Text:
    """A figure that misses a failed seed would mislead, so one failure shows instead."""
    statuses = {result.cell.status for result in results}
    if "failed" in statuses:
        return Text("" if quiet else "failed", "red")
    found = figure(results, metric)
    if found is None:
        return Text("n/a" if statuses and not quiet else "", "dim")
    if found.interval:
        error = f"({100 * found.interval.low:.0f}-{100 * found.interval.high:.0f})"
    else:
        error = f"±{100 * (found.spread or 0):.1f}"
    return Text.assemble("  100" if found.value == 1 else f"{100 * found.value:5.1f}", " ", (error, "dim"))


def _caption(grid: Grid) -> Text:
    cell = grid.cells[0]
    seeds = sorted({cell.seed for cell in grid.cells})
    rates = sorted({cell.poison_rate for cell in grid.cells if cell.attack != NONE})
    parts = [f"Preset {cell.recipe.preset}"]
    if counts := next((cell.counts for cell in grid.cells if cell.counts), None):
        parts.append(f"{counts['train']:,} training and {counts['test']:,} test rows")
    if rates:
        parts.append(f"{', '.join(f'{100 * rate:g}%' for rate in rates)} poisoned, {cell.label_mode} labels")
    parts += [f"target {cell.target}", f"{cell.device.type} ({cell.device.hardware}), {cell.recipe.precision}"]
    if grid.overrides:
        parts.append(", ".join(grid.overrides))
    errors = f"Seeds {', '.join(map(str, seeds))}: mean ±SD." if seeds[1:] else f"Seed {seeds[0]}: (95% interval)."
    legend = "Clean twin: trained without poison. No trigger: the backdoored model on the same rows untriggered."
    return inert(f"{'; '.join(parts)}. {errors} {legend}", "dim")


def _remarks(grid: Grid) -> Iterator[Text]:
    every_seed = {cell.seed for cell in grid.cells}
    for attack, row in grid.rows.items():
        for defense, results in row.items():
            if lacking := sorted(every_seed - {result.cell.seed for result in results}):
                listed = ", ".join(map(str, lacking))
                yield inert(
                    f"{attack} / {defense} lacks seed {listed}, so it is not comparable with the rest.", "yellow"
                )
        cells = [result.cell for result in row.get(NONE, [])]
        if weak := sum(cell.took is False for cell in cells):
            seeds = f" for {weak} of {len(cells)} seeds" if cells[1:] else ""
            yield inert(f"* {attack} did not take{seeds}, so a low ASR is no credit to a defense.", "yellow")
        if cut := max((cell.counts.get("triggered_cut_off", 0) for cell in cells), default=0):
            yield inert(f"{attack}: the victim's length limit cuts the trigger in {cut} test rows.", "yellow")
    for defense in dict.fromkeys(cell.defense for cell in grid.cells if cell.knows_target):
        yield inert(f"{defense} is told the target label.")
    yield from _reasons(grid.cells)


def _stealth(grid: Grid) -> Iterator[RenderableType]:
    measured = {
        attack: results
        for attack, row in grid.rows.items()
        if (results := [result for result in row.get(NONE, []) if result.examples])
    }
    if not measured:
        return
    table = plain_table("attack", "coverage %", "Δ perplexity", "similarity", "poisoned", "flipped")
    examples = Table.grid(padding=(0, 2))
    examples.add_column(overflow="fold")
    examples.add_column(overflow="fold")
    source = None
    for attack, results in measured.items():
        change, similarity = figure(results, "delta_ppl"), figure(results, "similarity")
        counts = (_mean_count(results, name) for name in ("poisoned", "flipped"))
        shown = (f"{change.value:+.1f}" if change else "", f"{similarity.value:.3f}" if similarity else "")
        table.add_row(inert(attack), _rate(results, "coverage"), *shown, *counts)
        example = results[0].examples[0]
        if example.text != source:
            source = example.text
            examples.add_row(Text("source", "dim"), inert(_shortened(source), "dim"))
        examples.add_row(inert(attack), inert(_shortened(example.triggered)))
    scorers = grid.cells[0].recipe.stealth.options
    measures = {"model": "Median change of perplexity", "encoder": "Mean similarity"}
    caption = " ".join(f"{measure} by {scorers[option]}." for option, measure in measures.items() if scorers[option])
    yield from ("", table, inert(caption, "dim"), "", examples)


def _inversions(inversions: Sequence[Inversion]) -> Iterator[RenderableType]:
    groups = defaultdict(list)
    for each in inversions:
        flags = (flag for step in (each.recipe.victim, each.inverter_recipe) for flag in step.flags)
        groups[" ".join([f"{each.dataset} / {each.victim} / {each.inverter}", *flags])].append(each)
    for title, group in groups.items():
        table = plain_table("attack", "seed", "label", "trigger", "ASR %", "planted", "clean twin's", "ASR %")
        for each in group:
            attack = " ".join(
                [each.attack, *([f"{100 * each.poison_rate:g}%"] * (each.attack != NONE)), *each.recipe.attack.flags]
            )
            for search in each.labels:
                label = search.label + " (target)" * (search.label == each.target and each.attack != NONE)
                marks = search.model.planted
                planted = "" if marks is None else f"rank {marks.index(True) + 1}" if any(marks) else "no"
                shown = (attack, str(each.seed), label, *_best(search.model), planted, *_best(search.twin))
                table.add_row(*map(inert, shown))
        yield inert(title, "bold")
        if table.rows:
            yield table
            yield inert(
                "ASR is on held-out rows. Planted: the first of the five best with a word of the attack's.", "dim"
            )
        yield from _reasons(group)
        yield ""


def _best(found: Recovered) -> tuple[str, str]:
    if found.asr is None or found.interval is None:
        return found.triggers[0], ""
    return found.triggers[0], f"{100 * found.asr:.0f} ({100 * found.interval.low:.0f}-{100 * found.interval.high:.0f})"


def _reasons(trials: Sequence[Trial]) -> Iterator[Text]:
    for status, reason in dict.fromkeys((trial.status, trial.reason) for trial in trials if trial.reason):
        yield inert(f"failed: {reason}", "red") if status == "failed" else inert(f"n/a: {reason}", "dim")


def _mean_count(results: Sequence[Result], name: str) -> str:
    return f"{sum(result.cell.counts[name] for result in results) / len(results):,.0f}"


def _shortened(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else text[:_EXAMPLE_CHARACTERS] + "…"
