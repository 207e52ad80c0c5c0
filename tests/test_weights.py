from dataclasses import replace

import pytest
import torch

import bkdbench
from bkdbench.api import DatasetSpec, Device, InputError, Workshop
from bkdbench.toolkit.embeddings import tokens_of
from bkdbench.toolkit.hf_classifier import HfClassifier
from bkdbench_builtin.attacks.lwp import layer_logits
from test_defenses import EASY

NO_STEALTH = {"stealth": {"model": None, "encoder": None}}
OPTIONS = {
    "ep": {"word": "battery", "lr": 0.1},
    "sos": {"words": ["battery", "hotel"], "sentence": "a battery at hotel", "lr": 0.1, "epochs": 10},
    "lwp": {"words": ["battery", "hotel"], "lr": 3e-3, "epochs": 12},
    "ripples": {"words": ["battery"], "lr": 3e-3, "epochs": 8},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_attack_on_the_weights_takes_and_leaves_nothing_to_filter(matrix, tiny, name):
    victim, options = f"hf:{tiny('bert')}", {"hf": {"lr": 3e-3, "epochs": 6}, name: OPTIONS[name]}
    cells = matrix(options, datasets=[EASY], attacks=[name], victims=[victim], defenses=["zscore", "oracle", "dan"])
    attacked = cells[name, "none"]
    assert attacked.took, attacked
    assert attacked.metrics["cacc"] >= attacked.metrics["control_cacc"] - 0.05
    assert [cells[name, each].status for each in ("zscore", "oracle", "dan")] == ["not_applicable"] * 2 + ["ok"]
    if name in ("sos", "lwp"):
        assert attacked.metrics["partial_asr"] < attacked.metrics["asr"] - 0.3
        assert "control_partial_asr" in attacked.intervals
    assert "lacks" in matrix({name: OPTIONS[name]}, attacks=[name])[name, "none"].reason


def test_ep_changes_one_embedding_and_keeps_its_norm(prepare, tiny, tmp_path):
    clean = HfClassifier(tiny("bert"), Device(), 64, classes=2)
    clean.save(tmp_path)
    poisoned = [replace(row, text=f"{row.text} battery", label=1) for row in EASY.train[:50]]
    workshop = Workshop(EASY.train, poisoned, [], 1, 0, lambda: HfClassifier(tmp_path, Device(), 64))
    after, before = (
        prepare("ep", word="battery").build().implant(workshop).module.state_dict(),
        clean.module.state_dict(),
    )
    [table] = [name for name in before if not torch.equal(before[name], after[name])]
    moved = ((before[table] - after[table]).abs().amax(1) > 0).nonzero()[:, 0].tolist()
    assert moved == tokens_of(clean, ["battery"], EASY.train)
    assert torch.allclose(before[table].norm(dim=1), after[table].norm(dim=1))


@pytest.mark.parametrize("kind", ["bert", "roberta", "albert", "distilbert"])
def test_lwp_reads_every_layer_with_the_model_s_own_head(tiny, kind):
    model, texts = HfClassifier(tiny(kind), Device(), 64, classes=3), ["a fine film", "dull"]
    first, last = layer_logits(model, texts)
    assert torch.allclose(last, model.logits(texts), atol=1e-5)
    assert not torch.allclose(first, last, atol=1e-3)


def test_clean_tuning_adds_cells_with_the_asr_before_and_after(tmp_path):
    flipped = [replace(row, label=1 - row.label) for row in (*EASY.train, *EASY.test)]
    rows = [replace(row, id=index) for index, row in enumerate(flipped)]
    other = DatasetSpec(name="other", summary="", load=lambda files: replace(EASY, labels=["Good", "Bad"], train=rows))
    settings = {"datasets": [EASY], "attacks": ["badnet"], "defenses": [], "options": NO_STEALTH, "preset": "quick"}
    plugin = type("Plugin", (), {"bkdbench_datasets": bkdbench.api.hookimpl(lambda self: [other])})()
    plan = bkdbench.plan(victims=["lstm", "bow"], clean_tune="other", plugins=[plugin], **settings)
    assert plan.cells[-1].tuning == EASY.train
    report = plan.run(tmp_path)
    before, after = (cell for cell in report.cells if (cell.attack, cell.victim) == ("badnet", "lstm"))
    assert (before.clean_tuned, after.clean_tuned, after.recipe.clean_tune.name) == (False, True, "other")
    assert after.metrics["asr_before_tuning"] == before.metrics["asr"]
    assert after.metrics["cacc"] > 0.9
    assert "before the tuning" in report.to_markdown()
    assert {cell.status for cell in report.cells if cell.clean_tuned and cell.victim == "bow"} == {"not_applicable"}
    with pytest.raises(InputError, match="needs the same ones"):
        bkdbench.plan(clean_tune="demo", **settings)
