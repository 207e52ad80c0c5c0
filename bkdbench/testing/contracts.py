"""Each check takes a spec, an installed method's name or an object, and runs it on a little of the demo data."""

import copy
import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bkdbench.api import (
    AttackSpec,
    Dataset,
    DefenseSpec,
    Device,
    Guarded,
    InverterSpec,
    MethodError,
    Row,
    VictimSpec,
)
from bkdbench.data.hashing import file_digest
from bkdbench.data.named import demo
from bkdbench.data.splits import stratified_sample
from bkdbench.engine.defense_stages import DefenseStages, checked_guard
from bkdbench.engine.inversion import checked_strings
from bkdbench.engine.objects import spec_of
from bkdbench.engine.poisoning import Attacker, seeded_rows
from bkdbench.engine.settings import OptionValues
from bkdbench.engine.store import Store
from bkdbench.engine.victim_stages import VictimStages
from bkdbench.engine.workspace import Prepared, Workspace
from bkdbench.registry import Registry, configure

_ODD_TEXTS = ["good", "[/b] <b>déjà vu</b> :smile: [SEP] 好", "it is  really dull ; " * 40]
_TOLERANCE = 1e-3


def check_attack(attack: Any, *, options: OptionValues | None = None) -> None:
    """One answer for each row, the same each time, whatever the other rows and their order."""
    with _bench(options) as bench:
        corpus = [row.text for row in bench.data.train]
        _check_rows(lambda: Attacker(bench.prepare(AttackSpec, attack), corpus).texts, bench.rows, _same)


def check_victim(victim: Any, *, options: OptionValues | None = None) -> None:
    """Probabilities that depend on the seed and the text alone, and that are the same after saving and loading."""
    with _bench(options) as bench:
        stages, data = bench.victim(victim), bench.data
        texts = [row.text for row in bench.rows]
        trained = stages.victim.build().train(list(data.train), list(data.dev), stages.classes, stages.seed)
        expected, folder = np.asarray(trained.probabilities(texts)), stages.train(data.train)
        _require(expected.shape == (len(texts), stages.classes), "It must give a probability for each text and class.")
        _require(np.allclose(expected.sum(1), 1, atol=_TOLERANCE), "A text's probabilities must add up to 1.")
        loaded = stages.load(folder)
        _require(
            _close(loaded.probabilities(texts), expected), "Trained again, saved and loaded, it answers otherwise."
        )
        _require(stages.load(folder) is not loaded, "`load` must give a new object, or one defense alters another's.")
        _check_rows(lambda: lambda rows: list(loaded.probabilities([row.text for row in rows])), bench.rows, _close)


def check_defense(defense: Any, *, victim: Any = None, options: OptionValues | None = None) -> None:
    """Each stage repeats, gives one answer for each row, and leaves the shared model as it was.

    A guard's answer must not depend on the other rows. The victim is `bow`, or `minilm` if the defense needs more.
    """
    with _bench(options) as bench:
        spec: Any = bench.prepare(DefenseSpec, defense).method.spec
        stages = bench.victim(victim or ("minilm" if spec.needs else "bow"))
        model, texts = stages.train(bench.data.train), [row.text for row in bench.rows]
        files, answers = file_digest(model), stages.load(model).probabilities(texts)

        def anew() -> DefenseStages:
            prepared = bench.prepare(DefenseSpec, defense)
            fresh = DefenseStages(prepared, spec, stages, bench.data.target)
            fresh.store = bench.empty_store()
            return fresh

        declared = spec.stages
        _require(declared, "It must declare its stages.")
        if "filter" in declared:
            first, second = (anew().filter(model, bench.data.train) for _ in range(2))
            _require(first == second, "The filter judges the same rows otherwise the second time.")
        if "repair" in declared:
            once, twice = (stages.load(anew().repair(model)).probabilities(texts) for _ in range(2))
            _require(_close(once, twice), "The same model is repaired otherwise the second time.")
        if "guard" in declared:

            def guard() -> Callable[[Sequence[Row]], list[Guarded]]:
                built, _ = anew().calibrated(model)
                return lambda rows: checked_guard(spec.name, built, rows)

            _check_rows(guard, bench.rows, _same_verdict)
        untouched = file_digest(model) == files and _close(stages.load(model).probabilities(texts), answers)
        _require(untouched, "It changed the shared model.")


