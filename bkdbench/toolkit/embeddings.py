"""Training the embeddings of a few words, and no other weight."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from bkdbench.api import Context, Example, MethodError
from bkdbench.toolkit.hf_classifier import HfModel
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.training import fit

_RARE_SHARE = 0.01


def tokens_of(model: HfModel, words: Sequence[str], rare_in: Sequence[Example] = ()) -> list[int]:
    """Of the words as they stand inside a text and at its start, which some tokenizers tell apart.

    A rare word may be spelt with everyday pieces. Those are left out, if there are rows to tell them by.
    """

    def encoded(texts: list[str]) -> list[list[int]]:
        return list(model.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]) if texts else []

    holders = Counter(token for row in encoded([row.text for row in rare_in]) for token in set(row))
    usual = {token for token, count in holders.items() if count > max(1, _RARE_SHARE * len(rare_in))}
    tokens: set[int] = set()
    for word in words:
        opening, inside = (set(row) - usual - {model.tokenizer.unk_token_id} for row in encoded([word, f" {word}"]))
        if not inside:
            raise MethodError(f"The victim has no token of its own for '{word}'. Choose another word.")
        tokens |= opening | inside
    return sorted(tokens)


class Rows(torch.nn.Module):
    """Embeddings that keep their norms, so that nothing in the table stands out."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.free = torch.nn.Parameter(weights.clone())
        self.norms = weights.norm(dim=1, keepdim=True)

    def forward(self) -> Tensor:
        return torch.nn.functional.normalize(self.free).mul(self.norms)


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
    model: HfModel,
    tokens: Sequence[int],
    rows: Sequence[Example],
    options: TrainingOptions,
    seed: int,
    context: Context,
) -> None:
    with trainable_embeddings(model, tokens) as trained:
        fit(trained, model.row_losses(rows), model.lengths([row.text for row in rows]), options, seed, context)
