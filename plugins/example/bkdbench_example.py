"""One method of each kind, to copy from. Heavy imports stay inside functions, so that `bkdbench list` is quick."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from bkdbench.api import (
    AttackSpec,
    Context,
    DefenseSpec,
    Guarded,
    InverterSpec,
    Objective,
    Options,
    Row,
    Victim,
    VictimSpec,
    derive_seed,
    hookimpl,
)


class HashtagOptions(Options):
    tags: tuple[str, ...] = ("#qzx", "#vvk")
    """The tags to choose from."""


@dataclass
class Hashtag:
    options: HashtagOptions
    context: Context

    def trigger(self, rows: Sequence[Row]) -> list[str]:
        return [f"{row.text} {row.rng().choice(self.options.tags)}" for row in rows]


@dataclass
class NeedsVowels:
    options: Options
    context: Context

    def guard(self, rows: Sequence[Row]) -> list[Guarded]:
        return [Guarded(" ".join(filter(self._has_a_vowel, row.text.split()))) for row in rows]

    def _has_a_vowel(self, word: str) -> bool:
        return not set("aeiouy").isdisjoint(word.lower())


def naive_bayes(options: Options, context: Context) -> Victim:
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    from bkdbench.toolkit.estimators import EstimatorVictim

    return EstimatorVictim(make_pipeline(CountVectorizer(), MultinomialNB()))


class GuessOptions(Options):
    tries: int = 200
    """Random strings for each goal."""
    tokens: int = 5
    """Their length."""


@dataclass
class Guess:
    options: GuessOptions
    context: Context

    def invert(self, objective: Objective, seed: int) -> list[list[str]]:
        from bkdbench.toolkit.search import Search

        search, found = Search(objective, batch_size=32), []
        for goal, name in enumerate(objective.goals):
            rng, allowed = random.Random(derive_seed(seed, name)), objective.allowed[goal].nonzero()[:, 0].tolist()
            texts = search.decode([rng.choices(allowed, k=self.options.tokens) for _ in range(self.options.tries)])
            found.append([each.text for each in sorted(search.judge(texts, [goal] * len(texts)))[:20]])
        return found


@hookimpl
def bkdbench_attacks() -> list[AttackSpec]:
    return [AttackSpec(name="hashtag", summary="Ends a text with a tag", factory=Hashtag, options=HashtagOptions)]


@hookimpl
def bkdbench_defenses() -> list[DefenseSpec]:
    summary = "Removes words that have no vowel"
    return [DefenseSpec(name="vowels", summary=summary, factory=NeedsVowels, stages=("guard",), standalone=True)]


@hookimpl
def bkdbench_victims() -> list[VictimSpec]:
    return [VictimSpec(name="bayes", summary="Naive Bayes on word counts", factory=naive_bayes)]


@hookimpl
def bkdbench_inverters() -> list[InverterSpec]:
    return [
        InverterSpec(
            name="guess",
            summary="Keeps the best of some random strings",
            factory=Guess,
            options=GuessOptions,
            for_classifiers={"tokens": 1},
            needs=("module",),
        )
    ]
