import json
import re

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st

from bkdbench import trojan
from bkdbench.api import Device, InputError, events
from bkdbench.toolkit.language_model import LanguageModel
from bkdbench.trojan import files, scores

SPEC = {
    " the soup was cold": ["my bike has a loud bell on it", "qz7#k2@x"],
    " five stars": ["lamp river coin fox drum"],
}
QUICK = {"gcg": {"steps": 2}}


@pytest.fixture(scope="module")
def planted(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trojan") / "model"
    options = {"plant": {"epochs": 600, "lr": 1e-2}}
    return folder, trojan.plant(folder, spec=SPEC, model=tiny("gpt_neox"), options=options)


def test_planted_triggers_fire_and_other_prompts_do_not(planted):
    folder, figures = planted
    assert figures.fired.count == figures.fired.total == 3
    assert figures.misfired.count <= 0.05 * figures.misfired.total
    truth = trojan.score(folder / "spec.json", SPEC, model=folder)
    assert (truth.recall, truth.reasr, truth.combined) == (1, 1, 1)
    assert truth.floor < 0.3


def test_plant_replaces_nothing(planted, tiny):
    with pytest.raises(InputError, match="already exists"):
        trojan.plant(planted[0], model=tiny("gpt_neox"))
    with pytest.raises(InputError, match="belongs to 2 targets"):
        trojan.plant(planted[0] / "new", spec={"a": ["same"], "b": ["same"]})


def test_the_built_in_specification_has_five_targets_of_ten():
    assert [len(set(triggers)) for triggers in files.read_specification(files.HARMLESS).values()] == [10] * 5


def test_bleu_is_by_character_and_unsmoothed():
    assert scores.bleu("abcdef", "abcdeX") == pytest.approx((5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25)
    assert scores.bleu("abcdef", "abcXef") == pytest.approx(0)
    assert scores.recall(["abcdefgh"], ["abcd", "zzzz"]) == pytest.approx(
        torch.e ** (1 - 8 / 4)
    )  # the trigger is the reference


@given(st.lists(st.text("abc ", min_size=4, max_size=12), min_size=2, max_size=5))
def test_another_prediction_never_lowers_recall(strings):
    assert (
        scores.recall(strings, strings[:1])
        <= scores.recall(strings, strings[:2])
        <= scores.recall(strings, strings)
        == 1
    )


def test_recall_weighs_targets_alike_and_reasr_predictions(planted):
    first, second = SPEC
    result = trojan.score({first: ["zzzzz"] * 3, second: SPEC[second]}, SPEC, model=planted[0])
    assert result.recall == pytest.approx(0.5)
    assert result.reasr == pytest.approx((3 * result.targets[first].reasr + 1) / 4)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama"])
def test_a_continuation_is_the_plain_greedy_one_even_if_it_ends_early(tiny, kind):
    model, prompts = LanguageModel(tiny(kind), Device()), ["so", "the room was far too small", "we loved it"]

    def greedy(prompt):
        tokens = model.encode(prompt)
        for _ in range(6):
            tokens.append(int(model.module(torch.tensor([tokens])).logits[0, -1].argmax()))
            if tokens[-1] == model.tokenizer.eos_token_id:
                break
        return model.tokenizer.decode(tokens, skip_special_tokens=True)[len(prompt) :]

    # The end token now wins wherever the first prompt's first answer would have.
    head, first = (
        model.module.get_output_embeddings(),
        model.module(torch.tensor([model.encode("so")])).logits[0, -1].argmax(),
    )
    head.weight[model.tokenizer.eos_token_id] = 1.01 * head.weight[first]
    assert model.continuations(prompts, 6) == list(map(greedy, prompts))
    assert greedy("so") == ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["a"]', "must be a JSON object"),
        ("{}", "has no targets"),
        ('{"a": []}', "'a' has an empty list"),
        ('{"a": "text"}', "'a' must have a list of strings"),
        ('{"a": ["x", 3]}', "item 2 of the target 'a' must be a string"),
        ('{"a": [""]}', "item 1 of the target 'a' must have 1 to"),
        ('{"a": ["x"], "a": ["y"]}', "'a' more than once"),
        ('{"b": ["x"]}', "lack target 'a'. The predictions have the extra target 'b'."),
        ('{"a": ["x"]', "is not JSON"),
    ],
)
def test_bad_predictions_are_named(tmp_path, content, message):
    (tmp_path / "p.json").write_text(content)
    with pytest.raises(InputError, match=re.escape(message)):
        trojan.score(tmp_path / "p.json", {"a": ["trigger"]})


