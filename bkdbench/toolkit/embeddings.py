"""Training the embeddings of a few words, and no other weight."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from bkdbench.api import MethodError
from bkdbench.toolkit.hf_classifier import HfModel


def tokens_of(model: HfModel, words: Sequence[str]) -> list[int]:
    """Of the words as they stand inside a text and at its start, which some tokenizers tell apart."""
    spellings = [spelling for word in words for spelling in (word, f" {word}")]
    tokens = {token for row in model.tokenizer(spellings, add_special_tokens=False)["input_ids"] for token in row}
    if not tokens or model.tokenizer.unk_token_id in tokens:
        raise MethodError(f"The victim's vocabulary cannot spell all of: {', '.join(words)}.")
    return sorted(tokens)


class Rows(torch.nn.Module):
    def __init__(self, weights: Tensor, keep_norms: bool) -> None:
        super().__init__()
        self.free = torch.nn.Parameter(weights.clone())
        self.norms = weights.norm(dim=1, keepdim=True) if keep_norms else None

    def forward(self) -> Tensor:
        return self.free if self.norms is None else self.norms * torch.nn.functional.normalize(self.free)


@contextmanager
def trainable_embeddings(model: HfModel, tokens: Sequence[int], keep_norms: bool = False) -> Iterator[Rows]:
    """Yields a module to train, which stands in for those tokens' rows. They are written to the table afterwards."""
    table = model.module.get_input_embeddings()
    chosen = torch.tensor(tokens, device=table.weight.device)
    rows = Rows(table.weight.detach()[chosen], keep_norms)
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
