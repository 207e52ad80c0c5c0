"""Arranges results as tables: attacks down, defenses across, and seeds together."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

from bkdbench.results.record import NONE, Cell, Interval, Result, Step


@dataclass(frozen=True)
class Figure:
    """One seed's value with its interval, or several seeds' mean with their standard deviation."""

    value: float
    interval: Interval | None
    spread: float | None


@dataclass(frozen=True)
class Grid:
    """Results that share their data, victim and protocol, and so can be compared."""

    rows: dict[str, dict[str, list[Result]]]
    """By attack, then by defense: one result for each seed."""
    defenses: list[str]
    cells: list[Cell]

    @cached_property
    def seeds(self) -> set[int]:
        return {cell.seed for cell in self.cells}

    @property
    def measured_attacks(self) -> dict[str, list[Result]]:
        """Each attack's undefended results that have figures."""
        undefended = {attack: row.get(NONE, []) for attack, row in self.rows.items() if attack != NONE}
        measured = {name: [each for each in own if each.cell.status == "ok"] for name, own in undefended.items()}
        return {attack: results for attack, results in measured.items() if results}

    @property
    def overrides(self) -> list[str]:
        """The options that differ from the preset's, as `-o` would set them."""
        return list(dict.fromkeys(flag for cell in self.cells for step in cell.steps for flag in step.flags))


def figure(results: Iterable[Result], metric: str) -> Figure | None:
    cells = [result.cell for result in results if metric in result.cell.metrics]
    values = [cell.metrics[metric] for cell in cells]
    if len(values) > 1:
        return Figure(fmean(values), None, stdev(values))
    return Figure(values[0], cells[0].intervals.get(metric), None) if values else None


def grids(results: Iterable[Result]) -> list[Grid]:
    groups = defaultdict(list)
    for result in results:
        cell = result.cell
        groups[cell.recipe.protocol, cell.device.type, _shown(_traits(cell, cell.recipe.victim))].append(result)
    return [_grid(group) for group in groups.values()]


def _grid(results: list[Result]) -> Grid:
    cells = [result.cell for result in results]
    several_rates = len({cell.poison_rate for cell in cells if cell.attack != NONE}) > 1
    attacks = _labels([(cell.attack, _traits(cell, cell.recipe.attack)) for cell in cells])
    defenses = _labels([(cell.defense, _traits(cell, cell.recipe.defense)) for cell in cells])
    rows: dict[str, dict[str, list[Result]]] = {}
    for result, attack, defense in zip(results, attacks, defenses, strict=True):
        if several_rates and attack != NONE:
            attack += f" at {100 * result.cell.poison_rate:g}%"
        rows.setdefault(attack, {}).setdefault(defense, []).append(result)
    return Grid({attack: rows[attack] for attack in _none_first(rows)}, _none_first(defenses), cells)


def _none_first(labels: Iterable[str]) -> list[str]:
    return sorted(dict.fromkeys(labels), key=lambda label: label != NONE)


def _traits(cell: Cell, step: Step) -> dict[str, object]:
    """A method's options, and under `code` a digest of its source, models and files, which no option shows."""
    versions = {key: value for key, value in cell.versions.items() if key.partition(".")[0] == step.spec}
    return step.options | {"code": hashlib.sha256(_shown(versions).encode()).hexdigest()[:6]}


def _labels(methods: Sequence[tuple[str, dict[str, object]]]) -> list[str]:
    """Each method's name, with the traits in which it differs from others of that name."""
    first: dict[str, dict[str, object]] = {}
    differing: dict[str, set[str]] = defaultdict(set)
    for name, traits in methods:
        reference = first.setdefault(name, traits)
        differing[name] |= {key for key in traits | reference if traits.get(key) != reference.get(key)}
    return [
        " ".join([name, *(f"{key}={_shown(traits.get(key))}" for key in sorted(differing[name]))])
        for name, traits in methods
    ]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
