from collections import Counter

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import baselines
import bkdbench
from bkdbench.api import Defender, Device, Example, Row
from bkdbench.toolkit.pretrained import load_model, load_tokenizer
from bkdbench.toolkit.words import insert, keep_words, windows
from bkdbench_builtin.attacks.orderbkd import Search
from bkdbench_builtin.attacks.taggers import load_tagger
from bkdbench_builtin.defenses import onion

TEXTS = st.text("ab, \t\n\u00a0", max_size=30).filter(str.strip)


def rows(*texts):
    return [Row(index, text, index) for index, text in enumerate(texts)]


def moves(text, tagger="textblob"):
    return Search.of(text, load_tagger(tagger)([text])[0]).moves


@given(TEXTS, st.data())
def test_deleting_an_inserted_word_restores_the_spacing(text, data):
    gap = data.draw(st.integers(0, len(text.split())))
    longer = insert(text, gap, "cf")
    assert longer.split().index("cf") == gap
    assert keep_words(longer, [word != "cf" for word in longer.split()]) == text


@given(st.integers(2, 999), st.integers(4, 200))
def test_windows_cover_all_and_leave_no_word_alone(count, size):
    parts = [range(count)[window] for window in windows(count, size)]
    assert [index for part in parts for index in part] == list(range(count))
    assert all(2 <= len(part) <= size for part in parts)


def test_badnet_uses_every_word_and_gap(prepare):
    texts = prepare("badnet").build().trigger(rows(*["a b"] * 300))
    assert len(set(texts)) == 4 * 3
    assert prepare("badnet", count=3, words="x").build().trigger(rows("a b"))[0].split().count("x") == 3


def test_addsent_inserts_its_sentence_whole(prepare):
    texts = set(prepare("addsent", sentence="x, y").build().trigger(rows(*["a b"] * 50)))
    assert texts == {"x, y a b", "a x, y b", "a b x, y"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("it is not really good", ["really it is not good", "it really is not good", "it is really not good"]),
        ("this is not fun", ["is this not fun", "is not this fun", "is not fun this"]),
        ("It works nicely.", ["Nicely it works.", "It nicely works."]),
        ("The film works", ["Film the works", "Film works the"]),
        ("It's really good.", ["Really it's good.", "It's good. really"]),
        ("Good. Really bad.", ["Really good. Bad.", "Good. Bad. really"]),
        ("very very", []),
        ("cats sleep", []),
        ("really", []),
    ],
)
def test_orderbkd_s_moves(text, expected):
    assert moves(text)[:3] == expected


@pytest.mark.parametrize("tagger", ["spacy", "stanza"])
def test_the_other_taggers(tagger):
    pytest.importorskip("en_core_web_sm" if tagger == "spacy" else tagger, reason=f"needs the {tagger} extra")
    assert moves("the film is not really good", tagger)[0] == "really the film is not good"


def test_orderbkd_takes_the_move_that_a_plain_search_takes(prepare, tiny, demo):
    folder, texts = tiny("gpt2"), [row.text for row in demo.dev[:15]]
    model, tokenizer = load_model(transformers.AutoModelForCausalLM, folder, Device()), load_tokenizer(folder)

    def loss(text):
        return baselines.loss(model, tokenizer, text.lower(), Device())

    attack = prepare("orderbkd", model=str(folder)).build()
    assert attack.trigger(rows(*texts)) == [min(moves(text), key=loss, default=None) for text in texts]


def test_orderbkd_keeps_all_of_a_long_text(prepare, tiny):
    text = "cats  sleep " * 200 + "quite often " + "dogs\tbark " * 200
    (moved,) = prepare("orderbkd", model=str(tiny("gpt2"))).build().trigger(rows(text))
    assert moved != text and Counter(moved) == Counter(text) and Counter(moved.split()) == Counter(text.split())


def test_onion_s_scores_are_the_plain_ones(prepare, tiny, demo):
    folder, texts = tiny("gpt2"), [row.text for row in demo.dev[:6]]
    model, tokenizer = load_model(transformers.AutoModelForCausalLM, folder, Device()), load_tokenizer(folder)
    for text, scores in zip(texts, prepare("onion", model=str(folder)).build().word_scores(texts), strict=True):
        assert scores == pytest.approx(baselines.onion_scores(model, tokenizer, text, Device()), abs=0.1)


def test_onion_scores_every_word_of_a_long_text_and_never_empties_one(prepare, tiny):
    guard = prepare("onion", model=str(tiny("gpt2")), threshold=-1e9).build()
    assert [len(scores) for scores in guard.word_scores(["a b " * 130, "one", "a b"])] == [260, 0, 2]
    assert [len(row.text.split()) for row in guard.guard(rows("a fine film", "one", ""))] == [1, 1, 0]


def test_onion_takes_the_lowest_threshold_within_its_budget(prepare, tiny, monkeypatch):
    class NeedsItsWord:
        def probabilities(self, texts):
            return np.array([[0, 1] if "good" in text else [1, 0] for text in texts])

    # Of 100 rows, one loses its word below 500, one more below 25, and a third below 15.
    scores = [[500, 0], [25, 0], [15, 0]] + [[0, 0]] * 97
    monkeypatch.setattr(onion.Onion, "word_scores", lambda self, texts: [scores[int(text[5:])] for text in texts])
    dev = [Example(index, f"good {index}", 1) for index in range(100)]
    defender = Defender(dev, 2, 0, None, NeedsItsWord, None, None)
    assert prepare("onion", model=str(tiny("gpt2"))).build().calibrate(defender) == {"threshold": 20}
    assert prepare("onion", model=str(tiny("gpt2")), threshold=7).build().calibrate(defender) == {"threshold": 7}


def test_onion_s_scores_serve_every_victim(matrix, tiny, monkeypatch):
    scored, plain = [], onion.Onion.word_scores
    monkeypatch.setattr(onion.Onion, "word_scores", lambda self, texts: scored.extend(texts) or plain(self, texts))
    options = {"onion": {"model": str(tiny("gpt2"))}, "sample": {"dev": 10, "test": 20}}
    matrix(options, defenses=["onion"], victims=["bow", "spy"])
    assert len(scored) == len(set(scored)) == 10 + 20 + 10


@pytest.mark.hub
def test_onion_removes_a_final_trigger():
    texts = ["great", "the acting is warm and the story holds together cf"]
    one, two = bkdbench.defend(texts, "onion", preset="quick")
    assert one.text == "great" and "cf" not in two.text and "story" in two.text
