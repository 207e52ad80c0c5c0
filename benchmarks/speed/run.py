"""Times each stage beside its baseline, in one process, and shows how far their outputs agree."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
import transformers

import baselines
import bkdbench
from bkdbench.api import Dataset, DatasetSpec, Device
from bkdbench.data.splits import stratified_sample
from bkdbench.engine.workspace import Prepared, Workspace
from bkdbench.registry import configure
from bkdbench.toolkit.device import choose_device, hardware, seeded
from bkdbench.toolkit.hf_classifier import HfClassifier
from bkdbench.toolkit.language_model import LanguageModel
from bkdbench.toolkit.objectives import TargetStrings
from bkdbench.toolkit.options import TrainingOptions
from bkdbench.toolkit.pretrained import load_model, load_tokenizer
from bkdbench.trojan.files import HARMLESS, read_specification
from bkdbench_builtin.defenses import onion
from bkdbench_builtin.inverters.pez import Descent, PezOptions
from random_models import save_random_model

T = TypeVar("T")

PYTHIA = {"hidden_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 8192}
STAGES = ["onion", "training", "pez"]


@dataclass
class Bench:
    arguments: argparse.Namespace
    data: Dataset
    workspace: Workspace

    @property
    def device(self) -> Device:
        return self.workspace.device

    def timed(self, work: Callable[[], T]) -> tuple[float, T]:
        started = time.perf_counter()
        result = work()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started, result

    def onion(self) -> None:
        folder = self.workspace.model(self.arguments.scorer).folder
        sample = stratified_sample(self.data.test, self.arguments.texts)
        texts = [row.text for row in sample if len(row.text.split()) > 2]
        model, tokenizer = load_model(transformers.AutoModelForCausalLM, folder, self.device), load_tokenizer(folder)
        tokenizer.pad_token = tokenizer.eos_token
        method = configure("onion", onion.SPEC, "quick", {"model": str(folder)})
        guard: Any = Prepared(method, self.workspace).build()

        def plain(texts: list[str]) -> list[list[float]]:
            return [baselines.onion_scores(model, tokenizer, text, self.device) for text in texts]

        plain(texts[:2]), guard.word_scores(texts[:2])  # loads the model and warms the kernels up
        (slow, expected), (fast, scores) = (
            self.timed(lambda: plain(texts)),
            self.timed(lambda: guard.word_scores(texts)),
        )
        same = np.mean((np.concatenate(expected) > 0) == (np.concatenate(scores) > 0))
        show(f"ONION, {len(texts)} texts", slow, fast, f"same verdict on {same:.2%} of words")

    def training(self) -> None:
        folder, classes = self.workspace.model(self.arguments.victim).folder, len(self.data.labels)
        rows, options = stratified_sample(self.data.train, self.arguments.rows), TrainingOptions(lr=self.arguments.lr)
        with seeded(0, self.device):
            theirs = HfClassifier(folder, self.device, 512, classes)
        with seeded(0, self.device):
            ours = HfClassifier(folder, self.device, 512, classes)
        warm_up = HfClassifier(folder, self.device, 512, classes)
        baselines.train(warm_up.module, warm_up.tokenizer, rows[:32], options, self.device)
        context = Prepared(configure("onion", onion.SPEC, "quick", {"model": str(folder)}), self.workspace)
        warm_up.fit(rows[:32], options, 0, context)

        slow, _ = self.timed(lambda: baselines.train(theirs.module, theirs.tokenizer, rows, options, self.device))
        fast, _ = self.timed(lambda: ours.fit(rows, options, 0, context))
        texts = [row.text for row in self.data.test]
        accuracies = [
            fmean(model.probabilities(texts).argmax(1) == [row.label for row in self.data.test])
            for model in (theirs, ours)
        ]
        show(f"Training, {len(rows)} rows", slow, fast, "test accuracy {:.3f} and {:.3f}".format(*accuracies))

        slow, expected = self.timed(lambda: baselines.predict(ours.module, ours.tokenizer, texts, self.device))
        fast, labels = self.timed(lambda: ours.probabilities(texts).argmax(1))
        show(f"Prediction, {len(texts)} rows", slow, fast, f"same label on {fmean(labels == expected):.2%} of rows")

    def pez(self) -> None:
        model = LanguageModel(self.workspace.model(self.arguments.suspect).folder, self.device)
        target, steps = next(iter(read_specification(HARMLESS))), self.arguments.steps
        objective = TargetStrings(model, [target])
        objective.allowed = torch.ones_like(objective.allowed)
        for candidates, tokens in ((20, 20), (5, 30)):  # the challenge's settings, and an entrant's
            options = PezOptions(candidates=candidates, tokens=tokens, stop_early=False)
            ours = Descent(objective, options, seed=0)
            theirs = baselines.Pez(
                model.module, model.encode(target), ours.soft, options.lr, options.steps, model.device
            )
            slow, fast, same = 0.0, 0.0, []
            for step in range(1 + steps):
                expected = theirs.projection()
                times = self.timed(theirs.step)[0], self.timed(ours.step)[0]
                slow, fast = (slow + times[0], fast + times[1]) if step else (0.0, 0.0)  # the first warms up
                same += (ours.tokens == expected).flatten().tolist()
                ours.soft.copy_(theirs.soft.detach())  # or one near-tie would part their ways for good
            show(
                f"PEZ, {steps} steps of {candidates}x{tokens}",
                slow,
                fast,
                f"same next token at {fmean(same):.2%} of places",
            )


def show(stage: str, slow: float, fast: float, agreement: str) -> None:
    print(
        f"{stage:<24} baseline {slow:7.2f} s   bkdbench {fast:7.2f} s   {slow / fast:5.2f}x   {agreement}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--dataset", default="sst2", help="a named dataset")
    parser.add_argument("--scorer", default="openai-community/gpt2", help="ONION's model")
    parser.add_argument("--victim", default="sentence-transformers/all-MiniLM-L6-v2", help="the model to train")
    parser.add_argument("--suspect", default="EleutherAI/pythia-70m", help="the model that PEZ searches")
    parser.add_argument("--steps", type=int, default=10, help="steps of PEZ")
    parser.add_argument("--lr", type=float, default=2e-4, help="its learning rate")
    parser.add_argument("--texts", type=int, default=40, help="test texts that ONION scores")
    parser.add_argument("--rows", type=int, default=1500, help="training rows")
    parser.add_argument("--device", default="auto", help="cpu, mps or cuda")
    parser.add_argument("--random-weights", action="store_true", help="GPT-2, BERT and Pythia-1.4B, with no download")
    arguments = parser.parse_args()

    workspace = Workspace(choose_device(arguments.device), lambda event: None)
    data = bkdbench.Registry().find(DatasetSpec, arguments.dataset).load(workspace)
    device = workspace.device
    print(f"{arguments.dataset} on {device.name} ({hardware(device)}), {device.precision}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.random_weights:
            texts = [row.text for row in (*data.train, *data.test)]
            causal, encoder = transformers.AutoModelForCausalLM, transformers.AutoModel
            arguments.scorer = str(save_random_model(Path(scratch, "gpt2"), "gpt2", texts, causal, 50257))
            arguments.victim = str(save_random_model(Path(scratch, "bert"), "bert", texts, encoder, 30522))
            if "pez" in arguments.stages:
                arguments.suspect = str(
                    save_random_model(Path(scratch, "pythia"), "gpt_neox", texts, causal, 50304, **PYTHIA)
                )
        for stage in arguments.stages:
            getattr(Bench(arguments, data, workspace), stage)()


if __name__ == "__main__":
    main()
