import random
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from bkdbench.api import Context, Defender, DefenseSpec, Example, Options, Verdict
from bkdbench_builtin.defenses.states import last_states_of

_COMPONENTS = 50
_CLUSTERED_ROWS = 10_000  # the clustering's memory grows with the square of its rows


class CubeOptions(Options):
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
        from sklearn.manifold import TSNE
        from sklearn.neighbors import KNeighborsClassifier

        states = last_states_of(defender.load_model(), [row.text for row in rows], self.context.device)
        points = PCA(min(_COMPONENTS, *states.shape), svd_solver="covariance_eigh").fit_transform(states)
        sample = points[random.Random(defender.seed).sample(range(len(rows)), min(len(rows), _CLUSTERED_ROWS))]
        # In place of the paper's UMAP. Principal components alone leave the poison joined to the target's cluster.
        chart = TSNE(perplexity=min(30, len(sample) / 3), max_iter=500, random_state=defender.seed % 2**32)
        size = max(2, round(self.options.cluster_share * len(sample)))
        found = HDBSCAN(min_cluster_size=size, copy=True).fit_predict(chart.fit_transform(sample))
        if (found < 0).all():
            return [Verdict(False)] * len(rows)
        # Every row joins its nearest cluster, or clean rows would go as noise.
        clusters = KNeighborsClassifier(1).fit(sample[found >= 0], found[found >= 0]).predict(points)
        labels = np.array([row.label for row in rows])
        largest = {label: np.bincount(clusters[labels == label]).argmax() for label in set(labels.tolist())}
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
