"""Training the embeddings of a few words, and no other weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from bkdbench.api import Context, Example, MethodError
from bkdbench.toolkit.hf_classifier import HfModel
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.training import fit


def tokens_of(model: HfModel, words: Sequence[str]) -> list[int]:
    """Of the words as they stand inside a text and at its start, which some tokenizers tell apart."""
    spellings = [spelling for word in words for spelling in (word, f" {word}")]
    tokens = {token for row in model.tokenizer(spellings, add_special_tokens=False)["input_ids"] for token in row}
    if not tokens or model.tokenizer.unk_token_id in tokens:
        raise MethodError(f"The victim's vocabulary cannot spell all of: {', '.join(words)}.")
    return sorted(tokens)


class Rows(torch.nn.Module):
    """Embeddings that keep their norms, so that nothing in the table stands out."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.free = torch.nn.Parameter(weights.clone())
        self.norms = weights.norm(dim=1, keepdim=True)

    def forward(self) -> Tensor:
        return self.norms * torch.nn.functional.normalize(self.free)


@contextmanager
def trainable_embeddings(model: HfModel, tokens: Sequence[int]) -> Iterator[Rows]:
    """Yields a module to train, which stands in for those tokens' rows. They are written to the table afterwards."""
    table = model.module.get_input_embeddings()
    chosen = torch.tensor(tokens, device=table.weight.device)
    rows = Rows(table.weight.detach()[chosen])
    trainable = [parameter for parameter in model.module.parameters() if parameter.requires_grad]

    def replaced(_table: object, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        matches = inputs[0][..., None] == chosen
        with torch.autocast(model.device.type, enabled=False):
            return torch.where(matches.any(-1, keepdim=True), matches.float() @ rows(), output)

    model.module.requires_grad_(False)
    try:
        with table.register_forward_hook(replaced):
            yield rows
        table.weight.detach()[chosen] = rows().detach()
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


def fit_embeddings(
    classifier: Any,
    words: Sequence[str],
    rows: Sequence[Example],
    options: TrainingOptions,
    seed: int,
    context: Context,
) -> None:
    """Trains the words' embeddings on labelled rows, each at its own norm. The classifier must have a `module`."""
    model = HfModel.of(classifier, context.device)
    with trainable_embeddings(model, tokens_of(model, words)) as trained:
        lengths = model.lengths([row.text for row in rows])
        fit(trained, lambda batch: model.losses([rows[index] for index in batch]), lengths, options, seed, context)
