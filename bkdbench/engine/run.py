"""Runs planned cells in order, and records each as it ends."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bkdbench.api import Spec, events
from bkdbench.api.errors import explain
from bkdbench.engine import fingerprint
from bkdbench.engine.measure import Figures, Measurement
from bkdbench.engine.plan import PlannedCell
from bkdbench.engine.victim_stages import VictimStages
from bkdbench.engine.workspace import Prepared, Workspace
from bkdbench.registry import Method
from bkdbench.results import folder
from bkdbench.results.record import Cell, DeviceUsed, Result, Status, Times, cell_name


class Run:
    def __init__(self, cells: Sequence[PlannedCell], workspace: Workspace) -> None:
        """Fetches every model, so that a missing one stops the run before any training."""
        from bkdbench.toolkit.device import hardware

        self.cells, self.workspace = cells, workspace
        self.device = DeviceUsed(type=workspace.device.type, hardware=hardware(workspace.device))
        methods = {method.name: method for cell in cells if not cell.obstacle for method in cell.methods}
        self._prepared = {name: Prepared(method, workspace) for name, method in methods.items()}
        self._latest: tuple[str, Measurement] | None = None

    def into(self, out: Path) -> folder.Report:
        emit, results = self.workspace.emit, []
        emit(events.RunStarted(len(self.cells)))
        for planned in self.cells:
            emit(events.CellStarted(cell_name(planned.recipe)))
            result = self._result(planned)
            folder.write(out, result)
            results.append(result)
            emit(events.CellDone(result.cell.name, result.cell.status, result.cell.metrics, result.cell.reason))
        return folder.Report(results)

    def _result(self, planned: PlannedCell) -> Result:
        started, recipe = time.monotonic(), planned.recipe
        figures, reason = Figures(), planned.obstacle
        status: Status = "not_applicable"
        if reason is None:
            try:
                figures, status = self._measurement(planned).figures(planned), "ok"
            except Exception as error:  # a plugin can raise anything, and the other cells must still run
                status, reason = "failed", explain(error)
        versions = {"bkdbench": fingerprint.version("bkdbench")}
        for method in planned.methods:
            versions |= self._prepare(method).versions if method.name in self._prepared else {}
        cell = Cell(
            dataset=recipe.dataset.name,
            attack=recipe.attack.name,
            victim=recipe.victim.name,
            defense=recipe.defense.name,
            seed=recipe.seed,
            poison_rate=recipe.poison_rate,
            label_mode=recipe.label_mode,
            target=recipe.target,
            took=figures.took,
            status=status,
            reason=reason,
            knows_target=bool(planned.defense and planned.defense.spec.knows_target),
            metrics=figures.metrics,
            counts=figures.counts,
            intervals=figures.intervals,
            calibration=figures.calibration,
            recipe=recipe,
            versions=versions,
            device=self.device,
            times=Times(finished=datetime.now(UTC), seconds=round(time.monotonic() - started, 3)),
        )
        return Result(cell=cell, examples=figures.examples)

    def _measurement(self, planned: PlannedCell) -> Measurement:
        shared = planned.recipe.model_dump_json(exclude={"defense"})
        if self._latest is None or self._latest[0] != shared:
            self._latest = None  # frees the model that it holds
            victim = VictimStages(self._prepare(planned.victim), planned.data, planned.recipe.seed, self.workspace)
            self._latest = shared, Measurement(planned, victim, self._prepare)
        return self._latest[1]

    def _prepare(self, method: Method[Spec[Any]]) -> Prepared[Any]:
        return self._prepared[method.name]
