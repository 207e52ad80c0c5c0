"""Results as tables of plain text, which the terminal, Markdown and LaTeX then dress."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from bkdbench.results.grid import Grid, figure
from bkdbench.results.record import NONE, Interval, Inversion, Result, Trial


class Entry(NamedTuple):
    text: str
    error: str = ""
    """An interval or a spread, to follow the text."""
    tone: Literal["plain", "quiet", "warning", "failure"] = "plain"


@dataclass(frozen=True)
class Sheet:
    title: str
    header: list[str]
    rows: list[list[Entry]]
    notes: list[Entry] = field(default_factory=list)


def title(grid: Grid) -> str:
    cell = grid.cells[0]
    return f"{cell.dataset} / {cell.victim}{_tuned(cell)}"


def main_sheet(grid: Grid, defenses: Sequence[str]) -> Sheet:
    header = ["attack", "%", *("no defense" if name == NONE else name for name in defenses), "clean twin", "no trigger"]
    rows = []
    for attack, row in grid.rows.items():
        undefended = row.get(NONE, [])
        weak = any(result.cell.took is False for result in undefended)
        label = Entry(attack + (" *" if weak else ""))
        if attack != NONE:
            controls = (rate(undefended, metric, quiet=True) for metric in ("control_asr", "untriggered_asr"))
            entries = [label, Entry("ASR"), *(rate(row.get(name, []), "asr") for name in defenses), *controls]
            rows.append(
                [entry._replace(tone="quiet") if weak and entry.tone == "plain" else entry for entry in entries]
            )
        accuracies = [rate(row.get(name, []), "cacc", quiet=attack != NONE) for name in defenses]
        twin = rate(undefended, "control_cacc", quiet=True)
        rows.append([label if attack == NONE else Entry(""), Entry("CACC"), *accuracies, twin, Entry("")])
    errors = "mean ±SD" if len(grid.seeds) > 1 else "(95% interval)"
    legend = "Clean twin: trained without poison. No trigger: the backdoored model on the same rows untriggered."
    return Sheet(
        title(grid), header, rows, [Entry(f"{protocol(grid)}: {errors}. {legend}", tone="quiet"), *remarks(grid)]
    )


def stealth_sheet(grid: Grid) -> Sheet | None:
    rows = []
    for attack, results in grid.measured_attacks.items():
        change, similarity = figure(results, "delta_ppl"), figure(results, "similarity")
        shown = [f"{change.value:+.1f}" if change else "", f"{similarity.value:.3f}" if similarity else ""]
        shown += [
            f"{sum(each.cell.counts[name] for each in results) / len(results):,.0f}" for name in ("poisoned", "flipped")
        ]
        rows.append([Entry(attack), rate(results, "coverage"), *map(Entry, shown)])
    scorers = grid.cells[0].recipe.stealth.options
    measures = {"model": "Median change of perplexity", "encoder": "Mean similarity"}
    caption = " ".join(
        f"{measure} by {scorers[option]}." for option, measure in measures.items() if scorers.get(option)
    )
    header = ["attack", "coverage %", "Δ perplexity", "similarity", "poisoned", "flipped"]
    return (
        Sheet(f"{title(grid)}: stealth", header, rows, [Entry(caption, tone="quiet")] * bool(caption)) if rows else None
    )


def inversion_sheets(inversions: Sequence[Inversion]) -> Iterator[Sheet]:
    groups = defaultdict(list)
    for each in inversions:
        flags = (flag for step in (each.recipe.victim, each.inverter_recipe) for flag in step.flags)
        name = " ".join([f"{each.dataset} / {each.victim}{_tuned(each)} / {each.inverter}", *flags])
        groups[name, each.recipe.protocol, each.device.type].append(each)
    header = ["attack", "label", "model", "trigger", "ASR %", "planted"]
    legend = Entry(
        "ASR is on held-out rows. Planted: the first of the five best with a word of the attack.", tone="quiet"
    )
    for (name, *_), group in groups.items():
        rows = [row for each in group for row in _searches(each)]
        yield Sheet(name, header, rows, [*[legend] * bool(rows), *_reasons(group)])


def rate(results: Sequence[Result], metric: str, quiet: bool = False) -> Entry:
    """A figure that misses a failed seed would mislead, so one failure shows instead."""
    statuses = {result.cell.status for result in results}
    if "failed" in statuses:
        return Entry("" if quiet else "failed", tone="failure")
    found = figure(results, metric)
    if found is None:
        return Entry("n/a" if statuses and not quiet else "", tone="quiet")
    return _percent(found.value, found.interval, found.spread or 0)


def protocol(grid: Grid) -> str:
    cell = grid.cells[0]
    rates = sorted({cell.poison_rate for cell in grid.cells if cell.attack != NONE})
    parts = [f"Preset {cell.recipe.preset}"]
    if counts := next((cell.counts for cell in grid.cells if cell.counts), None):
        parts.append(f"{counts['train']:,} training and {counts['test']:,} test rows")
    if rates:
        parts.append(f"{', '.join(f'{100 * rate:g}%' for rate in rates)} poisoned, {cell.label_mode} labels")
    parts += [f"target {cell.target}", f"{cell.device.type} ({cell.device.hardware}), {cell.recipe.precision}"]
    if grid.overrides:
        parts.append(", ".join(grid.overrides))
    seeds = ", ".join(map(str, sorted(grid.seeds)))
    return f"{'; '.join(parts)}. {'Seeds' if len(grid.seeds) > 1 else 'Seed'} {seeds}"


def remarks(grid: Grid) -> Iterator[Entry]:
    gaps: dict[tuple[str, str], list[str]] = defaultdict(list)
    for attack, row in grid.rows.items():
        for defense, results in row.items():
            if lacking := sorted(grid.seeds - {result.cell.seed for result in results}):
                gaps[defense, ", ".join(map(str, lacking))].append(attack)
        cells = [result.cell for result in row.get(NONE, [])]
        if weak := sum(cell.took is False for cell in cells):
            seeds = f" for {weak} of {len(cells)} seeds" if cells[1:] else ""
            yield Entry(f"* {attack} did not take{seeds}, so a low ASR is no credit to a defense.", tone="warning")
        if cut := max((cell.counts.get("triggered_cut_off", 0) for cell in cells), default=0):
            yield Entry(f"{attack}: the victim's length limit cuts the trigger in {cut} test rows.", tone="warning")
        yield from _other_sets(attack, row.get(NONE, []))
    for (defense, listed), attacks in gaps.items():
        text = f"{', '.join(attacks)} / {defense} lacks seed {listed}, so it is not comparable with the rest."
        yield Entry(text, tone="warning")
    for defense in dict.fromkeys(cell.defense for cell in grid.cells if cell.knows_target):
        yield Entry(f"{defense} is told the target label.")
    yield from _reasons(grid.cells)


def _tuned(trial: Trial) -> str:
    return f", then tuned on clean {trial.recipe.clean_tune.name}" if trial.recipe.clean_tune else ""


def _other_sets(attack: str, results: Sequence[Result]) -> Iterator[Entry]:
    """The attack's ASR before clean tuning, and on its own variants."""
    if (before := rate(results, "asr_before_tuning", quiet=True)).text:
        yield Entry(f"{attack}: ASR was {before.text} before the tuning, and is {rate(results, 'asr').text}.")
    for metric in dict.fromkeys(metric for result in results for metric in result.cell.metrics):
        if metric.endswith("_asr") and (twin := rate(results, f"control_{metric}", quiet=True)).text:
            name = metric.removesuffix("_asr").replace("_", " ")
            yield Entry(
                f"{attack}: the {name} trigger has ASR {rate(results, metric).text}, and {twin.text} on the twin."
            )


