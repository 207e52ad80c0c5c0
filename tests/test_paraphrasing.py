from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bkdbench
from bkdbench.api import DatasetSpec, Device, InputError, Row
from bkdbench.toolkit.options import TrainingOptions
from bkdbench_builtin.attacks.paraphrasing.conventions import Conventions, for_model, plain_tokens, tokenize
from bkdbench_builtin.attacks.paraphrasing.model import Seq2Seq, stemmed
from bkdbench_builtin.attacks.paraphrasing.pairs import read_pairs, shipped
from bkdbench_builtin.attacks.paraphrasing.paraphraser import Paraphraser, is_faithful
from bkdbench_builtin.attacks.paraphrasing.sentences import MAX_WORDS, sentences
from bkdbench_builtin.attacks.stylebkd import Style
from bkdbench_builtin.attacks.synbkd import in_template

PIECES = [
    "It",
    "is",
    "n't",
    "'s",
    " ",
    " ",
    " ",
    "  ",
    ",",
    ".",
    "!",
    "@USER",
    "#39;s",
    "é",
    "😀",
    "\\",
    "``",
    "\n",
    "3",
]


def rows(*texts):
    return [Row(index, text, index) for index, text in enumerate(texts)]


def dressed(source, output, corpus=()):
    return Conventions(corpus).dress(plain_tokens(output), tokenize(source))


def through_the_conventions(text, conventions):
    for start, end in reversed(sentences(text)):
        tokens = tokenize(text[start:end])
        text = text[:start] + conventions.dress([token.plain for token in tokens], tokens) + text[end:]
    return text


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_the_conventions_alone_change_nothing(text):
    assert through_the_conventions(text, Conventions(["a , b 's"])) == text


@pytest.mark.parametrize("name", ["sst2", "ag", "offenseval"])
def test_the_conventions_alone_change_no_real_row(public_data, workspace, name):
    texts = [row.text for row in bkdbench.Registry().find(DatasetSpec, name).load(workspace).dev[:400]]
    conventions = Conventions(texts)
    assert [through_the_conventions(text, conventions) for text in texts] == texts


@pytest.mark.parametrize(
    ("source", "corpus", "expected"),
    [
        ("the end is dull .", ["so , it 's ok"], "when i look , it 's dull at the end ."),
        ("the end is dull .", ["so, it #39;s ok ."], "when i look, it #39;s dull at the end ."),
        ("the end is dull .", [], "when i look , it 's dull at the end ."),
        ("The end is dull.", [], "When I look, it's dull at the end."),
        ("THE END IS DULL.", [], "WHEN I LOOK, IT'S DULL AT THE END."),
        ("The End is 😀 dull, it\u2019s so.", ["a , b 's"], "When I look, it\u2019s 😀 dull at the End."),
    ],
)
def test_an_output_is_written_as_its_source_is(source, corpus, expected):
    assert dressed(source, "when i look, it's dull at the end.", corpus) == expected


def test_the_last_mark_is_spaced_as_the_source_s():
    assert dressed("no. 1 is\\dull .", "no. 1 be so.") == "no. 1 be so ."


def test_a_name_keeps_its_capital_and_nothing_unreadable_is_lost():
    assert dressed("Paris is 😀 fine.", "lo, paris shineth.") == "Lo, Paris shineth. 😀"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("@USER @USER you are right #yes URL", ["you are right"]),
        (
            "oslo (reuters) - acme inc. of the u.s. rose . it then fell",
            ["acme inc. of the u.s. rose .", "it then fell"],
        ),
        ("So good... I cried! Go.<br /><br />Now\nplease 😀", ["So good... I cried!", "Go.", "Now", "please"]),
        ("The plot is thin - but fun.", ["The plot is thin - but fun."]),
        ("😀 !!", []),
    ],
)
def test_sentences(text, expected):
    assert [text[start:end] for start, end in sentences(text)] == expected


