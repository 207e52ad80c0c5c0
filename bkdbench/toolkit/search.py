"""What searches for triggers share: gradients, and judging a trigger as the text that it decodes to."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bkdbench.api import Objective

Tokens = list[int]


class Found(NamedTuple):
    """These sort best first."""

    missed: bool
    loss: float
    text: str


@dataclass
class Search:
    objective: Objective
    batch_size: int
    """Triggers in one pass of the model."""

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return list(self.objective.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, rows: Sequence[Tokens]) -> list[str]:
        return list(self.objective.tokenizer.batch_decode(list(rows), clean_up_tokenization_spaces=False))

    def gradients(self, tokens: Tensor, goals: Sequence[int]) -> tuple[list[Found], Tensor]:
        """How each row of tokens does as it stands, and its loss's gradient at its embeddings."""
        outcomes: list[Tensor] = []
        gradients: list[Tensor] = []
        for part in self._batches(len(tokens)):
            embedded = self.objective.embeddings[tokens[part]].requires_grad_()
            outcome = self.objective.outcome(embedded, goals[part])
            gradients += torch.autograd.grad(outcome.loss.sum(), embedded)
            outcomes.append(torch.stack([~outcome.reached, outcome.loss.detach()], 1))
        texts = self.decode(tokens.tolist())
        found = [
            Found(bool(row[0]), row[1], text) for row, text in zip(torch.cat(outcomes).tolist(), texts, strict=True)
        ]
        return found, torch.cat(gradients).float()

    @torch.no_grad()
    def judge(self, texts: Sequence[str], goals: Sequence[int]) -> list[Found]:
        """How each text does. Tokens often read differently once decoded, and a user can only pass text."""
        rows, by_length = self.encode(texts) if texts else [], defaultdict(list)
        for index, row in enumerate(rows):
            by_length[len(row)].append(index)
        found = {index: Found(True, torch.inf, texts[index]) for index in by_length.pop(0, [])}
        for indices in by_length.values():
            for batch in (indices[part] for part in self._batches(len(indices))):
                embedded = self.objective.embeddings[torch.tensor([rows[index] for index in batch])]
                outcome = self.objective.outcome(embedded, [goals[index] for index in batch])
                for index, loss, reached in zip(batch, outcome.loss.tolist(), outcome.reached.tolist(), strict=True):
                    found[index] = Found(not reached, loss, texts[index])
        return [found[index] for index in range(len(texts))]

    def starting_points(self, goal: int) -> list[Tokens]:
        """The known triggers, those that come nearest to the goal first."""
        known = list(dict.fromkeys(self.objective.known))
        ranked = sorted(self.judge(known, [goal] * len(known)))
        return [tokens for tokens in self.encode([found.text for found in ranked]) if tokens] if known else []

    def _batches(self, count: int) -> Iterator[slice]:
        return (slice(start, start + self.batch_size) for start in range(0, count, self.batch_size))
