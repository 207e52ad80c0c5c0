"""The stored form of a result. Changing a field means raising SCHEMA_VERSION and migrating older records."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from bkdbench.api import Precision, Preset

SCHEMA_VERSION = 1
NONE = "none"
"""The name of no attack, and of no defense."""

LabelMode = Literal["dirty", "clean", "mixed"]
Status = Literal["ok", "failed", "not_applicable"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Interval(Record):
    """A 95% interval. For a rate, `count` of `total` rows; for a paired difference, the net count."""

    low: float
    high: float
    count: int
    total: int


class Step(Record):
    """A method, with every option resolved."""

    name: str
    options: dict[str, Any] = {}
    overrides: list[str] = []
    """The options that differ from the preset's."""


class Data(Record):
    name: str
    labels: list[str]
    sample: dict[str, int | Literal["all"]]
    digest: str
    """Of the sampled rows."""


class Recipe(Record):
    """All that a user chose, or left to a default, for one cell."""

    preset: Preset
    dataset: Data
    attack: Step
    victim: Step
    defense: Step
    stealth: Step
    seed: int
    poison_rate: float
    label_mode: LabelMode
    target: str
    precision: Precision


class DeviceUsed(Record):
    type: str
    hardware: str


class Times(Record):
    finished: datetime
    seconds: float
    """A shared stage counts for the first cell that needs it."""


class Cell(Record):
    dataset: str
    attack: str
    victim: str
    defense: str
    seed: int
    poison_rate: float
    label_mode: LabelMode
    target: str
    clean_tuned: bool = False
    took: bool | None = None
    status: Status
    reason: str | None = None
    knows_target: bool = False
    metrics: dict[str, float] = {}
    counts: dict[str, int] = {}
    intervals: dict[str, Interval] = {}
    calibration: dict[str, float] = {}
    recipe: Recipe
    versions: dict[str, str]
    device: DeviceUsed
    times: Times

    @property
    def name(self) -> str:
        return cell_name(self.recipe)


class TriggerExample(Record):
    text: str
    triggered: str


class Result(Record):
    """One file of a results folder. The examples stand apart, so that a report holds no text of a user's data."""

    schema_version: int = SCHEMA_VERSION
    cell: Cell
    examples: list[TriggerExample] = []


def cell_name(recipe: Recipe) -> str:
    attack = NONE if recipe.attack.name == NONE else f"{recipe.attack.name} at {recipe.poison_rate:g}"
    return f"{recipe.dataset.name} / {attack} / {recipe.victim.name} / {recipe.defense.name} / seed {recipe.seed}"
