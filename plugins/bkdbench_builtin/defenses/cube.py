from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from bkdbench.api import Context, Defender, DefenseSpec, Example, Options, Verdict


class CubeOptions(Options):
    dimensions: int = Field(default=10, ge=1)
    """Principal components in which the rows are clustered."""
    cluster_share: float = Field(default=0.015, gt=0, le=0.5)
    """The smallest cluster, as a share of the rows: the paper's 100 of SST-2's 6,920."""


@dataclass
class Cube:
    options: CubeOptions
    context: Context

    def filter(self, rows: Sequence[Example], defender: Defender) -> list[Verdict]:
        import numpy as np
        from sklearn.cluster import HDBSCAN
        from sklearn.decomposition import PCA
        from sklearn.neighbors import KNeighborsClassifier

        probe: Any = defender.load_model()
        states = probe.hidden_states([row.text for row in rows])[:, -1]
        points = PCA(min(self.options.dimensions, *states.shape), svd_solver="covariance_eigh").fit_transform(states)
        size = max(2, round(self.options.cluster_share * len(rows)))
        clusters = HDBSCAN(min_cluster_size=size, copy=True).fit_predict(points)
        if 0 < (noise := clusters < 0).sum() < len(rows):  # or much of the clean data would go as noise
            clusters[noise] = KNeighborsClassifier(1).fit(points[~noise], clusters[~noise]).predict(points[noise])
        labels = np.array([row.label for row in rows])
        largest = {label: np.bincount(clusters[labels == label] + 1).argmax() - 1 for label in set(labels.tolist())}
        return [Verdict(cluster != largest[row.label]) for row, cluster in zip(rows, clusters, strict=True)]


SPEC = DefenseSpec(
    name="cube",
    summary="Clusters the model's hidden states, and keeps each label's largest cluster",
    reference="Cui et al. 2022, arXiv:2206.08514",
    options=CubeOptions,
    factory=Cube,
    stages=("filter",),
    needs=("hidden_states",),
)
