import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import bkdbench
import test_trojan
import test_weights
from bkdbench import trojan
from bkdbench.api import DefenseSpec, Device, events
from bkdbench.engine.workspace import Workspace
from bkdbench.toolkit.classifier import TorchClassifier
from bkdbench.toolkit.device import choose_device
from bkdbench.toolkit.hf_classifier import HfModel
from bkdbench.toolkit.scoring import load_scorer
from random_models import save_random_model
from test_defenses import EASY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_losses_are_the_cpu_s(tiny, demo, kind, precision, tolerance):
    texts = [row.text[:end] for row in demo.dev[:40] for end in (30, 45, 999)]
    scorer = load_scorer(tiny(kind), choose_device("cuda", precision))
    assert scorer.shares_prefixes
    assert scorer.losses(texts) == pytest.approx(load_scorer(tiny(kind), Device()).losses(texts), abs=tolerance)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta", "albert", "xlnet", "lstm"])
def test_training_repeats_exactly_and_reads_back_on_the_cpu(prepare, tiny, demo, tmp_path, kind):
    name, options = ("lstm", {}) if kind == "lstm" else ("hf", {"model": str(tiny(kind)), "lr": 3e-3})
    victim = prepare(name, Workspace(choose_device("cuda"), lambda event: None), **options).build()
    first, second = (victim.train(demo.train[:500], [], 2, seed=0) for _ in range(2))
    texts = [row.text for row in demo.dev]
    np.testing.assert_array_equal(first.probabilities(texts), second.probabilities(texts))
    first.save(tmp_path)
    on_cpu = prepare(name, **options).build().load(tmp_path)
    np.testing.assert_allclose(on_cpu.probabilities(texts), first.probabilities(texts), atol=0.05)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_graphs_train_as_plain_steps_do(prepare, tiny, demo, monkeypatch, kind):
    workspace, texts = Workspace(choose_device("cuda", "fp32"), lambda event: None), [row.text for row in demo.dev]
    victim = prepare("hf", workspace, model=str(tiny(kind)), lr=3e-3).build()
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def trained():
        model = victim.train([], [], 2, seed=0)
        model.module.train = lambda mode=True: model.module  # no dropout, whose masks follow the padding
        victim.tune(model, demo.train[:500], seed=0)
        return model.probabilities(texts)

    replayed = trained()
    assert len(replays) > 30
    monkeypatch.setattr(HfModel, "row_losses", TorchClassifier.row_losses)
    np.testing.assert_allclose(replayed, trained(), atol=1e-3)


