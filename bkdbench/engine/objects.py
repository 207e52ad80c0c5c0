"""Lets objects stand among the names of a matrix, as a plugin that lasts for one call."""

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, get_args

from bkdbench.api import (
    AttackSpec,
    Dataset,
    DatasetSpec,
    DefenseSpec,
    InputError,
    InverterSpec,
    Options,
    VictimSpec,
    hookimpl,
)
from bkdbench.api.specs import DefenseStage
from bkdbench.data.hashing import digest
from bkdbench.registry import KINDS, AnySpec
from bkdbench.toolkit.estimators import EstimatorVictim

_TRAITS = ("needs", "capabilities", "knows_target", "standalone", "changes_weights")


class ObjectOptions(Options):
    settings: str
    """A digest of the object's attributes, so that the results of two objects of one class stay apart."""


class Objects:
    def __init__(self, given: Mapping[str, Any]) -> None:
        """`named` is `given`, with a name in the place of each object."""
        self.specs: list[AnySpec] = []
        self.named = dict(given)
        for kind in KINDS:
            if isinstance(items := given.get(f"{kind.kind}s"), list | tuple):
                self.named[f"{kind.kind}s"] = [self._name(kind, item) for item in items]

    def _name(self, kind: type[AnySpec], item: Any) -> str:
        if isinstance(item, str) or hasattr(item, "__fspath__"):
            return str(item)
        spec = spec_of(kind, item)
        namesakes = sum(re.sub(r"-\d+$", "", each.name) == spec.name for each in self.specs)
        self.specs.append(replace(spec, name=f"{spec.name}-{namesakes + 1}") if namesakes else spec)
        return self.specs[-1].name

    def _of(self, kind: type[AnySpec]) -> list[AnySpec]:
        return [spec for spec in self.specs if isinstance(spec, kind)]

    @hookimpl
    def bkdbench_datasets(self) -> list[AnySpec]:
        return self._of(DatasetSpec)

    @hookimpl
    def bkdbench_attacks(self) -> list[AnySpec]:
        return self._of(AttackSpec)

    @hookimpl
    def bkdbench_victims(self) -> list[AnySpec]:
        return self._of(VictimSpec)

    @hookimpl
    def bkdbench_defenses(self) -> list[AnySpec]:
        return self._of(DefenseSpec)

    @hookimpl
    def bkdbench_inverters(self) -> list[AnySpec]:
        return self._of(InverterSpec)


def spec_of(kind: type[AnySpec], item: Any) -> AnySpec:
    """An object is called by its `name`, else after its class. Its attributes may give a spec's other traits."""
    if isinstance(item, kind):
        return item
    if isinstance(item, type):
        raise InputError(f"Pass an object, {item.__name__}(), or a {kind.__name__}, and not the class.")
    name = getattr(item, "name", None) or re.sub(r"(?<=[a-z])(?=[A-Z])", "-", type(item).__name__).lower().strip("_")
    if kind is DatasetSpec and isinstance(item, Dataset):
        return DatasetSpec(name=name, summary="", load=lambda _files: item)
    traits: dict[str, Any] = {
        trait: getattr(item, trait) for trait in _TRAITS if hasattr(item, trait) and trait in kind.__dataclass_fields__
    }
    traits |= {"name": name, "summary": "", "options": ObjectOptions, "defaults": {"settings": _settings(item)}}
    if kind is VictimSpec and _has(item, "fit", "predict_proba"):
        return VictimSpec(factory=lambda *_: EstimatorVictim(item), **traits)
    # A copy for each stage, so that what one cell's calibration sets does not reach the next.
    traits["factory"] = lambda *_: copy.copy(item)
    stages = tuple(stage for stage in get_args(DefenseStage) if _has(item, stage))
    if kind is DefenseSpec and stages:
        return DefenseSpec(stages=stages, **traits)
    wanted = {AttackSpec: ("trigger",), VictimSpec: ("train", "load"), InverterSpec: ("invert",)}
    if kind in wanted and _has(item, *wanted[kind]):
        return kind(**traits)
    expected = {
        "dataset": "be a Dataset",
        "attack": "have `trigger`",
        "victim": "have `train` and `load`, or `fit` and `predict_proba`",
        "defense": "have `filter`, `repair` or `guard`",
        "inverter": "have `invert`",
    }
    raise InputError(f"A {type(item).__name__} cannot stand among the {kind.kind}s: it must {expected[kind.kind]}.")


def _settings(item: Any) -> str:
    values = item.get_params() if _has(item, "get_params") else getattr(item, "__dict__", {})
    return digest(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(values)))[:8]


def _has(item: object, *methods: str) -> bool:
    return all(callable(getattr(item, method, None)) for method in methods)
