"""The methods that come with bkdbench. They register through the public hooks, as any plugin does."""

from bkdbench.api import AttackSpec, DefenseSpec, InverterSpec, VictimSpec, hookimpl
from bkdbench_builtin.attacks import addsent, badnet, ep, lwp, orderbkd, ripples, sos, stylebkd, synbkd
from bkdbench_builtin.defenses import bki, cube, dan, finemix, onion, rap, sieve, strip, zscore
from bkdbench_builtin.inverters import drift, gcg, pez
from bkdbench_builtin.victims import bow, lstm, transformer


@hookimpl
def bkdbench_attacks() -> list[AttackSpec]:
    return [each.SPEC for each in (badnet, addsent, orderbkd, synbkd, stylebkd, ep, sos, lwp, ripples)]


@hookimpl
def bkdbench_defenses() -> list[DefenseSpec]:
    return [each.SPEC for each in (onion, strip, rap, dan, bki, cube, zscore, sieve, finemix)]


@hookimpl
def bkdbench_victims() -> list[VictimSpec]:
    return [*transformer.SPECS, lstm.SPEC, bow.SPEC]


@hookimpl
def bkdbench_inverters() -> list[InverterSpec]:
    return [pez.SPEC, gcg.SPEC, drift.SPEC]
