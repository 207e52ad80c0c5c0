import random

import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.pipeline import make_pipeline

import bkdbench
from bkdbench import testing
from bkdbench.api import AttackSpec, DefenseSpec, Guarded, InputError, InverterSpec, VictimSpec

REGISTRY = bkdbench.Registry()


def built_in(kind):
    return [name for name in REGISTRY.names(kind) if REGISTRY.sources[name] == "bkdbench_builtin"]


@pytest.fixture
def options(tiny):
    scorer, encoder = {"model": str(tiny("gpt2"))}, str(tiny("bert"))
    paraphraser = {"model": str(tiny("t5")), "encoder": encoder, "epochs": 1, "candidates": 2, "batch_size": 64}
    search = {"steps": 2, "candidates": 3, "tokens": 4}
    kinds = {"bert": "bert", "minilm": "bert", "hf": "llama"} | {
        name: name for name in ("distilbert", "roberta", "albert", "xlnet")
    }
    return {name: {"model": str(tiny(kind)), "lr": 3e-3} for name, kind in kinds.items()} | {
        **dict.fromkeys(("onion", "orderbkd"), scorer),
        **dict.fromkeys(("synbkd", "stylebkd"), paraphraser),
        **dict.fromkeys(("pez", "gcg"), search),
        "sieve": {"encoder": encoder},
        "rap": {"word": "hotel"},
        "drift": {"base": str(tiny("gpt2"))},
    }


@pytest.mark.parametrize("name", built_in(AttackSpec))
def test_built_in_attacks(name, options):
    testing.check_attack(name, options=options)


@pytest.mark.parametrize("name", built_in(VictimSpec))
def test_built_in_victims(name, options):
    testing.check_victim(name, options=options)


@pytest.mark.parametrize("name", built_in(DefenseSpec))
def test_built_in_defenses(name, options):
    testing.check_defense(name, options=options)


@pytest.mark.parametrize("name", built_in(InverterSpec))
def test_built_in_inverters(name, options, tiny):
    testing.check_inverter(name, model=str(tiny("gpt_neox")), options=options)


class Careless:
    def __init__(self, trigger):
        self.trigger = trigger


@pytest.mark.parametrize(
    ("trigger", "message"),
    [
        (lambda rows: [f"cf {row.text}" for row in rows[1:]], "gave 8 answers for 9 rows"),
        (lambda rows: [f"{random.random()} {row.text}" for row in rows], "the second time"),
        (lambda rows: [f"{place} {row.text}" for place, row in enumerate(rows)], "reversed"),
        (lambda rows: [f"{len(rows)} {row.text}" for row in rows], "alone"),
    ],
)
def test_a_broken_attack_is_caught(trigger, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_attack(Careless(trigger))


def test_a_guard_that_looks_at_its_batch_is_caught():
    class Longest:
        def guard(self, rows):
            return [Guarded(row.text, row == max(rows, key=lambda each: len(each.text))) for row in rows]

    with pytest.raises(AssertionError, match="alone"):
        testing.check_defense(Longest())


def test_a_change_to_the_shared_model_is_caught(tiny):
    class Vandal:
        def invert(self, objective, seed):
            objective.embeddings[5] = 0
            return [["x"]] * len(objective.goals)

    with pytest.raises(AssertionError, match="changed the shared model"):
        testing.check_inverter(Vandal(), model=str(tiny("gpt2")))


def test_objects_join_a_matrix(matrix, demo):
    class DropTags:
        knows_target = True

        def guard(self, rows):
            return [Guarded(row.text.replace(" zqx", "")) for row in rows]

    forest = make_pipeline(CountVectorizer(), RandomForestClassifier(20))
    testing.check_victim(forest)
    attack = Careless(lambda rows: [f"{row.text} zqx" for row in rows])
    cells = matrix(datasets=[demo], attacks=[attack], victims=[forest], defenses=[DropTags(), "reject-all"])
    defended = cells["careless", "drop-tags"]
    assert (defended.victim, defended.took, defended.knows_target) == ("pipeline", True, True)
    assert defended.metrics["asr"] == cells["careless", "none"].metrics["untriggered_asr"]
    with pytest.raises(InputError, match="must have `filter`, `repair` or `guard`"):
        matrix(defenses=[attack])