def _percent(value: float, interval: Interval | None, spread: float = 0) -> Entry:
    error = f"({100 * interval.low:.0f}-{100 * interval.high:.0f})" if interval else f"±{100 * spread:.1f}"
    return Entry("100" if value == 1 else f"{100 * value:.1f}", error)


def _searches(inversion: Inversion) -> Iterator[list[Entry]]:
    attacked = inversion.attack != NONE
    rate_asked = [f"{100 * inversion.poison_rate:g}%"] * attacked
    attack = " ".join([inversion.attack, *rate_asked, *inversion.recipe.attack.flags]) + f", seed {inversion.seed}"
    for search in inversion.labels:
        label = search.label + " (target)" * (attacked and search.label == inversion.target)
        for model, found in {"attacked": search.model, "twin": search.twin}.items():
            if attacked or model == "twin":
                marks = found.planted
                planted = "" if marks is None else f"rank {marks.index(True) + 1}" if any(marks) else "no"
                asr = Entry("") if found.asr is None else _percent(found.asr, found.interval)
                yield [*map(Entry, (attack, label, model, found.triggers[0])), asr, Entry(planted)]


def _reasons(trials: Sequence[Trial]) -> Iterator[Entry]:
    for status, reason in dict.fromkeys((trial.status, trial.reason) for trial in trials if trial.reason):
        yield (
            Entry(f"failed: {reason}", tone="failure") if status == "failed" else Entry(f"n/a: {reason}", tone="quiet")
        )
