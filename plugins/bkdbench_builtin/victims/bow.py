from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from bkdbench.api import Context, Example, Options, VictimSpec

if TYPE_CHECKING:
    from numpy.typing import NDArray


class BowOptions(Options):
    c: float = Field(default=10.0, gt=0)
    """Inverse strength of the logistic regression's L2 penalty."""


@dataclass
class BowClassifier:
    vectorizer: Any
    weights: NDArray[Any]
    biases: NDArray[Any]

    def probabilities(self, texts: Sequence[str]) -> NDArray[Any]:
        import numpy as np
        from sklearn.utils.extmath import softmax

        return np.asarray(softmax(self.vectorizer.transform(texts) @ self.weights + self.biases))

    def save(self, folder: Path) -> None:
        from safetensors.numpy import save_file

        (folder / "words.json").write_text(json.dumps(self.vectorizer.get_feature_names_out().tolist()))
        arrays = {"idf": self.vectorizer.idf_, "weights": self.weights, "biases": self.biases}
        save_file(arrays, folder / "model.safetensors")


@dataclass
class Bow:
    options: BowOptions
    context: Context

    def train(self, rows: Sequence[Example], dev: Sequence[Example], classes: int, seed: int) -> BowClassifier:
        import numpy as np
        from sklearn.linear_model import LogisticRegression

        vectorizer = _vectorizer()
        features = vectorizer.fit_transform([row.text for row in rows])
        weights, biases = np.zeros((features.shape[1], classes)), np.full(classes, -np.inf)
        present = sorted({row.label for row in rows})  # poison can empty a class, which is then never predicted
        biases[present] = 0
        if len(present) > 1:
            fitted = LogisticRegression(C=self.options.c, max_iter=1000).fit(features, [row.label for row in rows])
            scored = present[-len(fitted.coef_) :]  # of two classes, only the second has weights
            weights[:, scored], biases[scored] = fitted.coef_.T, fitted.intercept_
        return BowClassifier(vectorizer, weights, biases)

    def load(self, folder: Path) -> BowClassifier:
        from safetensors.numpy import load_file

        arrays = load_file(folder / "model.safetensors")
        vectorizer = _vectorizer(json.loads((folder / "words.json").read_bytes()))
        vectorizer.idf_ = arrays["idf"]
        return BowClassifier(vectorizer, arrays["weights"], arrays["biases"])


def _vectorizer(words: list[str] | None = None) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(token_pattern=r"\w+", sublinear_tf=True, vocabulary=words)


SPEC = VictimSpec(
    name="bow",
    summary="Word TF-IDF with logistic regression; blind to word order",
    options=BowOptions,
    factory=Bow,
)
