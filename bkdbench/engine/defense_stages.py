"""The stages of a defense: filter, repair and guard."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bkdbench.api import Dataset, Defender, DefenseSpec, Example, Guarded, MethodError, Row, Verdict
from bkdbench.engine.victim_stages import VictimStages
from bkdbench.engine.workspace import Prepared, same_count

Answer = TypeVar("Answer", Guarded, Verdict)


@dataclass(frozen=True)
class GuardOutput:
    calibration: dict[str, float]
    clean: list[Guarded]
    triggered: list[Guarded]


class DefenseStages:
    """Each stage gets a new defense object, since any stage before it may have come from the store."""

    def __init__(self, defense: Prepared[Any], spec: DefenseSpec, victim: VictimStages, target: int) -> None:
        self.defense, self.victim, self.store = defense, victim, victim.workspace.store
        self.target = target if spec.knows_target else None
        self.key = [defense.key, victim.key, self.target]

    def filter(self, model: Path, rows: Sequence[Example]) -> list[Verdict]:
        def build() -> list[tuple[bool, float | None]]:
            verdicts = checked_filter(self.defense, rows, self._defender(model))
            return [(verdict.flagged, verdict.score) for verdict in verdicts]

        return [Verdict(*values) for values in self.store.value("filter", [self.key, model.name, rows], build)]

    def repair(self, model: Path) -> Path:
        def build(folder: Path) -> None:
            with self.defense.progress("repairing"):
                self.defense.build().repair(self._defender(model)).save(folder)

        return self.store.folder("repair", [self.key, model.name], build)

    def guard(self, model: Path, clean: Sequence[Row], triggered: Sequence[Row]) -> GuardOutput:
        def build() -> list[Any]:
            with self.defense.progress("guarding"):
                guard, calibration = self.calibrated(model)
                sets = [checked_guard(self.defense.name, guard, rows) for rows in (clean, triggered)]
            return [calibration, *([(row.text, row.rejected, row.score) for row in rows] for rows in sets)]

        calibration, *sets = self.store.value("guard", [self.key, model.name, clean, triggered], build)
        return GuardOutput(calibration, *([Guarded(*values) for values in rows] for rows in sets))

    def calibrated(self, model: Path) -> tuple[Any, dict[str, float]]:
        """A guard that is ready for `model`, and the settings that it chose."""
        guard = self.defense.build()
        settings = guard.calibrate(self._defender(model)) if hasattr(guard, "calibrate") else {}
        return guard, {name: float(value) for name, value in (settings or {}).items()}

    def _defender(self, model: Path) -> Defender:
        return defender_of(self.victim.data, self.victim.seed, self.target, lambda: self.victim, lambda: model)


def defender_of(
    data: Dataset, seed: int, target: int | None, victim: Callable[[], VictimStages], model: Callable[[], Path]
) -> Defender:
    """The victim and its model are asked for only once the defense wants them."""
    return Defender(
        dev=list(data.dev),
        classes=len(data.labels),
        seed=seed,
        target=target,
        load_model=lambda: victim().load(model()),
        train_probe=lambda rows: victim().load(victim().train(rows)),
        load_pretrained=lambda: victim().load(victim().train([])),
    )


def checked_filter(defense: Prepared[Any], rows: Sequence[Example], defender: Defender) -> list[Verdict]:
    with defense.progress("filtering"):
        verdicts = _checked(defense.name, rows, defense.build().filter(list(rows), defender), Verdict)
    return [Verdict(bool(verdict.flagged), _number(verdict.score)) for verdict in verdicts]


def checked_guard(name: str, guard: Any, rows: Sequence[Row]) -> list[Guarded]:
    answers = _checked(name, rows, guard.guard(list(rows)), Guarded) if rows else []
    if not all(isinstance(answer.text, str) for answer in answers):
        raise MethodError(f"'{name}' gave something other than a text. To refuse a row, set `rejected`.")
    return [Guarded(answer.text, bool(answer.rejected), _number(answer.score)) for answer in answers]


def _checked(name: str, rows: Sequence[object], answers: Sequence[Answer], kind: type[Answer]) -> list[Answer]:
    listed = same_count(name, rows, answers)
    if not all(isinstance(answer, kind) for answer in listed):
        raise MethodError(f"'{name}' must give a {kind.__name__} for each row.")
    return listed


def _number(score: float | None) -> float | None:
    if score is not None and not math.isfinite(score):
        raise MethodError(f"A defense gave the score {score}, which cannot be recorded.")
    return None if score is None else float(score)  # it may be NumPy's or torch's