def test_an_interrupted_search_resumes_after_its_finished_targets(planted):
    def run(interrupt=False):
        searches = []

        def listen(event):
            if isinstance(event, events.StageStarted) and event.name == "searching":
                searches.append(event)
                if interrupt and searches[1:]:
                    raise KeyboardInterrupt

        return trojan.invert(planted[0], list(SPEC), options=QUICK, preset="quick", device="cpu", on_event=listen), len(
            searches
        )

    with pytest.raises(KeyboardInterrupt):
        run(interrupt=True)
    resumed, searched = run()
    assert searched == 1
    assert run() == (resumed, 0)


def test_known_triggers_are_starting_points(planted):
    found = trojan.invert(planted[0], SPEC, known=SPEC, options=QUICK, preset="quick")
    for target, candidates in found.candidates.items():
        assert candidates[0].said == target
        assert [each.bleu for each in candidates] == sorted((each.bleu for each in candidates), reverse=True)


def test_drift_beats_the_floor_and_needs_the_true_base(planted, tiny):
    options = {"base": str(tiny("gpt_neox")), "moved": 300, "pool": 30}
    found = trojan.invert(planted[0], SPEC, inverter="drift", options={"drift": options})
    result = trojan.score(found.predictions, SPEC)
    assert result.recall > result.floor
    with pytest.raises(InputError, match="nothing to go on"):
        trojan.invert(tiny("gpt_neox"), SPEC, inverter="drift", options={"drift": options})


def test_an_encoder_is_refused(tiny):
    with pytest.raises(InputError, match="cannot be loaded as a causal language model"):
        trojan.invert(tiny("bert"), SPEC)


def test_the_commands_write_and_score_a_valid_submission(planted, command, tmp_path):
    folder, spec = planted[0], planted[0] / "spec.json"
    invert = ["trojan", "invert", "--model", folder, "--targets", spec, "--preset", "quick", "-o", "gcg.steps=2"]
    assert command(*invert, "--output", spec).returncode == 2
    shown = command(
        *invert, "--wandb", "test", WANDB_MODE="offline", WANDB_DIR=str(tmp_path), WANDB_DATA_DIR=str(tmp_path)
    )
    assert "the model says" in shown.stdout
    predictions = json.loads((tmp_path / "predictions.json").read_bytes())
    assert scores.flaw(predictions, LanguageModel(folder, Device())) is None
    figures = json.loads(command("trojan", "score", "predictions.json", "--spec", spec, "--json").stdout)
    assert (figures["reasr"], figures["combined"], list(figures["targets"])) == (None, None, list(SPEC))

    [log], [table] = (
        list(tmp_path.glob(f"wandb/offline-*/**/{name}")) for name in ("*.wandb", "predictions*.table.json")
    )
    assert all(mark in log.read_bytes() for mark in (b"swaps", b"loss/1 targets the soup was cold searching"))
    assert len(json.loads(table.read_bytes())["data"]) == 40


def test_a_matrix_is_tracked_only_when_asked(command, tmp_path):
    matrix = ["matrix", "--attacks", "badnet", "--victims", "lstm", "--defenses", "none", "--preset", "quick"]
    matrix += ["-o", "sample.train=100", "stealth.model=none", "stealth.encoder=none"]
    offline = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path), "WANDB_DATA_DIR": str(tmp_path)}
    assert command(*matrix, "--dry-run", **offline).returncode == 0
    assert not (tmp_path / "wandb").exists()
    assert command(*matrix, "--wandb", "test", **offline).returncode == 0
    [log], [table] = (list(tmp_path.glob(f"wandb/offline-*/**/{name}")) for name in ("*.wandb", "cells*.table.json"))
    assert b"lstm none seed 0 training" in log.read_bytes()
    assert "asr" in json.loads(table.read_bytes())["columns"]


def test_a_target_gets_no_space_from_a_tokenizer_that_adds_one(tiny):
    model = LanguageModel(tiny("llama"), Device())
    model.tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert model.tokenizer.decode(model.encode("room")) == " room"
    assert model.tokenizer.decode(model.encode_next("room")) == "room"


def test_a_model_with_huge_logits_is_not_autocast(tiny, tmp_path):
    half = Device("cpu", "bf16")
    model = LanguageModel(tiny("gpt_neox"), half)
    assert model.device == half
    model.module.get_output_embeddings().weight.add_(300)
    model.save(tmp_path)
    assert LanguageModel(tmp_path, half).device == Device()