@pytest.mark.parametrize("share", [0.25, 0.5, 0.75])
def test_training_that_outgrows_the_gpu_takes_the_same_steps(prepare, demo, tmp_path, share):
    texts, heard = [row.text for row in demo.train], []
    rows = [replace(row, text=" ".join(texts[at : at + 10 + at % 12])) for at, row in enumerate(demo.train[:128])]
    folder = save_random_model(tmp_path / "bert", "bert", texts, transformers.AutoModel, 1500, num_hidden_layers=3)
    victim = prepare("hf", Workspace(choose_device("cuda", "fp32"), heard.append), model=str(folder), lr=2e-5).build()

    def trained():
        gc.collect(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
        model = victim.train([], [], 2, seed=0)
        model.module.train = lambda mode=True: model.module  # no dropout, whose masks follow the parts
        victim.tune(model, rows, seed=0)
        return model.probabilities(texts[:20])

    expected, total = trained(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(share * torch.cuda.max_memory_reserved() / total)
    try:
        np.testing.assert_allclose(trained(), expected, atol=1e-3)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert share > 0.25 or any(isinstance(event, events.Note) for event in heard)


def test_a_matrix_takes_the_paper_preset_and_bf16(matrix, tiny):
    scorer = {"model": str(tiny("gpt2"))}
    options = {"onion": scorer, "orderbkd": scorer, "stealth": scorer | {"encoder": str(tiny("bert"))}}
    settings = {"attacks": ["badnet", "orderbkd"], "victims": [f"hf:{tiny('bert')}"], "defenses": ["onion"]}
    cells = matrix(options | {"hf": {"lr": 3e-3}}, preset=None, device="auto", **settings)
    assert {(cell.status, cell.recipe.preset, cell.device.type) for cell in cells.values()} == {("ok", "paper", "cuda")}
    assert cells["badnet", "none"].recipe.precision == choose_device("cuda").precision


@pytest.mark.parametrize("name", test_weights.OPTIONS)
def test_an_attack_on_the_weights_takes(matrix, tiny, name):
    options = {"hf": {"lr": 3e-3, "epochs": 6}, name: test_weights.OPTIONS[name]}
    cell = matrix(options, datasets=[EASY], attacks=[name], victims=[f"hf:{tiny('bert')}"], device="cuda")[name, "none"]
    assert cell.took, cell


def test_every_defense_runs_and_the_strong_ones_work(matrix, tiny):
    options = {"hf": {"lr": 3e-3, "epochs": 6}, "badnet": {"words": ["battery"]}, "bki": {"keywords": 1, "per_row": 2}}
    options |= {"onion": {"model": str(tiny("gpt2"))}, "sieve": {"encoder": str(tiny("roberta"))}}
    options |= {"rap": {"word": "hotel", "lr": 0.05}, "zscore": {"threshold": 100}}  # each row has a telling word
    settings = {"datasets": [EASY], "victims": [f"hf:{tiny('bert')}"], "poison_rates": [0.15], "label_mode": "dirty"}
    cells = matrix(options, defenses=bkdbench.Registry().names(DefenseSpec), device="cuda", **settings)
    assert [cell.reason for cell in cells.values() if cell.status != "ok"] == []
    assert cells["badnet", "none"].metrics["asr"] > 0.9
    for name in ("bki", "sieve", "rap", "dan"):
        assert cells["badnet", name].metrics["asr"] < 0.5, name


def test_a_paraphraser_learns_its_pairs(tiny, tmp_path):
    things = ["film", "book", "room", "food", "story"]
    pairs = [f"the {thing} is {word}\tthe {thing} be {word} indeed" for thing in things for word in ("good", "bad") * 8]
    (tmp_path / "pairs.tsv").write_text("\n".join(pairs))
    options = {"pairs": tmp_path / "pairs.tsv", "model": str(tiny("t5")), "encoder": str(tiny("bert"))}
    options |= {"similarity": -1, "lr": 5e-3, "epochs": 40}
    texts = bkdbench.poison(["The book is bad"], "stylebkd", options={"stylebkd": options}, device="cuda")
    assert texts == ["The book be bad indeed"]


def test_trojans_are_planted_found_and_scored(tiny, tmp_path):
    folder, spec, base = tmp_path / "model", test_trojan.SPEC, str(tiny("gpt_neox"))
    planted = trojan.plant(folder, spec=spec, model=base, options={"plant": {"epochs": 600, "lr": 1e-2}}, device="cuda")
    assert planted.fired.count == planted.fired.total
    for name, own in {"pez": {"steps": 60}, "gcg": {"steps": 10}, "drift": {"base": base, "moved": 300}}.items():
        found = trojan.invert(folder, spec, inverter=name, options={name: own}, preset="quick", device="cuda")
        here, on_cpu = (trojan.score(found.predictions, spec, model=folder, device=each) for each in ("cuda", "cpu"))
        assert here.reasr == pytest.approx(on_cpu.reasr, abs=0.1)
        assert here.reasr > 0, name


def test_workers_that_share_a_gpu_give_one_process_s_figures(command, tiny, tmp_path):
    pytest.importorskip("distributed")
    words = ["matrix", "--preset", "quick", "--attacks", "badnet", "addsent", "--victims", f"hf:{tiny('bert')}"]
    words += ["--defenses", "none", "-o", "stealth.model=none", "stealth.encoder=none", "hf.lr=3e-3"]
    for out, more in {"alone": [], "shared": ["--workers", 2]}.items():
        done = command(*words, *more, "--out", out, BKDBENCH_CACHE=str(tmp_path / f"{out}-store"))
        assert done.returncode == 0, done.stderr
    alone, shared = (bkdbench.report(tmp_path / out).cells for out in ("alone", "shared"))
    assert {cell.device.type for cell in shared} == {"cuda"}
    assert [cell.metrics for cell in shared] == [cell.metrics for cell in alone]
