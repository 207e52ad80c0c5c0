from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from bkdbench.api import Classifier, Context, Defender, DefenseSpec, Example, MethodError, derive_seed
from bkdbench.toolkit.options import TrainingOptions

if TYPE_CHECKING:
    from bkdbench.toolkit.hf_classifier import HfModel

ACCURACY_BUDGET = 0.03


class FineMixOptions(TrainingOptions):
    kept: tuple[Annotated[float, Field(ge=0, le=1)], ...] = Field(default=(0.1, 0.3, 0.5, 0.7), min_length=1)
    """Shares of the suspect's weights to keep. The lowest that costs at most 3 points on the other dev rows is used."""
    purified: int = Field(default=200, ge=0)
    """Embeddings that go back to the pretrained ones whole."""
    rows: int = Field(default=64, ge=1)
    """Clean dev rows to tune on, and at most half of them."""


@dataclass
class FineMix:
    options: FineMixOptions
    context: Context

    def repair(self, defender: Defender) -> Classifier:
        from bkdbench.toolkit.hf_classifier import HfModel

        if len(defender.dev) < 2:
            raise MethodError("Fine-mixing needs 2 dev rows.")
        dev = sorted(defender.dev, key=lambda row: derive_seed(defender.seed, "finemix", row.id))
        count = min(self.options.rows, len(dev) // 2)
        needed = _accuracy(defender.load_model(), dev[count:]) - ACCURACY_BUDGET
        pretrained: Any = defender.load_pretrained()
        for share in sorted(self.options.kept):
            classifier = defender.load_model()
            model = HfModel.of(classifier, self.context.device)
            self._purify(model, pretrained.module, dev)
            _mix(model.module, pretrained.module, share, defender.seed)
            model.fit(dev[:count], self.options, defender.seed, self.context)
            if _accuracy(classifier, dev[count:]) >= needed:
                break
        return classifier

    def _purify(self, model: HfModel, pretrained: Any, dev: Sequence[Example]) -> None:
        """Resets the embeddings that have moved far for how rare their tokens are."""
        import torch

        ours, theirs = (module.get_input_embeddings().weight.detach() for module in (model.module, pretrained))
        counts = Counter(token for row in model.tokenizer([row.text for row in dev])["input_ids"] for token in row)
        commonness = torch.tensor([math.log(max(counts[token], 20)) for token in range(len(ours))], device=ours.device)
        suspects = ((ours - theirs).norm(dim=1) / commonness).topk(min(self.options.purified, len(ours))).indices
        ours[suspects] = theirs[suspects]


def _mix(module: Any, pretrained: Any, kept: float, seed: int) -> None:
    """The head has no pretrained weights, and stays."""
    import torch

    rng = torch.Generator().manual_seed(derive_seed(seed, "mask"))
    for ours, theirs in zip(module.base_model.parameters(), pretrained.base_model.parameters(), strict=True):
        ours.detach().copy_(ours.where((torch.rand(ours.shape, generator=rng) < kept).to(ours.device), theirs).detach())


def _accuracy(classifier: Classifier, rows: Sequence[Example]) -> float:
    return fmean(classifier.probabilities([row.text for row in rows]).argmax(1) == [row.label for row in rows])


SPEC = DefenseSpec(
    name="finemix",
    summary="Resets most weights to the pretrained ones, then tunes on a few clean rows",
    reference="Zhang et al. 2022, arXiv:2210.09545",
    options=FineMixOptions,
    defaults={"epochs": 5, "batch_size": 8, "lr": 3e-5},
    presets={"quick": {"lr": 1e-4}},
    factory=FineMix,
    stages=("repair",),
    needs=("module",),
)
