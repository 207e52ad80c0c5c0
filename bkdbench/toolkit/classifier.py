"""The part of a torch classifier that is the same for every architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from bkdbench.api import Context, Device, Example
from bkdbench.toolkit.batching import infer_in_batches
from bkdbench.toolkit.device import sent
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.training import RowLosses, Staged, fit


class TorchClassifier(ABC):
    module: torch.nn.Module
    device: Device

    @abstractmethod
    def lengths(self, texts: Sequence[str]) -> list[int]:
        """How many tokens of each text the model reads."""

    @abstractmethod
    def logits(self, texts: list[str]) -> torch.Tensor:
        """The logits of one batch."""

    def fit(self, rows: Sequence[Example], options: TrainingOptions, seed: int, context: Context) -> None:
        fit(self.module, self.row_losses(rows), self.lengths([row.text for row in rows]), options, seed, context)

    def row_losses(self, rows: Sequence[Example]) -> RowLosses | Staged:
        return lambda batch: self.losses([rows[index] for index in batch])

    def losses(self, rows: Sequence[Example]) -> torch.Tensor:
        """Each row's cross-entropy, in one batch."""
        logits = self.logits([row.text for row in rows])
        return torch.nn.functional.cross_entropy(logits.float(), self.labels(rows), reduction="none")

    def labels(self, rows: Sequence[Example]) -> torch.Tensor:
        return sent([row.label for row in rows], self.device.name)

    def probabilities(self, texts: Sequence[str]) -> NDArray[np.float32]:
        return self.infer(texts, lambda batch: self.logits(batch).float().softmax(-1))

    def infer(self, texts: Sequence[str], forward: Callable[[list[str]], torch.Tensor]) -> NDArray[np.float32]:
        if not texts:
            return np.empty((0, 0), np.float32)
        return torch.stack(infer_in_batches(texts, self.lengths(texts), forward, self.device)).numpy()
