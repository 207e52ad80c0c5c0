"""A victim made of anything with `fit(texts, labels)` and `predict_proba(texts)`. This module does not import torch."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bkdbench.api import Example

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class Fitted:
    estimator: Any
    classes: int
    recipe: str
    """The rows and the seed, as JSON."""

    def probabilities(self, texts: Sequence[str]) -> NDArray[Any]:
        import numpy as np

        found = np.asarray(self.estimator.predict_proba(list(texts)))
        if not hasattr(self.estimator, "classes_"):
            return found
        table = np.zeros((len(texts), self.classes))
        table[:, self.estimator.classes_] = found  # poison can empty a class
        return table

    def save(self, folder: Path) -> None:
        (folder / "rows.json").write_text(self.recipe)


class EstimatorVictim:
    """An estimator could be saved only as a pickle, so its rows are saved, and a later run fits it again."""

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator
        self._fitted = lru_cache(maxsize=4)(self._fit)

    def train(self, rows: Sequence[Example], dev: Sequence[Example], classes: int, seed: int) -> Fitted:
        return self._fitted(json.dumps([[row.text for row in rows], [row.label for row in rows], classes, seed]))

    def load(self, folder: Path) -> Fitted:
        import copy

        return copy.deepcopy(self._fitted((folder / "rows.json").read_text()))

    def _fit(self, recipe: str) -> Fitted:
        from sklearn.base import clone

        texts, labels, classes, seed = json.loads(recipe)
        estimator = clone(self.estimator, safe=False)
        settings = estimator.get_params() if hasattr(estimator, "get_params") else {}
        if unseeded := [name for name, value in settings.items() if name.endswith("random_state") and value is None]:
            estimator.set_params(**dict.fromkeys(unseeded, seed % 2**32))
        estimator.fit(texts, labels)
        return Fitted(estimator, classes, recipe)
