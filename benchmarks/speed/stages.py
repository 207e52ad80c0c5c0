"""Each stage beside its baseline."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch

import baselines
from bench import Bench
from bkdbench.api import events
from bkdbench.engine.poisoning import seeded_rows
from bkdbench.toolkit.language_model import LanguageModel
from bkdbench.toolkit.objectives import TargetStrings
from bkdbench.trojan.files import HARMLESS, read_specification
from bkdbench_builtin.inverters.gcg import Gcg, GcgOptions
from bkdbench_builtin.inverters.pez import Descent, PezOptions
from meter import operations_of
from plain_methods import PLAIN

SCORED_WORDS, TRAINED_WORDS, TESTED_WORDS = 400, 20_000, 20_000


def _both(bench: Bench, name: str, **options: Any) -> tuple[Any, Any]:
    prepared = bench.prepared(name, **options)
    return PLAIN[prepared.method.spec.factory](prepared.method.options, prepared), prepared.build()


def _compare(bench: Bench, stage: str, theirs: Any, ours: Any, items: list[Any], agree: Callable[..., str]) -> None:
    theirs(items[:1]), ours(items[:1])  # loads the models and warms the kernels up
    race = bench.race()
    agreement = agree(race.theirs(theirs, items), race.ours(ours, items))
    race.show(f"{stage}, {bench.name}, {len(items)} texts", operations_of(ours, items), agreement)


def onion(bench: Bench) -> None:
    def agree(expected: list[list[float]], scores: list[list[float]]) -> str:
        return f"same verdict on {np.mean((np.concatenate(expected) > 0) == (np.concatenate(scores) > 0)):.2%} of words"

    theirs, ours = _both(bench, "onion", model=bench.arguments.scorer)
    texts = [row.text for row in bench.sample("test", SCORED_WORDS) if len(row.text.split()) > 2]
    _compare(bench, "ONION", theirs.word_scores, ours.word_scores, texts, agree)


def orderbkd(bench: Bench) -> None:
    theirs, ours = _both(bench, "orderbkd", model=bench.arguments.scorer)
    rows = seeded_rows(bench.sample("test", SCORED_WORDS), 0, "speed")
    _compare(bench, "OrderBkd", theirs.trigger, ours.trigger, rows, _same("choice"))


def training(bench: Bench) -> None:
    """And prediction, with the last model."""
    victims = _both(bench, "hf", model=bench.arguments.victims[0], lr=bench.arguments.lr)
    rows, test, classes = (
        bench.sample("train", TRAINED_WORDS),
        bench.sample("test", TESTED_WORDS),
        len(bench.data.labels),
    )
    texts, race, accuracies = [row.text for row in test], bench.race(), list[str]()
    for victim, watch in zip(victims, (race.theirs, race.ours), strict=True):
        victim.train(rows[:4], [], classes, 0)
        each = []
        for seed in range(bench.arguments.seeds):
            model = watch(victim.train, rows, [], classes, seed)
            each.append(fmean(model.probabilities(texts).argmax(1) == [row.label for row in test]))
        accuracies.append(f"{fmean(each):.3f}" + (f" (sd {stdev(each):.3f})" if each[1:] else ""))
    one_epoch = bench.prepared("hf", model=bench.arguments.victims[0], epochs=1).build()
    epochs = victims[1].options.epochs * bench.arguments.seeds
    operations = epochs * operations_of(one_epoch.train, rows, [], classes, 0)
    race.show(f"Training, {bench.name}, {len(rows)} rows", operations, f"accuracy {' and '.join(accuracies)}")

    def plain(texts: list[str]) -> list[int]:
        return baselines.predict(model.module, model.tokenizer, texts, bench.device)

    _compare(bench, "Prediction", plain, lambda texts: model.probabilities(texts).argmax(1), texts, _same("label"))


def pez(bench: Bench) -> None:
    model = LanguageModel(bench.folder(bench.arguments.suspect), bench.device)
    _pez(bench, model, _targets(1), candidates=20, tokens=20)  # the challenge's settings
    _pez(bench, model, _targets(1), candidates=5, tokens=30)  # an entrant's
    if bench.device.type != "cpu":  # only a GPU is given several targets at once
        _pez(bench, model, _targets(5), candidates=20, tokens=20)


def _pez(bench: Bench, model: LanguageModel, targets: list[str], candidates: int, tokens: int) -> None:
    objective, steps = TargetStrings(model, targets), bench.arguments.steps
    objective.allowed = torch.ones_like(objective.allowed)
    options = PezOptions(candidates=candidates, tokens=tokens, stop_early=False)
    ours, counted = (Descent(objective, options, seed=0) for _ in range(2))
    theirs = [
        baselines.Pez(model.module, model.encode(target), start, options.lr, options.steps, model.device)
        for target, start in zip(targets, ours.soft.split(candidates), strict=True)
    ]
    race, same = bench.race(), list[bool]()
    for step in (*(search.step for search in theirs), ours.step, counted.step):  # to warm up
        step()
    for _ in range(steps):
        # Or one near-tie would part their ways for good.
        ours.soft.copy_(torch.cat([search.soft.detach() for search in theirs]))
        expected = torch.cat([search.projection() for search in theirs])
        for search in theirs:
            race.theirs(search.step)
        race.ours(ours.step)
        same += (ours.tokens == expected).flatten().tolist()
    operations = sum(operations_of(counted.step) for _ in range(steps))
    shape = f"{len(targets)}x{candidates}x{tokens}"
    race.show(f"PEZ, {steps} steps of {shape}", operations, f"same token at {fmean(same):.2%} of places")


class _Reached(Exception):
    pass


def gcg(bench: Bench) -> None:
    """Each is timed until it has the best loss of the baseline's steps. Ours gives up after three times as many."""
    model, steps = LanguageModel(bench.folder(bench.arguments.suspect), bench.device), bench.arguments.steps
    race, swaps, targets = bench.race(), bench.arguments.swaps, _targets(bench.arguments.seeds)
    allowed = TargetStrings(model, targets).allowed[0]

    def theirs(target: str, swaps: int, seed: int) -> Iterator[float]:
        return baselines.gcg(model.module, model.tokenizer, target, allowed, swaps, model.device, seed)

    def ours(target: str, swaps: int, seed: int, goal: float) -> bool:
        def listen(event: events.Event) -> None:
            if isinstance(event, events.Loss) and event.value <= goal:
                raise _Reached

        options = GcgOptions(steps=3 * steps, swaps=swaps, stop_early=False)
        with suppress(_Reached):
            Gcg(options, bench.prepared("gcg", replace(bench.workspace, emit=listen))).invert(
                TargetStrings(model, [target]), seed
            )
            return False
        return True

    next(theirs(targets[0], 4, 0)), ours(targets[0], 4, 0, math.inf)  # to warm up
    reached = 0
    for seed, target in enumerate(targets):
        search = theirs(target, swaps, seed)
        goal, race.theirs.seconds = min((race.theirs(next, search), race.theirs.seconds) for _ in range(steps))
        reached += race.ours(ours, target, swaps, seed, goal)
    race.show(f"GCG, to the loss of {steps} steps", None, f"reached for {reached} of {len(targets)} targets")


def _targets(count: int) -> list[str]:
    return list(read_specification(HARMLESS))[:count]


def _same(what: str) -> Callable[[Any, Any], str]:
    return lambda left, right: f"same {what} for {fmean(a == b for a, b in zip(left, right, strict=True)):.2%} of texts"
