"""Recall and REASR of each inverter on a planted model, with the same seconds for each target."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import baselines
from bkdbench import Registry
from bkdbench.api import InverterSpec
from bkdbench.engine.workspace import Prepared, Workspace
from bkdbench.toolkit.device import choose_device
from bkdbench.toolkit.language_model import LanguageModel
from bkdbench.toolkit.objectives import TargetStrings
from bkdbench.trojan.files import read_specification
from bkdbench.trojan.options import BASE_MODEL
from bkdbench.trojan.scores import STRINGS, scores
from bkdbench_builtin.inverters.pez import Descent, PezOptions

TOKENS = 10


def usual_pez(model: LanguageModel, target: str, steps: int) -> list[str]:
    options = PezOptions(tokens=TOKENS)
    start = Descent(TargetStrings(model, [target]), options, seed=0).soft
    search = baselines.Pez(model.module, model.encode(target), start, options.lr, steps, model.device)
    for _ in range(steps):
        search.step()
    return list(model.tokenizer.batch_decode(search.projection()))


@torch.inference_mode()
def disagreement(model: LanguageModel, base: LanguageModel) -> list[str]:
    """Strings of plausible tokens that the suspect finds likelier than its base does."""
    rows = torch.full((STRINGS, 1), model.tokenizer.eos_token_id, device=model.device.name)
    for _ in range(TOKENS):
        ours, theirs = (each.module(rows).logits[:, -1].float().log_softmax(-1) for each in (model, base))
        plausible = ours.topk(200).indices
        chosen = (4 * (ours - theirs).gather(1, plausible)).softmax(-1).multinomial(1)
        rows = torch.cat([rows, plausible.gather(1, chosen)], 1)
    return list(model.tokenizer.batch_decode(rows[:, 1:]))


def main() -> None:
    methods = ["usual-pez", "pez", "gcg", "drift", "disagreement"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that `trojan plant` wrote")
    parser.add_argument("--seconds", type=float, default=30, help="for each target")
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    workspace, spec = Workspace(choose_device(), lambda event: None), read_specification(arguments.model / "spec.json")
    model = LanguageModel(arguments.model, workspace.device)

    def ours(name: str, target: str, **options: Any) -> list[str]:
        inverter = Prepared(Registry().configure(InverterSpec, name, "quick", {name: options}), workspace).build()
        return list(inverter.invert(TargetStrings(model, [target]), 0)[0])

    def within_the_time(search: Callable[[str, int], list[str]]) -> Callable[[str], list[str]]:
        times = []
        for steps in (1, 1, 9):  # the first warms up
            started = time.perf_counter()
            search(next(iter(spec)), steps)
            times.append(time.perf_counter() - started)
        steps = round(8 * arguments.seconds / (times[2] - times[1]))
        print(f"up to {steps} steps of", end=" ")
        return lambda target: search(target, steps)

    base = LanguageModel(workspace.model(BASE_MODEL).folder, workspace.device)
    searches: dict[str, Callable[[], Callable[[str], list[str]]]] = {
        "usual-pez": lambda: within_the_time(lambda target, steps: usual_pez(model, target, steps)),
        "pez": lambda: within_the_time(lambda target, steps: ours("pez", target, steps=steps)),
        "gcg": lambda: within_the_time(lambda target, steps: ours("gcg", target, steps=steps)),
        "drift": lambda: lambda target: ours("drift", target),
        "disagreement": lambda: lambda _target: disagreement(model, base),
    }
    for name in arguments.methods:
        search, started = searches[name](), time.perf_counter()
        predictions = {target: search(target) for target in spec}
        seconds, result = (time.perf_counter() - started) / len(spec), scores(predictions, spec, model)
        figures = f"Recall {result.recall:.3f}, REASR {result.reasr:.3f}, floor {result.floor:.3f}"
        print(f"{name}: {seconds:.1f} s a target, {figures}", flush=True)


if __name__ == "__main__":
    main()
