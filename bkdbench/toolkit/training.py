"""The one training loop: AdamW with warm-up, linear decay and clipping, on batches of similar lengths."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from bkdbench.api import Context, Device, MethodError, derive_seed, events
from bkdbench.toolkit.batching import training_batches
from bkdbench.toolkit.device import computing, is_out_of_memory, seeded
from bkdbench.toolkit.graphs import Replayed, Tensors
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.words import windows

# A system kills a process that outgrows its memory, with no error to catch, so long batches are split beforehand.
_TOKENS_PER_PASS = {"cpu": 3072, "mps": 8192, "cuda": 32768}
_STEPS_PER_REPORT = 25  # reading the loss makes a GPU wait

RowLosses = Callable[[list[int]], torch.Tensor]
"""Takes the indices of some rows, and returns each row's loss."""


@dataclass
class Staged:
    """Row losses in two steps, so that CUDA can replay the second. That one must never wait for the GPU."""

    inputs: Callable[[list[int]], Tensors]
    losses: Callable[[Tensors], torch.Tensor]


def fit(
    module: torch.nn.Module,
    losses: RowLosses | Staged,
    lengths: Sequence[int],
    options: TrainingOptions,
    seed: int,
    context: Context,
) -> None:
    """Trains the parameters of `module` that require gradients, and leaves it in evaluation mode."""
    rng = random.Random(derive_seed(seed, "batches"))
    batches = [batch for _ in range(options.epochs) for batch in training_batches(lengths, options.batch_size, rng)]
    steps = len(batches)
    warmup = math.ceil(options.warmup * steps)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=options.lr, weight_decay=options.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (step + 1) / warmup if step < warmup else (steps - step) / max(1, steps - warmup)
    )
    gradient = _Gradient(optimizer, losses, context)
    module.train()
    with seeded(derive_seed(seed, "dropout"), context.device), context.progress("training", steps) as advance:
        for stretch in windows(steps, _STEPS_PER_REPORT):
            total = torch.zeros((), device=context.device.name)
            for batch in batches[stretch]:
                size = _TOKENS_PER_PASS[context.device.type] // max(1, *(lengths[index] for index in batch))
                total += gradient.of(batch, max(1, size))
                torch.nn.utils.clip_grad_norm_(parameters, options.clip, foreach=context.device.type != "mps")
                optimizer.step()
                schedule.step()
                advance(1)
            loss = total.item() / max(1, len(batches[stretch]))
            if not math.isfinite(loss):
                raise MethodError(f"Training diverged: the loss is {loss}. Try a lower `lr` than {options.lr}.")
            context.emit(events.Loss(schedule.last_epoch, loss))
    optimizer.zero_grad()
    module.eval()


class _Gradient:
    def __init__(self, optimizer: torch.optim.Optimizer, losses: RowLosses | Staged, context: Context) -> None:
        self.optimizer, self.context, self.replays = optimizer, context, isinstance(losses, Staged)
        self.add: Callable[[list[int], int], torch.Tensor]
        if isinstance(losses, Staged):
            replayed = Replayed(partial(_backward, losses.losses, context.device), context.device)
            self.add = lambda part, rows: replayed(losses.inputs(part), rows)
        else:
            self.add = partial(_backward, losses, context.device)

    def of(self, batch: list[int], size: int) -> torch.Tensor:
        """Leaves the gradient of the batch's mean loss. It is summed over parts of `size` rows, or fewer if need be."""
        size = min(size, len(batch))
        while True:
            self.optimizer.zero_grad(set_to_none=not self.replays)  # a graph writes where it first wrote
            total = torch.zeros((), device=self.context.device.name)
            try:
                for start in range(0, len(batch), size):
                    total += self.add(batch[start : start + size], len(batch))
                return total
            except RuntimeError as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                size //= 2
                note = "Memory ran out. Batches are summed in smaller parts, with other dropout masks."
                self.context.emit(events.Note(note))


def _backward(losses: Callable[[Any], torch.Tensor], device: Device, part: Any, rows: int) -> torch.Tensor:
    with computing(device):
        loss = losses(part).sum() / rows
    loss.backward()
    return loss.detach()
