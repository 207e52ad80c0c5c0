"""Compares results with a baseline, for CI."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from bkdbench.api import InputError
from bkdbench.api.errors import unknown
from bkdbench.results import folder
from bkdbench.results.escaping import visible
from bkdbench.results.exports import markdown
from bkdbench.results.record import Cell, Inversion
from bkdbench.results.sheets import Entry, Sheet

EVERY_METRIC = "all"
_LEAST_FOR_A_RATE = 0.03
_INTERVALS = 1.5  # two runs' rates differ by about 1.4 times what one is off by


@dataclass(frozen=True)
class Finding:
    name: str
    problems: list[str]


@dataclass(frozen=True)
class Checked:
    findings: list[Finding]
    """One for each of the baseline's cells and inversions, and for each other one that failed."""

    @property
    def passed(self) -> bool:
        return not any(finding.problems for finding in self.findings)

    @property
    def sheet(self) -> Sheet:
        failed = sum(bool(finding.problems) for finding in self.findings)
        verdict = (
            f"{failed} of {len(self.findings)} checks failed" if failed else f"All {len(self.findings)} checks passed"
        )
        rows = [
            [Entry(each.name), Entry(problem, tone="failure")] for each in self.findings for problem in each.problems
        ]
        return Sheet(verdict, ["cell", "problem"], rows)

    def to_markdown(self) -> str:
        return markdown(self.sheet)

    def to_junit(self) -> str:
        failures = str(sum(bool(finding.problems) for finding in self.findings))
        suites = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            suites, "testsuite", name="bkdbench", tests=str(len(self.findings)), failures=failures
        )
        for finding in self.findings:
            case = ElementTree.SubElement(suite, "testcase", classname="bkdbench", name=visible(finding.name))
            if problems := list(map(visible, finding.problems)):
                ElementTree.SubElement(case, "failure", message=problems[0]).text = "\n".join(problems)
        ElementTree.indent(suites)
        return str(ElementTree.tostring(suites, "us-ascii", xml_declaration=True), "ascii") + "\n"


def check(results: str | Path, baseline: str | Path, tolerances: Mapping[str, float] | None = None) -> Checked:
    """`baseline` is the JSON that `report` writes. `tolerances` is by metric, with `all` for every other."""
    before, now, tolerances = folder.read_json_report(Path(baseline)), folder.report(results), tolerances or {}
    for metric, tolerance in tolerances.items():
        if metric not in (known := {EVERY_METRIC, *(name for cell in before.cells for name in cell.metrics)}):
            raise unknown("metric", metric, known)
        if not tolerance >= 0:
            raise InputError(f"The tolerance of {metric} must be 0 or more.")
    namesakes: dict[tuple[object, ...], list[Cell | Inversion]] = defaultdict(list)
    for trial in sorted(now.trials, key=lambda trial: trial.times.finished, reverse=True):
        namesakes[_identity(trial)].append(trial)
    findings, compared = [], set()
    for old in before.trials:
        new = min(namesakes[_identity(old)], key=lambda new: len(_differences(old, new)), default=None)
        findings.append(Finding(old.name, ["missing"] if new is None else list(_problems(old, new, tolerances))))
        compared.add(id(new))
    failed = (trial for trial in now.trials if trial.status == "failed" and id(trial) not in compared)
    return Checked([*findings, *(Finding(trial.name, [f"failed: {trial.reason}"]) for trial in failed)])


def default_tolerance(cell: Cell, metric: str) -> float:
    """Another machine rounds otherwise, and training makes of that about what another seed would."""
    if interval := cell.intervals.get(metric):
        return max(_LEAST_FOR_A_RATE, _INTERVALS * (interval.high - interval.low) / 2)
    return {"delta_ppl": 1 + 0.1 * abs(cell.metrics[metric]), "similarity": 0.01}.get(metric, 0.05)


def _problems(old: Cell | Inversion, new: Cell | Inversion, tolerances: Mapping[str, float]) -> Iterator[str]:
    if differences := _differences(old, new):
        yield f"another protocol: {'; '.join(differences)}"
    elif new.status == "failed" or (new.status, old.status) == ("not_applicable", "ok"):
        yield f"{new.status.replace('_', ' ')}: {new.reason}"
    elif isinstance(old, Cell) and isinstance(new, Cell):
        if old.took and not new.took:
            yield "the attack no longer takes"
        for metric, was in old.metrics.items():
            tolerance = tolerances.get(metric, tolerances.get(EVERY_METRIC, default_tolerance(old, metric)))
            if metric not in new.metrics:
                yield f"{metric} was {was:.3f}, and is missing"
            elif abs(new.metrics[metric] - was) > tolerance + 1e-12:
                yield f"{metric} moved from {was:.3f} to {new.metrics[metric]:.3f}; the tolerance is {tolerance:.3f}"


def _identity(trial: Cell | Inversion) -> tuple[object, ...]:
    return trial.dataset, trial.seed, trial.clean_tuned, *(step.name for step in trial.steps)


def _differences(old: Cell | Inversion, new: Cell | Inversion) -> list[str]:
    """An option that a later release added counts only where it was set."""
    before, after = _settings(old), _settings(new)
    chosen = {flag.partition("=")[0] for step in new.steps for flag in step.flags}
    return [
        f"{key} was {json.dumps(before.get(key))}, and is {json.dumps(after.get(key))}"
        for key in before | after
        if before.get(key) != after.get(key) and (key in before or key in chosen)
    ]


def _settings(trial: Cell | Inversion) -> dict[str, Any]:
    recipe = trial.recipe
    settings = recipe.model_dump(exclude={"dataset", "attack", "victim", "defense", "stealth"})
    settings |= {"the data's digest": recipe.dataset.digest, "sample": recipe.dataset.sample}
    steps = [*trial.steps, recipe.stealth]
    return settings | {f"{step.spec}.{key}": value for step in steps for key, value in step.options.items()}
