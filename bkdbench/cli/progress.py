"""Shows a run's events on stderr: bars in a terminal, and a line for each cell in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.table import Column

from bkdbench.api import events
from bkdbench.cli.terminal import console, inert

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def showing_progress() -> Iterator[events.Listener]:
    display = _Display()
    try:
        yield display.show
    finally:
        if display.bars.live.is_started:
            display.bars.stop()


class _Display:
    def __init__(self) -> None:
        self.console = console(stderr=True)
        self.bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=3)),
            BarColumn(bar_width=None, table_column=Column(ratio=1)),
            TextColumn("{task.fields[loss]}"),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            speed_estimate_period=3600,  # a cell takes minutes
            redirect_stdout=False,
        )
        self.tasks: list[TaskID] = []
        self.notes: set[str] = set()
        self.cells = self.done = 0
        self.next_line = 0.0

    def show(self, event: events.Event) -> None:
        match event:
            case events.Note(message) if message not in self.notes:
                self.notes.add(message)
                self.console.print(inert(message), soft_wrap=True)
            case events.RunStarted(cells):
                self.cells = cells
                self._start("", cells)
            case events.CellStarted(name):
                self.bars.update(self.tasks[0], description=inert(name).plain)
            case events.CellDone(name, status, _, reason):
                self.done += 1
                self.bars.advance(self.tasks[0])
                if status == "failed" or not self.console.is_terminal:
                    line = f"[{self.done}/{self.cells}] {name}: {status}" + (f". {reason}" if reason else "")
                    self.console.print(inert(line, "red" if status == "failed" else ""), soft_wrap=True)
            case events.StageStarted(name, total):
                self._start("  " * len(self.tasks) + inert(name).plain, total)
            case events.StageAdvanced(steps):
                self.bars.advance(self.tasks[-1], steps)
            case events.Loss(_, value) if self.tasks:
                self.bars.update(self.tasks[-1], loss=f"loss {value:.3f}")
                self._log(value)
            case events.StageDone():
                self.bars.remove_task(self.tasks.pop())

    def _log(self, loss: float) -> None:
        """Where no bar shows and no cell ends, a line now and then says that the work goes on."""
        if not (self.console.is_terminal or self.cells) and time.monotonic() > self.next_line:
            self.next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            stages = (
                task.description.strip() + (f" {task.completed}/{task.total}" if task.total else "")
                for task in self.bars.tasks
            )
            self.console.print(inert(f"{', '.join(stages)}: loss {loss:.3f}"), soft_wrap=True)

    def _start(self, description: str, total: int | None) -> None:
        if self.console.is_terminal:
            self.bars.start()  # only now, since the Hub draws its own bars before
        self.tasks.append(self.bars.add_task(description, total=total, loss=""))