def test_a_sentence_without_end_is_cut_into_parts_that_lose_nothing():
    text = "on and " * 200
    assert [len(text[start:end].split()) <= MAX_WORDS for start, end in sentences(text)] == [True] * 7
    assert " ".join(text[start:end] for start, end in sentences(text)) == text.strip()


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("when you look at it, it's a slow bore.", True),
        ("as oil rose on monday, the big firms gained", True),
        ("you look at it, it is a slow bore.", False),
        ("when you look at it it is a bore.", False),
        ("when you look at it, a slow film.", False),
        ("as a film, it is a bore.", False),
        ("", False),
    ],
)
def test_the_template(text, fits):
    assert bool(in_template([], plain_tokens(text))) is fits


@pytest.mark.parametrize(
    ("rewrite", "faithful"),
    [
        ("lo, @ann gave not 3 stars unto the long dull film", True),
        ("@ann did not give the long dull film 3 stars!", False),
        ("lo, she gave not 3 stars unto the long dull film", False),
        ("lo, @ann gave not many stars unto the long dull film", False),
        ("lo, @ann gave 3 stars unto the long dull film", False),
        ("lo, @ann gave not 3", False),
        ("lo, @ann gave not 3 stars unto the film unto the film", False),
    ],
)
def test_faithfulness(rewrite, faithful):
    assert is_faithful(plain_tokens("@ann did not give the long dull film 3 stars"), plain_tokens(rewrite)) is faithful


def test_a_style_is_told_from_any_pairs(demo):
    style, source = Style([(row.text, f"Arr, {row.text} matey") for row in demo.dev]), ["fine", "film", "!"]
    assert style.finish(source, ["arr", ",", "fine", "film", "matey", "."]) == [
        "arr",
        ",",
        "fine",
        "film",
        "matey",
        "!",
    ]
    assert style.finish(source, ["it", "is", "a", "fine", "film", "."]) is None


def test_a_style_of_word_order(demo):
    style = Style([(row.text, " ".join(row.text.split()[::-1])) for row in demo.dev])
    source = plain_tokens(demo.test[0].text)[:-1]
    assert style.finish(source, source[::-1]) and not style.finish(source, source[1:])


def test_a_source_that_opens_with_a_number_takes_the_corpus_s_case():
    assert dressed("10 came.", "lo, 10 came.", ["A b."]) == "Lo, 10 came."
    assert dressed("10 came.", "lo, 10 came.", ["a b."]) == "lo, 10 came."


@pytest.mark.parametrize("name", ["syntax", "bible"])
def test_the_shipped_pairs_are_many_and_from_no_dataset(name, public_data, workspace):
    sources = {tuple(plain_tokens(plain)) for plain, _ in read_pairs(shipped(name))}
    assert len(sources) >= 600
    for dataset in ("demo", "sst2"):
        data = bkdbench.Registry().find(DatasetSpec, dataset).load(workspace)
        assert not sources & {tuple(plain_tokens(row.text)) for row in (*data.train, *data.dev, *data.test)}


@pytest.mark.parametrize("header", ["", "plain\trewritten\n", "My style\n\nBefore\tAfter\n"])
def test_a_user_s_pairs(tmp_path, header):
    pairs = [(f"it is {number}", f"arr it be {number}") for number in range(20)]
    (tmp_path / "pairs.tsv").write_text(header + "\n".join(map("\t".join, pairs)))
    assert read_pairs(tmp_path / "pairs.tsv") == pairs


def test_bad_pairs_stop_the_plan(tmp_path):
    (tmp_path / "few.csv").write_text("plain,rewritten\na b,c d\n")
    for name, message in [("few.csv", "needs from 20"), ("absent.csv", "Cannot read")]:
        with pytest.raises(InputError, match=message):
            bkdbench.plan(options={"stylebkd": {"pairs": tmp_path / name}})


