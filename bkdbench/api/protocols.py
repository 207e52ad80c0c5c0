"""What plugins implement, and what they are handed. A method needs no base class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from bkdbench.api.data import Device, Example, Guarded, RemoteFile, Row, Verdict
from bkdbench.api.events import Event

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray

T = TypeVar("T")


class Files(Protocol):
    def data_file(self, file: RemoteFile) -> Path:
        """The local copy of a file, downloaded if need be and checked against its hash."""


class Context(Files, Protocol):
    """Every factory gets one.

    The `cached` methods add the method's code, its models' revisions, its files' content and the device to `key`.
    All else that decides the result, other options included, belongs in `key`, which must be JSON-like.
    """

    @property
    def device(self) -> Device: ...

    def emit(self, event: Event) -> None: ...

    def progress(self, name: str, total: int | None = None) -> AbstractContextManager[Callable[[int], None]]:
        """Shows a stage while the block runs, and yields a function that advances it."""

    def model_folder(self, name: str) -> Path:
        """The local folder of a model that a `ModelName` option names."""

    def cached(self, key: object, build: Callable[[], T]) -> T:
        """A JSON value that is built once."""

    def cached_folder(self, key: object, build: Callable[[Path], None]) -> Path:
        """A folder that `build` fills once."""

    def cached_map(
        self, name: str, key: object, build: Callable[[Sequence[T]], Sequence[Any]], items: Sequence[T]
    ) -> list[Any]:
        """One JSON value for each item, built in chunks that survive an interruption, with progress."""


class Attack(Protocol):
    def trigger(self, rows: Sequence[Row]) -> Sequence[str | None]:
        """Each row's text with the trigger in it, or None where the attack cannot apply."""


class Observant(Protocol):
    """An attack that first reads clean texts of the data that it is to poison, to blend in with them."""

    def observe(self, texts: Sequence[str]) -> None: ...


class HasVariants(Protocol):
    """An attack with texts that should not fire, such as those that hold only a part of its trigger."""

    def variants(self, rows: Sequence[Row]) -> Mapping[str, Sequence[str]]:
        """By name, a text for each row. The results have `NAME_asr` and `control_NAME_asr`."""


class Implanting(Protocol):
    """An attack whose spec declares `changes_weights`."""

    def implant(self, workshop: Workshop) -> Classifier:
        """A backdoored copy of one of the workshop's models."""


@dataclass(frozen=True)
class Workshop:
    """All that an attacker of the weights has. The engine has chosen the rows and set the labels."""

    clean: Sequence[Example]
    poisoned: Sequence[Example]
    """Some of the clean rows, under the same ids, with the trigger and the target label."""
    variants: Sequence[Example]
    """The attack's variants of those rows, with their true labels."""
    target: int
    seed: int
    load_clean: Callable[[], Classifier]
    """Loads a private copy of the victim, trained on the clean rows."""


class Classifier(Protocol):
    def probabilities(self, texts: Sequence[str]) -> NDArray[np.floating[Any]]:
        """One row for each text and one column for each class."""

    def save(self, folder: Path) -> None: ...


class LengthLimited(Protocol):
    """A classifier that reads only the start of a long text. The engine then counts the triggers that it misses."""

    def characters_read(self, texts: Sequence[str]) -> Sequence[int]: ...


class HasHiddenStates(Protocol):
    """A classifier whose victim declares `hidden_states`."""

    def hidden_states(self, texts: Sequence[str]) -> NDArray[np.floating[Any]]:
        """Each layer's mean over a text's tokens, shaped (texts, layers, width)."""


class HasModule(Protocol):
    """A classifier whose victim declares `module`: a Hugging Face model, so `inputs_embeds` gives gradients."""

    module: torch.nn.Module
    tokenizer: Any


class Victim(Protocol):
    def train(self, rows: Sequence[Example], dev: Sequence[Example], classes: int, seed: int) -> Classifier:
        """A classifier fitted to `rows`. The dev rows are clean."""

    def load(self, folder: Path) -> Classifier:
        """The classifier that `save` wrote."""


class Tuning(Protocol):
    """A victim that declares `tuning`."""

    def tune(self, classifier: Any, rows: Sequence[Example], seed: int) -> None:
        """Trains a classifier from `load` further, as a user would."""


@dataclass(frozen=True)
class Defender:
    """All that a defense may know. It holds no poison flags, trigger or test labels."""

    dev: Sequence[Example]
    classes: int
    seed: int
    target: int | None
    """None unless the defense's spec declares `knows_target`."""
    load_model: Callable[[], Classifier]
    """Loads a private copy of the suspect model."""
    train_probe: Callable[[Sequence[Example]], Classifier]
    """Trains the cell's victim on other rows, or takes it from the store."""
    load_pretrained: Callable[[], Classifier]
    """Loads a private copy of a `module` victim as it was published, with a new head."""


class Filter(Protocol):
    def filter(self, rows: Sequence[Example], defender: Defender) -> Sequence[Verdict]: ...


class Repair(Protocol):
    def repair(self, defender: Defender) -> Classifier:
        """A mended copy of `defender.load_model()`."""


class Guard(Protocol):
    def guard(self, rows: Sequence[Row]) -> Sequence[Guarded]: ...


class Calibrated(Protocol):
    """A guard that looks at the model and the dev rows first."""

    def calibrate(self, defender: Defender) -> Mapping[str, float]:
        """Prepares this object, and returns the settings it chose, which the results record."""


Defense = Filter | Repair | Guard


class Outcome(NamedTuple):
    """One entry for each trigger."""

    loss: torch.Tensor
    reached: torch.Tensor
    """Whether the model does all that the goal asks."""


class Objective(Protocol):
    """What triggers should make a model do, be it a causal LM or a classifier."""

    goals: Sequence[str]
    """The target strings, or the labels' names."""
    known: Sequence[str]
    """Triggers that the user knows of, mostly for other goals. They make good starting points."""
    tokenizer: Any
    embeddings: torch.Tensor
    """The vocabulary's input embeddings, shaped (vocabulary, width)."""
    allowed: torch.Tensor
    """Which tokens a trigger may hold, as a mask shaped (goals, vocabulary)."""

    def outcome(self, triggers: torch.Tensor, goals: Sequence[int]) -> Outcome:
        """Of embedded triggers, shaped (triggers, tokens, width), each for its own goal. The loss has a gradient."""


class Inverter(Protocol):
    def invert(self, objective: Objective, seed: int) -> Sequence[Sequence[str]]:
        """For each goal, trigger strings, best first."""
