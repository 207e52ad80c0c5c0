from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from bkdbench.api import Classifier, Context, Example, ModelName, VictimSpec, derive_seed
from bkdbench.toolkit.options import TrainingOptions


class TransformerOptions(TrainingOptions):
    model: ModelName
    """The pretrained model to tune."""
    max_length: int = Field(default=512, ge=4)
    """Tokens read from each text, if the model can read so many."""


@dataclass
class Transformer:
    options: TransformerOptions
    context: Context

    def train(self, rows: Sequence[Example], dev: Sequence[Example], classes: int, seed: int) -> Classifier:
        from bkdbench.toolkit.device import seeded
        from bkdbench.toolkit.hf_classifier import HfClassifier

        folder, device = self.context.model_folder(self.options.model), self.context.device
        with seeded(derive_seed(seed, "weights"), device):
            classifier = HfClassifier(folder, device, self.options.max_length, classes)
        self.tune(classifier, rows, seed)
        return classifier

    def tune(self, classifier: Any, rows: Sequence[Example], seed: int) -> None:
        if rows:
            classifier.fit(rows, self.options, seed, self.context)

    def load(self, folder: Path) -> Classifier:
        from bkdbench.toolkit.hf_classifier import HfClassifier

        return HfClassifier(folder, self.context.device, self.options.max_length)


def _spec(name: str, model: str | None, reference: str = "", quick_lr: float = 5e-5) -> VictimSpec:
    return VictimSpec(
        name=name,
        summary=model or "Any Hugging Face model, as hf:ID_OR_FOLDER",
        reference=reference,
        options=TransformerOptions,
        defaults={"model": model} if model else {},
        argument=None if model else "model",
        presets={"quick": {"lr": quick_lr}},  # few rows mean few steps, so each must be larger
        factory=Transformer,
        capabilities=("hidden_states", "module", "tuning"),
    )


SPECS = [
    _spec("bert", "google-bert/bert-base-uncased", "Devlin et al. 2019"),
    _spec("distilbert", "distilbert/distilbert-base-uncased", "Sanh et al. 2019"),
    _spec("roberta", "FacebookAI/roberta-base", "Liu et al. 2019", quick_lr=3e-5),
    _spec("albert", "albert/albert-base-v2", "Lan et al. 2020", quick_lr=2e-5),
    _spec("xlnet", "xlnet/xlnet-base-cased", "Yang et al. 2019", quick_lr=3e-5),
    _spec("minilm", "sentence-transformers/all-MiniLM-L6-v2", "Wang et al. 2020", quick_lr=2e-4),
    _spec("hf", None),
]
