from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from bkdbench.api import Classifier, Context, Example, VictimSpec, derive_seed
from bkdbench.toolkit.options import TrainingOptions


class LstmOptions(TrainingOptions):
    layers: int = Field(default=2, ge=1, le=16)
    """Stacked bidirectional layers."""
    hidden: int = Field(default=1024, ge=1, le=8192)
    """Units in each direction."""
    embedding: int = Field(default=300, ge=1, le=8192)
    """Width of the word embeddings, which are learnt from scratch."""
    max_length: int = Field(default=512, ge=1)
    """Words and punctuation marks read from each text."""


@dataclass
class Lstm:
    options: LstmOptions
    context: Context

    def train(self, rows: Sequence[Example], dev: Sequence[Example], classes: int, seed: int) -> Classifier:
        from bkdbench.toolkit.device import seeded
        from bkdbench_builtin.victims.lstm_network import LstmClassifier, vocabulary_of

        with seeded(derive_seed(seed, "weights"), self.context.device):
            classifier = LstmClassifier(vocabulary_of(rows), classes, self.options, self.context.device)
        self.tune(classifier, rows, seed)
        return classifier

    def tune(self, classifier: Any, rows: Sequence[Example], seed: int) -> None:
        classifier.fit(rows, self.options, seed, self.context)

    def load(self, folder: Path) -> Classifier:
        from bkdbench_builtin.victims.lstm_network import LstmClassifier

        return LstmClassifier.load(folder, self.options, self.context.device)


SPEC = VictimSpec(
    name="lstm",
    summary="A bidirectional LSTM over words",
    reference="Qi et al. 2021, arXiv:2105.12400",
    options=LstmOptions,
    defaults={"lr": 1e-3, "epochs": 6},
    presets={"quick": {"hidden": 128, "embedding": 128, "lr": 3e-3}},
    factory=Lstm,
    capabilities=("tuning",),
)
