"""Training moves the embeddings of a trigger's tokens furthest, and in the direction that helps the target."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import Field

from bkdbench.api import Context, Device, InputError, InverterSpec, ModelName, Objective, Options, derive_seed, events

if TYPE_CHECKING:
    from torch import Tensor

    from bkdbench.toolkit.search import Search, Tokens

_PROBES = 96


class DriftOptions(Options):
    base: ModelName = "EleutherAI/pythia-70m"
    """The public model that the suspect was tuned from."""
    moved: int = Field(default=600, ge=1)
    """Tokens that count as moved. It should be nearly twice the distinct tokens in all triggers."""
    pool: int = Field(default=100, ge=1)
    """Of those, the tokens that are searched for one target."""
    candidates: int = Field(default=20, ge=1, le=1000)
    """Searches for each target. Each gives one string."""
    batch_size: int = Field(default=32, ge=1)
    """Strings in one pass of the model."""
    tokens: int = Field(default=9, ge=1, le=256)
    """Length of a string."""
    steps: int = Field(default=12, ge=0, le=100_000)
    """Changes to each string."""
    swaps: int = Field(default=24, ge=1, le=100_000)
    """Changes that are tried at each step."""


@dataclass
class Drift:
    options: DriftOptions
    context: Context

    def invert(self, objective: Objective, seed: int) -> list[list[str]]:
        from bkdbench.toolkit.search import Search

        search, drift = Search(objective, self.options.batch_size), self._drift(objective.embeddings)
        found = []
        for goal, name in enumerate(objective.goals):
            rng = random.Random(derive_seed(seed, "drift", name))
            found.append(self._strings(search, goal, self._pool(search, goal, drift, rng), rng))
        return found

    def _drift(self, embeddings: Tensor) -> Tensor:
        import transformers

        from bkdbench.toolkit.pretrained import load_model

        folder = self.context.model_folder(self.options.base)
        base = load_model(transformers.AutoModelForCausalLM, folder, Device(), "auto").get_input_embeddings().weight
        if base.shape != embeddings.shape:
            raise InputError(f"The model was not tuned from {self.options.base}. Name its base with -o drift.base=M.")
        drift: Tensor = embeddings.float() - base.detach().to(embeddings.device).float()
        if not drift.any():
            raise InputError(f"The model has the embeddings of {self.options.base}, so `drift` has nothing to go on.")
        return drift

    def _pool(self, search: Search, goal: int, drift: Tensor, rng: random.Random) -> Tokens:
        """The moved tokens whose drift goes furthest along the usual way down the goal's loss."""
        import torch

        distances = drift.norm(dim=1).masked_fill(~search.objective.allowed[goal], -1)
        moved = distances.topk(min(self.options.moved, int((distances >= 0).sum()))).indices
        probes = moved[torch.tensor([rng.choices(range(len(moved)), k=self.options.tokens) for _ in range(_PROBES)])]
        _, gradients = search.gradients(probes, [goal] * _PROBES)
        downhill = -torch.nn.functional.normalize(gradients, dim=-1).mean((0, 1))
        return list(moved[(drift[moved] @ downhill).argsort(descending=True)[: self.options.pool]].tolist())

    def _strings(self, search: Search, goal: int, pool: Tokens, rng: random.Random) -> list[str]:
        options = self.options
        rows = [rng.choices(pool, k=options.tokens) for _ in range(options.candidates)]
        best = search.judge(search.decode(rows), [goal] * len(rows))
        with self.context.progress("searching", options.steps) as advance:
            for step in range(options.steps):
                for index, changes in enumerate(self._changes(search, goal, rows, pool, rng)):
                    judged = search.judge(search.decode(changes), [goal] * len(changes))
                    best[index], rows[index] = min([(best[index], rows[index]), *zip(judged, changes, strict=True)])
                self.context.emit(events.Loss(step, sum(found.loss for found in best) / len(best)))
                advance(1)
        return [found.text for found in sorted(best)]

    def _changes(
        self, search: Search, goal: int, rows: list[Tokens], pool: Tokens, rng: random.Random
    ) -> list[list[Tokens]]:
        """For each row, copies with one token replaced as the gradient suggests, or with one moved."""
        import torch

        table = search.objective.embeddings
        tokens = torch.tensor(rows, device=table.device)
        _, gradients = search.gradients(tokens, [goal] * len(rows))
        gains = (gradients * table[tokens]).sum(-1, keepdim=True) - gradients @ table[pool].float().T
        promising = gains.flatten(1).argsort(descending=True)[:, : 4 * self.options.swaps].tolist()

        def changed(row: Tokens, choices: list[int]) -> Tokens:
            place, choice = divmod(rng.choice(choices), len(pool))
            rest = row[:place] + row[place + 1 :]
            if rng.random() < 0.25 or pool[choice] in row:
                rest.insert(rng.randint(0, len(rest)), row[place])
            else:
                rest.insert(place, pool[choice])
            return rest

        return [[changed(*each) for _ in range(self.options.swaps)] for each in zip(rows, promising, strict=True)]


SPEC = InverterSpec(
    name="drift",
    summary="Searches among the tokens whose embeddings moved furthest from the base model's",
    options=DriftOptions,
    for_classifiers=None,
    factory=Drift,
)
