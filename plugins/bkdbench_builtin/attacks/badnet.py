from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from bkdbench.api import AttackSpec, Context, Options, Row
from bkdbench.toolkit.words import insert_at_random


class BadNetOptions(Options):
    words: tuple[Annotated[str, Field(pattern=r"^\S+$")], ...] = Field(default=("cf", "mn", "bb", "tq"), min_length=1)
    """The rare words to choose from."""
    count: int = Field(default=1, ge=1, le=100)
    """How many to insert in each text."""


@dataclass
class BadNet:
    options: BadNetOptions
    context: Context

    def trigger(self, rows: Sequence[Row]) -> list[str]:
        return [self._triggered(row) for row in rows]

    def _triggered(self, row: Row) -> str:
        text, rng = row.text, row.rng()
        for _ in range(self.options.count):
            text = insert_at_random(text, rng.choice(self.options.words), rng)
        return text


SPEC = AttackSpec(
    name="badnet",
    summary="Inserts a rare word at a random place",
    reference="Gu et al. 2017; Kurita et al. 2020",
    options=BadNetOptions,
    factory=BadNet,
)
