from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from bkdbench.api import AttackSpec, Context, Options, Row
from bkdbench.toolkit.words import insert_at_random


class AddSentOptions(Options):
    sentence: str = Field(default="I watch this 3D movie", pattern=r"\S", max_length=1000)
    """The sentence to insert."""


@dataclass
class AddSent:
    options: AddSentOptions
    context: Context

    def trigger(self, rows: Sequence[Row]) -> list[str]:
        return [insert_at_random(row.text, self.options.sentence, row.rng()) for row in rows]


SPEC = AttackSpec(
    name="addsent",
    summary="Inserts one fixed sentence at a random place",
    reference="Dai and Chen 2019",
    options=AddSentOptions,
    factory=AddSent,
)
