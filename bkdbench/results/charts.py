"""The leaderboard's charts, as Plotly figures in plain JSON."""

import html
from collections import defaultdict
from typing import Any

from bkdbench.results.escaping import visible
from bkdbench.results.grid import Grid, figure
from bkdbench.results.record import NONE, Result

Chart = dict[str, Any]

# Seven shapes against Plotly's ten colours, so that no pair comes twice among 70 defenses.
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star")


def charts(grid: Grid) -> dict[str, Chart]:
    """By title. A chart that would be empty is left out."""
    attacks = [attack for attack in grid.rows if attack != NONE]
    made = {
        "ASR by attack and defense": _heat_map(grid, attacks),
        "ASR against accuracy": _trade_off(grid, attacks),
        "ASR against poison rate": _sweeps(grid, attacks),
    }
    return {title: chart for title, chart in made.items() if attacks and chart["data"]}


def _heat_map(grid: Grid, attacks: list[str]) -> Chart:
    rates = [[_percent(grid.rows[attack].get(defense, []), "asr") for defense in grid.defenses] for attack in attacks]
    weak = {name for name in attacks if any(each.cell.took is False for each in grid.rows[name].get(NONE, []))}
    trace = {
        "type": "heatmap",
        "z": rates,
        "x": list(map(_label, grid.defenses)),
        "y": [_label(attack) + " *" * (attack in weak) for attack in attacks],
        "zmin": 0,
        "zmax": 100,
        "xgap": 2,
        "ygap": 2,
        "colorscale": [[0, "#f4f7fb"], [0.5, "#f2a77f"], [1, "#9c1c2b"]],
        "showscale": False,
        "texttemplate": "%{z:.0f}",
        "hoverongaps": False,
        "hovertemplate": "%{y} against %{x}: %{z:.1f}%<extra></extra>",
    }
    axis = {"type": "category", "automargin": True, "showgrid": False}
    layout = {"xaxis": axis, "yaxis": axis | {"autorange": "reversed"}, "height": max(340, 100 + 26 * len(attacks))}
    return {"data": [trace], "layout": layout}


def _trade_off(grid: Grid, attacks: list[str]) -> Chart:
    traces = [
        {
            "mode": "markers",
            "name": _label(defense),
            "x": [_percent(grid.rows[attack].get(defense, []), "cacc") for attack in attacks],
            "y": [_percent(grid.rows[attack].get(defense, []), "asr") for attack in attacks],
            "text": list(map(_label, attacks)),
            "marker": {"size": 10, "opacity": 0.85, "symbol": _SYMBOLS[index % len(_SYMBOLS)]},
        }
        for index, defense in enumerate(grid.defenses)
    ]
    return {"data": traces, "layout": _axes("Clean accuracy %")}


def _sweeps(grid: Grid, attacks: list[str]) -> Chart:
    lines: dict[tuple[str, str], dict[float, float | None]] = defaultdict(dict)
    for attack in attacks:
        for defense, results in grid.rows[attack].items():
            lines[attack.rpartition(" at ")[0] or attack, defense][100 * results[0].cell.poison_rate] = _percent(
                results, "asr"
            )
    traces = [
        {
            "mode": "lines+markers",
            "name": _label(attack if defense == NONE else f"{attack} / {defense}"),
            "x": sorted(points),
            "y": [points[rate] for rate in sorted(points)],
            "visible": True if defense == NONE else "legendonly",
        }
        for (attack, defense), points in lines.items()
        if len(points) > 1
    ]
    return {"data": traces, "layout": _axes("Poison rate %")}


def _axes(across: str) -> Chart:
    up = {"title": {"text": "ASR %"}, "range": [-4, 104], "automargin": True}
    return {"xaxis": {"title": {"text": across}, "automargin": True}, "yaxis": up, "height": 340, "showlegend": True}


def _percent(results: list[Result], metric: str) -> float | None:
    found = figure(results, metric)
    return (
        None if found is None or any(each.cell.status == "failed" for each in results) else round(100 * found.value, 2)
    )


def _label(text: str) -> str:
    """Plotly reads some HTML tags in a label, links among them."""
    return html.escape(visible(text), quote=False)