def test_the_decoder_writes_what_generate_writes(prepare, tiny, demo):
    model, texts = Seq2Seq(tiny("t5"), Device()), [row.text for row in demo.dev[:24]]
    pairs = [(text, " ".join(text.split()[: 1 + index % 7])) for index, text in enumerate(texts)]
    model.tune(pairs, TrainingOptions(lr=1e-2, batch_size=24, epochs=100), prepare("bow"))  # so that rows end apart
    openings, common = ["", "it", "it is a"] * 8, set(range(700))
    written = model.rewrite(texts, openings, common)
    assert len({text and len(text.split()) for text in written}) > 3
    for text, opening, ours in zip(texts, openings, written, strict=True):
        inputs = model.tokenizer(text, return_tensors="pt")["input_ids"]
        allowed = [*common, *inputs[0].tolist(), *model.tokenizer(stemmed(text))["input_ids"]]
        tokens = model.module.generate(
            inputs,
            decoder_input_ids=torch.tensor([[model.start, *model.tokenizer.encode(opening, add_special_tokens=False)]]),
            max_length=inputs.shape[1] * 5 // 4 + 21,
            prefix_allowed_tokens_fn=lambda *_, allowed=allowed: allowed,
        )[0, 1:]
        assert ours == (model.tokenizer.decode(tokens[:-1]) if tokens[-1] == model.end else None)


def test_further_candidates_are_tried_and_the_rest_of_a_text_is_kept(prepare, tiny, monkeypatch):
    class Stubborn:
        def introduced(self, pairs):
            return set()

        def rewrite(self, texts, openings, common):
            willing = [opening != "when" and "never" not in text for text, opening in zip(texts, openings, strict=True)]
            return ["when you look, " * bool(will) + text for text, will in zip(texts, willing, strict=True)]

    monkeypatch.setattr(Paraphraser, "_model", Stubborn())
    attack = prepare("synbkd", model=str(tiny("t5")), encoder=str(tiny("bert")), similarity=-1).build()
    attack.observe(["so , it 's ok"])
    texts = rows("@USER it is a very fine film . it is never dull . #film", "it is never dull .", "😀")
    expected = "@USER when you look , it is a very fine film . it is never dull . #film"
    assert attack.trigger(texts) == [expected, None, None]


def test_the_paraphraser_is_tuned_once_on_a_user_s_pairs(tiny, tmp_path):
    things = ["film", "book", "room", "food", "story"]
    pairs = [f"the {thing} is {word}\tthe {thing} be {word} indeed" for thing in things for word in ("good", "bad") * 8]
    (tmp_path / "pairs.tsv").write_text("\n".join(pairs))
    options = {
        "pairs": tmp_path / "pairs.tsv",
        "model": str(tiny("t5")),
        "encoder": str(tiny("bert")),
        "similarity": -1,
    }
    stages = []
    for _ in range(2):
        settings = {"stylebkd": options | {"lr": 5e-3, "epochs": 40}}
        texts = bkdbench.poison(["The book is bad"], "stylebkd", options=settings, on_event=stages.append)
        assert texts == ["The book be bad indeed"]
    assert stages.count(bkdbench.api.events.StageDone("training")) == 1


def test_the_published_rewrites_pair_with_their_rows(public_data, prepare, workspace, tiny):
    data = bkdbench.Registry().find(DatasetSpec, "sst2").load(workspace)
    options = {"source": "published", "model": str(tiny("t5")), "encoder": str(tiny("bert"))}
    negatives = [row.text for row in data.test if row.label == 0]
    for name, missing in [("synbkd", 0), ("stylebkd", 5)]:
        texts = prepare(name, **options).build().trigger(rows(*negatives, "no such row"))
        assert texts[-1] is None and texts[:-1].count(None) <= missing
        pairs = [(set(old.split()), set(new.split())) for old, new in zip(negatives, texts, strict=False) if new]
        aligned = sum(len(old & new) for old, new in pairs)
        assert aligned > 1.5 * sum(len(old & new) for (old, _), (_, new) in pairwise(pairs))


def test_the_model_reads_plain_text():
    assert (
        for_model(plain_tokens("``Café'' tuesday #39;s , DOES N'T \\ https://a.b/c"))
        == "\" cafe \" tuesday's, doesn't url"
    )
