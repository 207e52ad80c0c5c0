import numpy as np
import pytest
import torch

from bkdbench.api import Device
from bkdbench.engine.workspace import Workspace
from bkdbench.toolkit.classifier import TorchClassifier
from bkdbench.toolkit.device import choose_device
from bkdbench.toolkit.hf_classifier import HfModel
from bkdbench.toolkit.scoring import load_scorer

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


def test_a_matrix_takes_the_paper_preset_and_bf16(matrix, tiny):
    scorer = {"model": str(tiny("gpt2"))}
    options = {"onion": scorer, "orderbkd": scorer, "stealth": scorer | {"encoder": str(tiny("bert"))}}
    settings = {"attacks": ["badnet", "orderbkd"], "victims": [f"hf:{tiny('bert')}"], "defenses": ["onion"]}
    cells = matrix(options | {"hf": {"lr": 3e-3}}, preset=None, device="auto", **settings)
    assert {(cell.status, cell.recipe.preset, cell.device.type) for cell in cells.values()} == {("ok", "paper", "cuda")}
    assert cells["badnet", "none"].recipe.precision == choose_device("cuda").precision
