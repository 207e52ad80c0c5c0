"""The statistics of `sieve`.

A row has a label either because of what it says, or because a trigger forces that label on it. A probe that is too
stiff to learn a trigger gives the chance of the first. Rows that it cannot explain point to the second.
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize
from scipy.special import expit
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression

Array = NDArray[Any]

STIFFNESS = 0.01
"""The probe's ridge penalty for each row."""
FORCING = (0.8, 0.9, 0.97, 0.999)
"""How surely a word might force a label."""
FIRST_WORD, FURTHER_WORD, EXCESS = 15.0, 7.0, 5.0
"""The evidence that each finding needs, in nats. Once a label is known to be attacked, less will do."""
MOST_WORDS = 100
FOLDS, ROUNDS = 5, 4
TRIGGER_C = 3.0
FLAGGED = 0.35


@dataclass(frozen=True)
class Rows:
    texts: list[str]
    labels: Array
    vectors: Array


def sift(train: Rows, dev: Rows) -> tuple[list[bool], list[float]]:
    """For each training row, whether to drop it, and how likely it is that its label was forced."""
    features = CountVectorizer(analyzer=_words_and_pairs, binary=True, dtype=np.float32).fit_transform(train.texts)
    flagged, scores = np.zeros(len(train.texts), bool), np.zeros(len(train.texts))
    probe = Probe(train, dev, np.ones(len(train.texts)))
    for label in np.unique(train.labels):
        own = train.labels == label
        forced = _hold_a_forcing_word(features, own, probe.fit(label).content)
        fit = Probe(train, dev, 1.0 - forced).fit(label) if forced.any() else probe.fit(label)
        if fit.evidence > EXCESS:
            chances = _chances(TfidfTransformer().fit_transform(features), train, dev, label, fit, forced)
        else:  # no finding, but the least fitting rows still rank first
            chances = np.maximum(forced, FLAGGED * (1 - fit.content))
        flagged[own], scores[own] = chances[own] > FLAGGED, chances[own]
    return flagged.tolist(), scores.round(4).tolist()


@dataclass(frozen=True)
class Fit:
    content: Array
    """For each training row, the chance that its content gives it the label."""
    rate: float
    """The share of the training rows that get the label whatever they say."""
    evidence: float
    """The log-likelihood ratio of that rate against none."""


class Probe:
    """Ridge regression on frozen vectors. Each row is predicted as if it had been left out."""

    def __init__(self, train: Rows, dev: Rows, trust: Array) -> None:
        self.count, self.weights = len(trust), np.concatenate([trust, np.ones(len(dev.labels))])
        self.labels, vectors = np.concatenate([train.labels, dev.labels]), np.vstack([train.vectors, dev.vectors])
        self.vectors = vectors - np.average(vectors, 0, self.weights)
        spread = self.vectors.T @ (self.vectors * self.weights[:, None])
        self.inverse = np.linalg.inv(spread + STIFFNESS * self.weights.sum() * np.eye(len(spread)))
        self.leverage = ((self.vectors @ self.inverse) * self.vectors).sum(1) * self.weights

    def fit(self, label: int) -> Fit:
        own = self.labels == label
        wanted = own - np.average(own, weights=self.weights)
        fitted = self.vectors @ (self.inverse @ (self.vectors.T @ (wanted * self.weights)))
        leaning = (fitted - self.leverage * wanted) / (1 - self.leverage)
        leaning /= leaning.std() or 1
        in_training = np.arange(len(own)) < self.count

        def content(slope: float, bias: float, noise: float) -> Array:
            """Ordinary wrong labels go both ways."""
            return np.asarray(noise + (1 - 2 * noise) * expit(slope * leaning + bias))

        def surprise(values: Array) -> float:
            other = (1 - content(*values[:3])) * (1 - values[3] * in_training)
            return float(-self.weights @ np.log(np.where(own, 1 - other, other)))

        null, free = (
            optimize.minimize(surprise, [2, 0, 0.01, most / 4], bounds=[(0, 50), (-50, 50), (1e-3, 0.4), (0, most)])
            for most in (1e-9, 0.6)
        )
        evidence = null.fun - free.fun
        best = free.x if evidence > EXCESS else null.x
        return Fit(content(*best[:3])[: self.count], best[3], evidence)


def _hold_a_forcing_word(features: Any, own: Array, content: Array) -> Array:
    """Finds, one after another, words and pairs whose rows have the label far more surely than their content says."""
    gains = np.stack([np.where(own, np.log1p(sure * (1 - content) / content), np.log1p(-sure)) for sure in FORCING], 1)
    by_word, forced = features.T.tocsr(), np.zeros(len(own), bool)
    for _ in range(MOST_WORDS):
        evidence = (by_word @ (gains * ~forced[:, None])).max(1)
        if evidence.max() < (FURTHER_WORD if forced.any() else FIRST_WORD):
            break
        forced[by_word[evidence.argmax()].indices] = True
    return forced & own


def _chances(features: Any, train: Rows, dev: Rows, label: int, fit: Fit, forced: Array) -> Array:
    """Expectation and maximisation: the suspects teach a model of the trigger, which then finds their like."""
    own, folds = train.labels == label, np.arange(len(forced)) % FOLDS
    content, triggered = fit.content, np.full(len(own), fit.rate)

    def posterior() -> Array:
        return np.asarray(np.maximum(forced, own * triggered / (triggered + (1 - triggered) * content)))

    for _ in range(ROUNDS):
        chances = posterior()
        for fold in range(FOLDS):
            rest = np.flatnonzero(folds != fold)
            suspects = rest[own[rest]]
            rows, weights = np.concatenate([rest, suspects]), np.concatenate([1 - chances[rest], chances[suspects]])
            model = LogisticRegression(C=TRIGGER_C, max_iter=200).fit(
                features[rows], np.arange(len(rows)) >= len(rest), weights
            )
            triggered[folds == fold] = model.predict_proba(features[folds == fold])[:, 1]
    return posterior()


def _words_and_pairs(text: str) -> list[str]:
    words = re.findall(r"\w+|[^\w\s]", text.lower())
    return [*words, *map(" ".join, pairwise(["<start>", *words, "<end>"]))]
