"""Weights & Biases, as a plugin that listens to a run's events."""

from types import TracebackType
from typing import Any, Self

from bkdbench.api import InputError, events, hookimpl


class Wandb:
    """Pass it among `plugins`, inside a `with` block. The W&B run starts once the settings have been checked."""

    def __init__(self, project: str) -> None:
        try:
            import wandb
        except ImportError as error:
            raise InputError("Tracking needs wandb. Install it with: pip install 'bkdbench[wandb]'") from error
        self._wandb, self._project = wandb, project
        self._run: Any = None
        self._cell, self._stages = "", list[str]()
        self._curve: str | None = None
        self._curves = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._run:
            self._run.finish(exit_code=int(error is not None))

    @hookimpl
    def bkdbench_event(self, event: events.Event) -> None:
        match event:
            case events.Configured(job, options):
                self._start(job, dict(options))
            case events.CellStarted(name):
                self._cell = name
            case events.StageStarted(name):
                self._stages, self._curve = [*self._stages, name], None
            case events.StageDone():
                self._stages, self._curve = self._stages[:-1], None
            case events.Loss(step, value) if self._run:
                curve = self._curve or self._new_curve()
                self._run.log({f"loss/{curve}": value, f"step/{curve}": step})
            case events.Table(name, rows) if self._run and rows:
                columns = list(dict.fromkeys(column for row in rows for column in row))
                data = [[row.get(column) for column in columns] for row in rows]
                self._run.log({name: self._wandb.Table(columns=columns, data=data)})

    def _start(self, job: str, config: dict[str, object]) -> None:
        # Without this, W&B would upload all that the command prints, examples of the user's rows included.
        settings = self._wandb.Settings(console="off")
        try:
            self._run = self._wandb.init(project=self._project, job_type=job, config=config, settings=settings)
        except self._wandb.Error as error:
            raise InputError(f"Could not start a W&B run: {error}") from error

    def _new_curve(self) -> str:
        """Numbered, since a cell can train several models. W&B reads `*` and `/` in a name as syntax."""
        self._curves += 1
        name = " ".join([str(self._curves), self._cell, *self._stages])
        self._curve = " ".join("".join(letter if letter.isalnum() else " " for letter in name).split())[:120]
        self._run.define_metric(f"step/{self._curve}", hidden=True)
        self._run.define_metric(f"loss/{self._curve}", step_metric=f"step/{self._curve}")
        return self._curve
