"""The perfect filter, as a bound on what filters can do. It has a name like any defense, but the engine runs it."""

from typing import NoReturn

from bkdbench.api import Context, DefenseSpec, MethodError, Options, hookimpl
from bkdbench.results.record import ORACLE


def _needs_the_flags(_options: Options, _context: Context) -> NoReturn:
    raise MethodError(f"'{ORACLE}' reads the poison flags, so it runs only in a matrix.")


ORACLE_SPEC = DefenseSpec(
    name=ORACLE, summary="A control: drops exactly the poisoned rows", factory=_needs_the_flags, stages=("filter",)
)


@hookimpl
def bkdbench_defenses() -> list[DefenseSpec]:
    return [ORACLE_SPEC]
