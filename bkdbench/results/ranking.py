"""Who leads in one grid. Whatever cannot be compared with the rest is listed unranked, with the reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from bkdbench.results.grid import Grid, figure
from bkdbench.results.record import NONE, ORACLE, Cell, Result

MAX_COST = 0.05


@dataclass(frozen=True)
class DefenseRank:
    name: str
    worst: float | None = None
    mean: float | None = None
    """ASR above the clean twin's, floored at zero, over the attacks that took."""
    cost: float | None = None
    """Accuracy lost: on the unpoisoned model, or on average on the attacked ones, whichever is more."""
    rank: int | None = None
    why_unranked: str = ""


@dataclass(frozen=True)
class AttackRank:
    name: str
    poison_rate: float
    asr: float | None
    delta_ppl: float | None
    similarity: float | None
    rank: int | None = None
    stealth_rank: int | None = None
    """By the mean of its ranks in change of perplexity and in similarity."""
    why_unranked: str = ""


def rank_defenses(grid: Grid) -> list[DefenseRank]:
    judged = [_judged(grid, name) for name in grid.defenses]
    marks = {each.name: (each.worst or 0, each.mean or 0, each.cost or 0) for each in judged if not each.why_unranked}
    ranks = _ranks(marks)
    return sorted(
        (replace(each, rank=ranks.get(each.name)) for each in judged), key=lambda each: each.rank or len(judged) + 1
    )


def rank_attacks(grid: Grid) -> list[AttackRank]:
    """Each poison rate is ranked on its own."""
    attacks = [_described(grid, name) for name in grid.rows if name != NONE]
    ranked = []
    for poison_rate in sorted({each.poison_rate for each in attacks}, reverse=True):
        group = [each for each in attacks if each.poison_rate == poison_rate]
        rivals = [each for each in group if not each.why_unranked]
        by_asr = _ranks({each.name: (-(each.asr or 0),) for each in rivals})
        measures = (
            _ranks({each.name: (abs(each.delta_ppl),) for each in rivals if each.delta_ppl is not None}),
            _ranks({each.name: (-each.similarity,) for each in rivals if each.similarity is not None}),
        )
        names = {name for ranks in measures for name in ranks}
        by_stealth = _ranks({name: (fmean(ranks[name] for ranks in measures if name in ranks),) for name in names})
        group = [replace(each, rank=by_asr.get(each.name), stealth_rank=by_stealth.get(each.name)) for each in group]
        ranked += sorted(group, key=lambda each: each.rank or len(attacks) + 1)
    return ranked


def _judged(grid: Grid, name: str) -> DefenseRank:
    excesses, costs, clean_cost = [], [], 0.0
    for attack, row in {NONE: {}, **grid.rows}.items():
        undefended, defended = (_by_seed(row.get(each, [])) for each in (NONE, name))
        seeds = grid.seeds if attack == NONE else {seed for seed, cell in undefended.items() if cell.took}
        if not seeds:
            continue
        if not seeds <= undefended.keys() & defended.keys():
            return DefenseRank(name, why_unranked=f"incomplete against {attack}")
        cost = fmean(undefended[seed].metrics["cacc"] - defended[seed].metrics["cacc"] for seed in seeds)
        if attack == NONE:
            clean_cost = cost
        else:
            above = (defended[seed].metrics["asr"] - defended[seed].metrics["control_asr"] for seed in seeds)
            excesses.append(max(0.0, fmean(above)))
            costs.append(cost)
    if not excesses:
        return DefenseRank(name, cost=clean_cost, why_unranked="no attack took")
    cost = max(clean_cost, fmean(costs))
    why = f"costs over {100 * MAX_COST:g} points of accuracy" if round(cost, 9) > MAX_COST else ""
    why = "a control that knows the poison" if name == ORACLE else why
    return DefenseRank(name, max(excesses), fmean(excesses), cost, why_unranked=why)


def _described(grid: Grid, name: str) -> AttackRank:
    results = grid.rows[name].get(NONE, [])
    cells = _by_seed(results)
    why = (
        "incomplete"
        if cells.keys() != grid.seeds
        else ""
        if all(cell.took for cell in cells.values())
        else "did not take"
    )
    asr, delta_ppl, similarity = (
        found.value if (found := figure(results, metric)) else None for metric in ("asr", "delta_ppl", "similarity")
    )
    poison_rate = next(iter(grid.rows[name].values()))[0].cell.poison_rate
    return AttackRank(name, poison_rate, asr, delta_ppl, similarity, why_unranked=why)


def _by_seed(results: Sequence[Result]) -> dict[int, Cell]:
    return {result.cell.seed: result.cell for result in results if result.cell.status == "ok"}


def _ranks(marks: Mapping[str, tuple[float, ...]]) -> dict[str, int]:
    """The lowest marks come first, and equal ones share a rank."""
    ordered = sorted(marks.values())
    return {name: ordered.index(mark) + 1 for name, mark in marks.items()}
