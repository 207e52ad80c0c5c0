"""What a run tells progress bars and trackers, through the `bkdbench_event` hook."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """Something that the user should read."""

    message: str


@dataclass(frozen=True)
class Configured:
    """A job's settings have passed their checks, and its work begins."""

    job: str
    options: Mapping[str, object]


@dataclass(frozen=True)
class RunStarted:
    cells: int


@dataclass(frozen=True)
class CellStarted:
    name: str


@dataclass(frozen=True)
class CellDone:
    name: str
    status: str
    metrics: Mapping[str, float]
    reason: str | None


@dataclass(frozen=True)
class StageStarted:
    """Work that was not in the store has begun. Stages nest; `total` is None where the size is unknown."""

    name: str
    total: int | None


@dataclass(frozen=True)
class StageAdvanced:
    """The innermost stage has done `steps` more of its total."""

    steps: int


@dataclass(frozen=True)
class StageDone:
    """The innermost stage has ended, well or not."""

    name: str


@dataclass(frozen=True)
class Loss:
    step: int
    value: float


@dataclass(frozen=True)
class Table:
    """What a job has found, as it ends."""

    name: str
    rows: Sequence[Mapping[str, object]]


Event = (
    Note | Configured | RunStarted | CellStarted | CellDone | StageStarted | StageAdvanced | StageDone | Loss | Table
)
Listener = Callable[[Event], None]
