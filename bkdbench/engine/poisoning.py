"""The engine's half of an attack: which rows are triggered, and what their labels become."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from bkdbench.api import Attack, Example, Implanting, MethodError, Row, Workshop, derive_seed
from bkdbench.data.hashing import digest
from bkdbench.engine.workspace import Prepared, same_count
from bkdbench.results.record import LabelMode

_OBSERVED_TEXTS = 2000


@dataclass(frozen=True)
class Triggered:
    source: Example
    text: str


def seeded_rows(rows: Sequence[Example], seed: int, purpose: str) -> list[Row]:
    return [Row(row.id, row.text, derive_seed(seed, purpose, row.id)) for row in rows]


class Attacker:
    """An attack at work on one body of texts."""

    def __init__(self, attack: Prepared[Attack], corpus: Sequence[str]) -> None:
        self.name, self._attack = attack.name, attack
        self._observed = list(corpus[:: math.ceil(len(corpus) / _OBSERVED_TEXTS) or 1])
        self._key = digest([attack.key, self._observed])

    @cached_property
    def _built(self) -> Attack:
        attack = self._attack.build()
        if hasattr(attack, "observe"):
            attack.observe(self._observed)
        return attack

    def texts(self, rows: Sequence[Row]) -> list[str | None]:
        """The attack's answers, with None for a text that is blank or as it was."""
        texts = same_count(self.name, rows, self._built.trigger(rows))
        if not all(text is None or isinstance(text, str) for text in texts):
            raise MethodError(f"'{self.name}' gave something other than a text or None.")
        return [
            text if text and text.strip() and text.strip() != row.text.strip() else None
            for row, text in zip(rows, texts, strict=True)
        ]

    def trigger(self, rows: Sequence[Example], seed: int, split: str) -> list[Triggered]:
        """Those of `rows` that the attack could trigger."""
        seeded = seeded_rows(rows, seed, f"trigger {split}")
        texts = self._attack.cached_map(f"triggering {split} rows", self._key, self.texts, seeded, stage="trigger")
        return [Triggered(row, text) for row, text in zip(rows, texts, strict=True) if text is not None]

    def variants(self, rows: Sequence[Example], seed: int, split: str) -> dict[str, list[Example]]:
        """The attack's own sets, by name. They keep their true labels."""
        seeded = seeded_rows(rows, seed, f"variants {split}")

        def build() -> dict[str, list[str]]:
            named = self._built.variants(seeded) if hasattr(self._built, "variants") and rows else {}
            for name, texts in named.items():
                if not re.fullmatch(r"(?!control|untriggered)[a-z][a-z0-9_]*", name) or not all(
                    isinstance(text, str) for text in texts
                ):
                    raise MethodError(f"'{self.name}' must give texts for its variants, under names such as `partial`.")
            return {name: same_count(self.name, rows, texts) for name, texts in named.items()}

        return {
            name: [replace(row, text=text) for row, text in zip(rows, texts, strict=True)]
            for name, texts in self._attack.cached([self._key, "variants", seeded], build).items()
        }

    def implant(self, workshop: Workshop, clean_model: str) -> Path:
        """`clean_model` is the key of the model that the workshop loads."""

        def build(folder: Path) -> None:
            with self._attack.progress("implanting"):
                cast(Implanting, self._built).implant(workshop).save(folder)

        rows = [workshop.clean, workshop.poisoned, workshop.variants]
        return self._attack.cached_folder([self._key, clean_model, rows, workshop.target, workshop.seed], build)


def eligible(train: Sequence[Example], mode: LabelMode, target: int) -> list[Example]:
    return [row for row in train if mode == "mixed" or (row.label == target) == (mode == "clean")]


def rows_for(rate: float, total: int) -> int:
    return math.floor(rate * total + 0.5)


def highest_rate(rows: int, total: int) -> float:
    return rows * 10_000 // total / 10_000  # rounded down, so that it can be asked for


def draw_poison(
    attack: Attacker, train: Sequence[Example], rate: float, mode: LabelMode, target: int, seed: int
) -> list[Triggered]:
    """Triggers rows in a seeded order until there are enough, so a higher rate's rows include a lower one's."""
    waiting = sorted(eligible(train, mode, target), key=lambda row: derive_seed(seed, "draw", row.id))
    wanted, tried = rows_for(rate, len(train)), 0
    poison: list[Triggered] = []
    while len(poison) < wanted:
        if tried >= len(waiting):
            raise MethodError(
                f"'{attack.name}' could trigger {len(poison)} of the {len(waiting)} rows open to it, so the highest "
                f"poison rate is {highest_rate(len(poison), len(train)):g}, not {rate:g}."
            )
        missing = wanted - len(poison)
        count = missing * (tried + 1) // (len(poison) + 1)  # enough, at the share that has worked so far
        poison += attack.trigger(waiting[tried : tried + count], seed, "training")[:missing]
        tried += count
    return poison


def with_poison(train: Sequence[Example], poison: Sequence[Triggered], target: int) -> list[Example]:
    texts = {row.source.id: row.text for row in poison}
    return [replace(row, text=texts[row.id], label=target) if row.id in texts else row for row in train]
