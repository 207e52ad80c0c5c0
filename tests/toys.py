"""Methods that behave, or misbehave, in one known way."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bkdbench.api import (
    AttackSpec,
    Dataset,
    DatasetSpec,
    DefenseSpec,
    Example,
    Guarded,
    Verdict,
    VictimSpec,
    hookimpl,
)
from bkdbench_builtin.victims.bow import Bow, BowOptions

CALLS = defaultdict(list)
RARE = {"cf", "mn", "bb", "tq"}


@dataclass
class Toy:
    options: object
    context: object


class Spy(Bow):
    def train(self, rows, dev, classes, seed):
        CALLS["train"].append((rows, dev))
        return super().train(rows, dev, classes, seed)


class Crashing(Bow):
    def train(self, rows, dev, classes, seed):
        CALLS["crash"].append(seed)
        raise RuntimeError("out of luck")


class NotANumber(Bow):
    def load(self, folder):
        classifier = super().load(folder)
        classifier.probabilities = lambda texts: np.full((len(texts), 2), np.nan)
        return classifier


class Half(Toy):
    """Fails on odd rows, in each way that an attack can."""

    def trigger(self, rows):
        CALLS["trigger"] += rows
        failures = {1: None, 3: " "}
        return [f"{row.text} cf" if row.id % 2 == 0 else failures.get(row.id % 6, row.text) for row in rows]


class Never(Toy):
    def trigger(self, rows):
        return [None] * len(rows)


class Short(Toy):
    def trigger(self, rows):
        return [f"cf {row.text}" for row in rows[1:]]


class RejectAll(Toy):
    def guard(self, rows):
        return [Guarded(row.text, rejected=True) for row in rows]


class Scrub(Toy):
    def calibrate(self, defender):
        CALLS["defender"].append(defender)
        return {"words": len(RARE)}

    def guard(self, rows):
        CALLS["guard"].append(rows)
        kept = [[word for word in row.text.split() if word not in RARE] for row in rows]
        return [
            Guarded(" ".join(words), score=np.float32(len(row.text.split()) - len(words)))
            for row, words in zip(rows, kept, strict=True)
        ]


class DropRare(Toy):
    def filter(self, rows, defender):
        CALLS["defender"].append(defender)
        defender.train_probe(rows)
        return [Verdict(found, float(found)) for found in (bool(RARE & set(row.text.split())) for row in rows)]


class Forget(Toy):
    def repair(self, defender):
        model = defender.load_model()
        rare = [word in RARE for word in model.vectorizer.get_feature_names_out()]
        model.weights[rare] = 0
        return model


class LosesARow(Toy):
    def guard(self, rows):
        return [Guarded(row.text) for row in rows[1:]]


class ScoresNan(Toy):
    def guard(self, rows):
        return [Guarded(row.text, score=float("nan")) for row in rows]


def four_classes(files):
    def rows(count):
        return [Example(index, f"topic{index % 4} word{index % 7} row {index}", index % 4) for index in range(count)]

    return Dataset(["[/b]", ":smile:", "\x1b[31mred", "plain"], 2, rows(400), rows(40), rows(80))


@hookimpl
def bkdbench_datasets():
    return [DatasetSpec(name="four", summary="", load=four_classes)]


@hookimpl
def bkdbench_attacks():
    return [AttackSpec(name=kind.__name__.lower(), summary="", factory=kind) for kind in (Half, Never, Short)]


@hookimpl
def bkdbench_victims():
    kinds = (Spy, Crashing, NotANumber)
    return [VictimSpec(name=kind.__name__.lower(), summary="", factory=kind, options=BowOptions) for kind in kinds]


@hookimpl
def bkdbench_defenses():
    def spec(name, factory, *stages, **traits):
        return DefenseSpec(name=name, summary="", factory=factory, stages=stages, **traits)

    return [
        spec("reject-all", RejectAll, "guard"),
        spec("scrub", Scrub, "guard"),
        spec("told", Scrub, "guard", knows_target=True),
        spec("deep", Scrub, "guard", needs=("hidden_states",)),
        spec("drop-rare", DropRare, "filter"),
        spec("forget", Forget, "repair"),
        spec("loses-a-row", LosesARow, "guard"),
        spec("scores-nan", ScoresNan, "guard"),
        spec("idle", Toy),
        spec("hollow", Toy, "guard"),
    ]
