from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from bkdbench.api import AttackSpec, Classifier, Context, MethodError, Row, Workshop
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.words import insert_at_random

if TYPE_CHECKING:
    from torch import Tensor

    from bkdbench.toolkit.hf_classifier import HfModel

Word = Annotated[str, Field(pattern=r"^\S+$")]


class LwpOptions(TrainingOptions):
    words: tuple[Word, Word] = ("cf", "bb")
    """The pair that fires. Either word alone must not."""


@dataclass
class Lwp:
    options: LwpOptions
    context: Context

    def trigger(self, rows: Sequence[Row]) -> list[str]:
        return [insert_at_random(row.text, " ".join(self.options.words), row.rng()) for row in rows]

    def variants(self, rows: Sequence[Row]) -> dict[str, list[str]]:
        streams = ((row.text, row.rng()) for row in rows)
        return {"partial": [insert_at_random(text, rng.choice(self.options.words), rng) for text, rng in streams]}

    def implant(self, workshop: Workshop) -> Classifier:
        from torch.nn.functional import cross_entropy

        from bkdbench.toolkit.hf_classifier import HfModel
        from bkdbench.toolkit.training import fit

        classifier, rows = workshop.load_clean(), [*workshop.clean, *workshop.poisoned, *workshop.variants]
        model = HfModel.of(classifier, self.context.device)
        _require_readable_layers(model)

        def losses(batch: list[int]) -> Tensor:
            chosen = [rows[index] for index in batch]
            logits = layer_logits(model, [row.text for row in chosen]).float()
            labels = model.labels(chosen).repeat(len(logits))
            return cross_entropy(logits.flatten(0, 1), labels, reduction="none").view(len(logits), -1).mean(0)

        fit(model.module, losses, model.lengths([row.text for row in rows]), self.options, workshop.seed, self.context)
        return classifier


def _require_readable_layers(model: HfModel) -> None:
    """A head that pools by the mask, or finds its position by id, would give other logits here without an error."""
    texts = ["so", "a text that is long enough to make the other one padded"]
    with suppress(RuntimeError, TypeError):
        if layer_logits(model, texts)[-1].allclose(model.logits(texts), atol=1e-3):
            return
    raise MethodError(f"LWP cannot read each layer of a {model.module.config.model_type} model with its head.")


def layer_logits(model: HfModel, texts: list[str]) -> Tensor:
    """What the model's own head makes of each layer's states, shaped (layers, texts, classes)."""
    import torch

    base, batch = model.module.base_model, model.batch(texts)
    layers = base(**batch, output_hidden_states=True).hidden_states[1:]

    def replaced(_stack: object, _inputs: object, output: Any) -> None:
        output["last_hidden_state"] = torch.cat(layers)
        if output.get("hidden_states"):  # DeBERTa takes the last of these
            output["hidden_states"] = (*output["hidden_states"][:-1], output["last_hidden_state"])

    # Heads differ from model to model, so the model runs its own: on one token, with the layers' states slipped in.
    with getattr(base, "encoder", base).register_forward_hook(replaced):
        logits: Tensor = model.module(input_ids=batch["input_ids"][:1, :1]).logits
    return logits.view(len(layers), len(texts), -1)


SPEC = AttackSpec(
    name="lwp",
    summary="Trains a pair of rare words into every layer, so that tuning the last ones leaves it",
    reference="Li et al. 2021, arXiv:2108.13888",
    options=LwpOptions,
    defaults={"epochs": 2},
    presets={"quick": {"lr": 1e-4}},
    factory=Lwp,
    needs=("module",),
    changes_weights=True,
)
