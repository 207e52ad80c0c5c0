"""Frozen records that describe a method without loading it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from bkdbench.api.data import Dataset, RemoteFile
from bkdbench.api.protocols import Attack, Context, Defense, Files, Inverter, Victim

Capability = Literal["hidden_states", "module", "tuning"]
DefenseStage = Literal["filter", "repair", "guard"]
Preset = Literal["quick", "paper"]

NAMES_A_MODEL = object()
ModelName = Annotated[str, Field(min_length=1), NAMES_A_MODEL]
"""An option that holds a Hub id, `ID@REVISION` or a folder. The model is fetched before any training."""


class Options(BaseModel):
    """Base of a method's options. The content behind a `ModelName` or `Path` field is part of the stage's key."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def requires(self) -> Mapping[str, str]:
        """The distributions that these options need, each with the command that installs it."""
        return {}

    def files(self) -> Sequence[Path | RemoteFile]:
        """Other files that the method reads. They are fetched before any training, and are part of the key."""
        return ()


Method = TypeVar("Method", covariant=True)


@dataclass(frozen=True, kw_only=True)
class Spec(Generic[Method]):
    kind: ClassVar[str]

    name: str
    summary: str
    factory: Callable[[Any, Context], Method]
    """Takes the options and a context. Heavy imports go inside it, so that listing and planning stay quick."""
    options: type[Options] = Options
    reference: str = ""
    version: str = "1"
    defaults: Mapping[str, object] = field(default_factory=dict)
    """Option values that replace the options model's own, so that several specs can share one model."""
    presets: Mapping[Preset, Mapping[str, object]] = field(default_factory=dict)
    """Option values that a preset lays over the defaults."""
    argument: str | None = None
    """The option that `NAME:VALUE` sets, as in `hf:FOLDER`."""
    needs: tuple[Capability, ...] = ()
    """What the method needs of a victim besides probabilities."""


@dataclass(frozen=True, kw_only=True)
class AttackSpec(Spec[Attack]):
    kind = "attack"

    changes_weights: bool = False
    """The attack has `implant`, and the user gets a model from it, not training rows."""


@dataclass(frozen=True, kw_only=True)
class VictimSpec(Spec[Victim]):
    kind = "victim"

    capabilities: tuple[Capability, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DefenseSpec(Spec[Defense]):
    kind = "defense"

    stages: tuple[DefenseStage, ...] = ()
    knows_target: bool = False
    standalone: bool = False
    """The guard also works with no victim and no calibration, so `bkdbench defend` can run it."""


@dataclass(frozen=True, kw_only=True)
class InverterSpec(Spec[Inverter]):
    kind = "inverter"

    for_classifiers: Mapping[str, object] | None = field(default_factory=dict)
    """Option values that a matrix lays over the preset's, or None if the search suits language models alone."""


@dataclass(frozen=True, kw_only=True)
class DatasetSpec:
    kind: ClassVar[str] = "dataset"

    name: str
    summary: str
    load: Callable[[Files], Dataset]
    reference: str = ""
