"""The hooks that a module named in the `bkdbench` entry-point group may implement."""

from collections.abc import Iterable
from typing import Protocol

import pluggy

from bkdbench.api.events import Event
from bkdbench.api.specs import AttackSpec, DatasetSpec, DefenseSpec, InverterSpec, VictimSpec

hookimpl = pluggy.HookimplMarker("bkdbench")
hookspec = pluggy.HookspecMarker("bkdbench")


class Hooks(Protocol):
    @hookspec
    def bkdbench_attacks(self) -> Iterable[AttackSpec]: ...

    @hookspec
    def bkdbench_defenses(self) -> Iterable[DefenseSpec]: ...

    @hookspec
    def bkdbench_victims(self) -> Iterable[VictimSpec]: ...

    @hookspec
    def bkdbench_inverters(self) -> Iterable[InverterSpec]: ...

    @hookspec
    def bkdbench_datasets(self) -> Iterable[DatasetSpec]: ...

    @hookspec
    def bkdbench_event(self, event: Event) -> None:
        """Called with each event of a run."""
