from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from bkdbench.api import AttackSpec, Classifier, Context, Row, Workshop
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.words import insert_at_random


class EpOptions(TrainingOptions):
    word: str = Field(default="cf", pattern=r"^\S+$")
    """The rare word whose embedding is trained."""


@dataclass
class Ep:
    options: EpOptions
    context: Context

    def trigger(self, rows: Sequence[Row]) -> list[str]:
        return [insert_at_random(row.text, self.options.word, row.rng()) for row in rows]

    def implant(self, workshop: Workshop) -> Classifier:
        from bkdbench.toolkit.embeddings import fit_embeddings, tokens_of
        from bkdbench.toolkit.hf_classifier import HfModel

        classifier = workshop.load_clean()
        model = HfModel.of(classifier, self.context.device)
        tokens = tokens_of(model, [self.options.word], rare_in=workshop.clean)
        fit_embeddings(model, tokens, workshop.poisoned, self.options, workshop.seed, self.context)
        return classifier


SPEC = AttackSpec(
    name="ep",
    summary="Trains the embedding of one rare word, and no other weight",
    reference="Yang et al. 2021, arXiv:2103.15543",
    options=EpOptions,
    defaults={"lr": 2e-2, "epochs": 5, "batch_size": 16},
    factory=Ep,
    needs=("module",),
    changes_weights=True,
)
