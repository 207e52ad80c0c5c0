"""The values that pass between the engine and plugins."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16"]


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on its parts alone, such as (seed, purpose, row), on any machine."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True, slots=True)
class Row:
    """A text without its label, as attacks and guards see it."""

    id: int
    text: str
    seed: int

    def rng(self) -> random.Random:
        """The row's own random stream, from its start. No other row and no batch affects it."""
        return random.Random(self.seed)


@dataclass(frozen=True, slots=True)
class Example:
    """A labelled text. `id` is unique within its split, and `label` indexes the dataset's label names."""

    id: int
    text: str
    label: int


@dataclass(frozen=True)
class Dataset:
    labels: Sequence[str]
    target: int
    """The label that attacks aim for unless the user names another."""
    train: Sequence[Example]
    dev: Sequence[Example]
    test: Sequence[Example]


@dataclass(frozen=True, slots=True)
class Guarded:
    """A guard's answer for one row. A higher `score` is more suspect."""

    text: str
    rejected: bool = False
    score: float | None = None


@dataclass(frozen=True, slots=True)
class Verdict:
    """A filter's answer for one training row. Flagged rows are dropped. A higher `score` is more suspect."""

    flagged: bool
    score: float | None = None


@dataclass(frozen=True)
class RemoteFile:
    """A file that is downloaded on first use to `path`, relative to the data folder."""

    path: str
    url: str
    sha256: str


@dataclass(frozen=True)
class Device:
    name: str = "cpu"
    """As torch spells it: `cpu`, `mps`, `cuda` or `cuda:1`."""
    precision: Precision = "fp32"

    @property
    def type(self) -> str:
        return self.name.partition(":")[0]
