"""Arranges results as tables: attacks down, defenses across, and seeds together."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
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


def figure(results: Iterable[Result], metric: str) -> Figure | None:
    cells = [result.cell for result in results if metric in result.cell.metrics]
    values = [cell.metrics[metric] for cell in cells]
    if len(values) > 1:
        return Figure(fmean(values), None, stdev(values))
    return Figure(values[0], cells[0].intervals.get(metric), None) if values else None


def grids(results: Iterable[Result]) -> list[Grid]:
    groups = defaultdict(list)
    for result in results:
        varying = {"attack", "defense", "seed", "poison_rate"}
        groups[result.cell.recipe.model_dump_json(exclude=varying), result.cell.device.type].append(result)
    return [_grid(group) for group in groups.values()]


def _grid(results: list[Result]) -> Grid:
    cells = [result.cell for result in results]
    several_rates = len({cell.poison_rate for cell in cells if cell.attack != NONE}) > 1
    attacks = _labels([cell.recipe.attack for cell in cells])
    defenses = _labels([cell.recipe.defense for cell in cells])
    rows: dict[str, dict[str, list[Result]]] = {}
    for result, attack, defense in zip(results, attacks, defenses, strict=True):
        if several_rates and attack != NONE:
            attack += f" at {100 * result.cell.poison_rate:g}%"
        rows.setdefault(attack, {}).setdefault(defense, []).append(result)
    return Grid({attack: rows[attack] for attack in _none_first(rows)}, _none_first(defenses), cells)


def _none_first(labels: Iterable[str]) -> list[str]:
    return sorted(dict.fromkeys(labels), key=lambda label: label != NONE)


def _labels(steps: Sequence[Step]) -> list[str]:
    """Each step's name, with the options in which it differs from others of that name."""
    first: dict[str, Step] = {}
    differing: dict[str, set[str]] = defaultdict(set)
    for step in steps:
        reference = first.setdefault(step.name, step).options
        keys = step.options.keys() | reference.keys()
        differing[step.name] |= {key for key in keys if step.options.get(key) != reference.get(key)}
    return [
        " ".join([step.name, *(f"{key}={_shown(step.options.get(key))}" for key in sorted(differing[step.name]))])
        for step in steps
    ]


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
