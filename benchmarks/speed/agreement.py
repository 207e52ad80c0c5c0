"""Each method on the chosen device, beside the same method on the CPU. Both are in fp32, from the same weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

import bkdbench
from bench import Bench
from bkdbench.api import AttackSpec, DefenseSpec, Device, Workshop
from bkdbench.data.splits import stratified_sample
from bkdbench.engine.defense_stages import DefenseStages
from bkdbench.engine.poisoning import seeded_rows
from bkdbench.engine.victim_stages import VictimStages
from bkdbench.engine.workspace import Workspace
from bkdbench.toolkit.language_model import LanguageModel
from bkdbench.toolkit.objectives import TargetStrings
from bkdbench.toolkit.search import Search

_CLOSE = 0.01


# Each device draws its own dropout masks, so the models stay in evaluation mode.
@patch.object(transformers.PreTrainedModel, "train", lambda model, mode=True: torch.nn.Module.train(model, False))
def devices(bench: Bench) -> None:
    sizes = {"train": 96, "dev": 32, "test": 8}
    splits: dict[str, Any] = {split: stratified_sample(getattr(bench.data, split), n) for split, n in sizes.items()}
    small = replace(bench, data=replace(bench.data, **splits))
    cpu, other = (replace(bench.workspace, device=Device(name, "fp32")) for name in ("cpu", bench.device.name))
    model = _victim(small, cpu).train(small.data.train)
    for (name, expected), (_, found) in zip(_outputs(small, cpu, model), _outputs(small, other, model), strict=True):
        left, right = np.ravel(expected), np.ravel(found)
        same = left == right if left.dtype.kind in "UO" else np.isclose(left, right, _CLOSE, _CLOSE)
        print(f"{name:<14}{same.mean():8.1%} of {len(same)} outputs agree with the CPU's", flush=True)


def _victim(bench: Bench, workspace: Workspace) -> VictimStages:
    return VictimStages(bench.prepared("hf", workspace, model=bench.arguments.victims[0]), bench.data, 0, workspace)


def _outputs(bench: Bench, workspace: Workspace, model: Path) -> Iterator[tuple[str, Any]]:
    data, arguments, victim, registry = bench.data, bench.arguments, _victim(bench, workspace), bkdbench.Registry()
    rows, texts = seeded_rows(data.test, 0, "devices"), [row.text for row in data.test]
    scorer, encoder = {"model": arguments.scorer}, {"encoder": arguments.victims[0]}
    options: dict[str, Any] = {"onion": scorer, "orderbkd": scorer, "sieve": encoder, "strip": {"copies": 4}}
    options |= {"rap": {"epochs": 2}, "finemix": {"kept": [0.5], "epochs": 1}, "sos": {"epochs": 1}}
    options |= {"ep": {"word": "§", "epochs": 1}, "ripples": {"words": ["§"]}}  # rare under any tokenizer
    yield "prediction", victim.load(model).probabilities(texts)
    for name, own in (("hf", {"model": arguments.victims[0]}), ("lstm", {})):
        trained = bench.prepared(name, workspace, **own).build().train(data.train, [], victim.classes, 0)
        yield name, trained.probabilities(texts)
    for name in registry.names(AttackSpec):
        if name in ("synbkd", "stylebkd") and arguments.random_weights:  # they write nothing with such weights
            continue
        attack = bench.prepared(name, workspace, **options.get(name, {})).build()
        if not registry.find(AttackSpec, name).changes_weights:
            yield name, [text or "" for text in attack.trigger(rows)]
            continue
        triggered = attack.trigger(seeded_rows(data.train[:16], 0, "devices"))
        poisoned = [
            replace(row, text=text, label=data.target) for row, text in zip(data.train, triggered, strict=False)
        ]
        implanted = attack.implant(Workshop(data.train, poisoned, [], data.target, 0, lambda: victim.load(model)))
        yield name, implanted.probabilities(attack.trigger(rows))
    for name in registry.names(DefenseSpec):
        spec = registry.find(DefenseSpec, name)
        # A model with random weights gives all rows one label, and RAP needs some of its target's.
        target = int(np.bincount(victim.predict(model, [row.text for row in data.dev])).argmax())
        defense = DefenseStages(bench.prepared(name, workspace, **options.get(name, {})), spec, victim, target)
        stages: dict[str, Callable[[DefenseStages], Any]] = {
            "filter": lambda own: [(each.flagged, each.score or 0) for each in own.filter(model, data.train)],
            "repair": lambda own: victim.load(own.repair(model)).probabilities(texts),
            "guard": lambda own: [(each.rejected, each.score or 0) for each in own.guard(model, rows, []).clean],
        }
        yield name, stages[spec.stages[0]](defense)
    objective = TargetStrings(LanguageModel(bench.folder(arguments.suspect), workspace.device), [" good morning"])
    _, gradient = Search(objective, 1).gradients(torch.arange(100, 110, device=workspace.device.name)[None], [0])
    yield "gradient", (gradient / gradient.std()).cpu().numpy()
    for name, own in (("pez", {}), ("gcg", {"swaps": 8})):
        inverter = bench.prepared(name, workspace, candidates=2, tokens=5, steps=2, **own).build()
        yield name, inverter.invert(objective, 0)