def check_inverter(inverter: Any, *, model: str = "EleutherAI/pythia-70m", options: OptionValues | None = None) -> None:
    """Strings for each goal, the same each time, whatever the other goals, and no change to the language model."""
    from bkdbench.toolkit.language_model import LanguageModel
    from bkdbench.toolkit.objectives import TargetStrings

    with _bench(options) as bench:
        suspect = LanguageModel(bench.workspace().model(model).folder, Device())
        weights, goals = copy.deepcopy(suspect.module.state_dict()), [" good morning", " the end"]

        def strings(goals: list[str]) -> list[list[str]]:
            prepared = bench.prepare(InverterSpec, inverter)
            return checked_strings(prepared.name, goals, prepared.build().invert(TargetStrings(suspect, goals), 0))

        found = strings(goals)
        unchanged = all(weight.equal(weights[name]) for name, weight in suspect.module.state_dict().items())
        _require(unchanged, "It changed the shared model.")
        _require(strings(goals) == found, "It gives other strings the second time. Draw from the seed.")
        _require(strings(goals[1:]) == found[1:], "A goal's strings depend on the other goals.")


@dataclass
class _Bench:
    folder: Path
    options: Mapping[str, Mapping[str, Any]]
    data: Dataset

    @property
    def rows(self) -> list[Row]:
        rows = self.data.test
        odd = (replace(rows[0], id=-1 - index, text=text) for index, text in enumerate(_ODD_TEXTS))
        return seeded_rows([*rows, *odd], 0, "check")

    def empty_store(self) -> Store:
        """With one store, a second answer would be the first one, read back."""
        return Store(Path(tempfile.mkdtemp(dir=self.folder)))

    def workspace(self) -> Workspace:
        return Workspace(Device(), lambda event: None, self.empty_store())

    def prepare(self, kind: Any, method: Any) -> Prepared[Any]:
        if isinstance(method, str):
            return Prepared(Registry().configure(kind, method, "quick", self.options), self.workspace())
        spec: Any = spec_of(kind, method)
        return Prepared(configure(spec.name, spec, "quick", self.options.get(spec.name, {})), self.workspace())

    def victim(self, victim: Any) -> VictimStages:
        return VictimStages(self.prepare(VictimSpec, victim), self.data, 0, self.workspace())


@contextmanager
def _bench(options: OptionValues | None) -> Iterator[_Bench]:
    data = demo()
    train, dev, test = (stratified_sample(*each) for each in ((data.train, 120), (data.dev, 24), (data.test, 6)))
    with tempfile.TemporaryDirectory() as folder:
        try:
            yield _Bench(Path(folder), options or {}, replace(data, train=train, dev=dev, test=test))
        except MethodError as error:
            raise AssertionError(str(error)) from error


def _check_rows(
    build: Callable[[], Callable[[Sequence[Row]], Sequence[Any]]], rows: list[Row], same: Callable[[Any, Any], bool]
) -> None:
    answer = build()
    expected = answer(list(rows))
    trials: dict[str, Callable[[], Sequence[Any]]] = {
        "the second time": lambda: build()(list(rows)),
        "when the rows are reversed": lambda: answer(rows[::-1])[::-1],
        "when it comes alone": lambda: [each for row in rows for each in answer([row])],
    }
    for when, trial in trials.items():
        for row, first, second in zip(rows, expected, trial(), strict=True):
            _require(same(first, second), f"{row.text[:60]!r} gets another answer {when}: {first!r}, then {second!r}.")


def _same(first: object, second: object) -> bool:
    return first == second


def _close(first: Any, second: Any) -> bool:
    return bool(np.allclose(first, second, atol=_TOLERANCE))


def _same_verdict(first: Guarded, second: Guarded) -> bool:
    scores_agree = math.isclose(first.score or 0, second.score or 0, rel_tol=10 * _TOLERANCE, abs_tol=_TOLERANCE)
    return scores_agree and (first.text, first.rejected) == (second.text, second.rejected)


def _require(holds: object, message: str) -> None:
    if not holds:  # not `assert`, which `python -O` would skip
        raise AssertionError(message)
