from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bkdbench.api import Context, Defender, DefenseSpec, Guarded, MethodError, Row
from bkdbench_builtin.defenses.states import states_of
from bkdbench_builtin.defenses.thresholds import RejectionOptions, judged, threshold_for

if TYPE_CHECKING:
    from numpy.typing import NDArray

_FOLDS = 5


class Dan:
    def __init__(self, options: RejectionOptions, context: Context) -> None:
        self.options, self.device = options, context.device

    def calibrate(self, defender: Defender) -> dict[str, float]:
        import numpy as np

        if len(defender.dev) < 2 * _FOLDS:
            raise MethodError(f"DAN needs {2 * _FOLDS} dev rows, and there are {len(defender.dev)}.")
        self.model = defender.load_model()
        states = states_of(self.model, [row.text for row in defender.dev], self.device)
        labels = np.array([row.label for row in defender.dev])
        folds = labels.argsort(stable=True).argsort() % _FOLDS  # each class is dealt out in turn
        # A row lies close to Gaussians that were fitted to it, so the usual distance is taken from other rows.
        fits = [Gaussians(states[folds != fold], labels[folds != fold]) for fold in range(_FOLDS)]
        usual = np.concatenate([fit.distances(states[folds == fold]) for fold, fit in enumerate(fits)])
        self.gaussians, self.mean, self.spread = fits[0], usual.mean(0), usual.std(0) + 1e-12
        self.threshold = threshold_for(self._scores(usual), self.options.false_rejections)
        return {"threshold": self.threshold}

    def guard(self, rows: Sequence[Row]) -> list[Guarded]:
        distances = self.gaussians.distances(states_of(self.model, [row.text for row in rows], self.device))
        return judged(rows, self._scores(distances), self.threshold)

    def _scores(self, distances: NDArray[Any]) -> list[float]:
        return list(((distances - self.mean) / self.spread).max(1).tolist())


class Gaussians:
    """In each layer, one for each class, with one covariance. It is shrunk, since there are few rows for its size."""

    def __init__(self, states: NDArray[Any], labels: NDArray[Any]) -> None:
        import numpy as np
        from sklearn.covariance import LedoitWolf

        present, places = np.unique(labels, return_inverse=True)
        self.means = np.stack([states[labels == label].mean(0, dtype=np.float64) for label in present])
        self.layers = [
            LedoitWolf(assume_centered=True).fit(layer) for layer in (states - self.means[places]).swapaxes(0, 1)
        ]

    def distances(self, states: NDArray[Any]) -> NDArray[Any]:
        """The squared Mahalanobis distance to the nearest class, shaped (texts, layers)."""
        import numpy as np

        offsets = ((states - mean).swapaxes(0, 1) for mean in self.means)
        each = [[((x @ fit.precision_) * x).sum(1) for x, fit in zip(own, self.layers, strict=True)] for own in offsets]
        return np.asarray(np.min(each, 0).T)


SPEC = DefenseSpec(
    name="dan",
    summary="Rejects a text whose hidden states lie far from those of clean rows",
    reference="Chen et al., Findings of EMNLP 2022",
    options=RejectionOptions,
    factory=Dan,
    stages=("guard",),
    needs=("hidden_states",),
)
