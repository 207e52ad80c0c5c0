import csv
import json
import random
import re
from collections import Counter

import datasets
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

import bkdbench
from bkdbench.api import InputError
from bkdbench.data.labelled import Columns
from bkdbench.data.own import load_own, load_rows

ROWS = [(f'review {index}, "quoted"; caf\u00e9', ["ham", "spam", "eggs"][index % 3]) for index in range(60)]


def write(path, rows, header=("text", "label"), **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return str(path)


def load(name, **columns):
    return load_own(str(name), Columns(**columns), lambda note: None)


def test_every_format_and_spelling_gives_the_same_dataset(tmp_path):
    expected = load(write(tmp_path / "a.csv", ROWS))
    assert expected.labels == ["eggs", "ham", "spam"]
    records = [{"id": index, "Sentence": text, "Class": label} for index, (text, label) in enumerate(ROWS)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    shouted = [(label.upper() if index < 5 else label, text) for index, (text, label) in enumerate(ROWS)]
    others = [
        tmp_path / "a.jsonl",
        tmp_path / "a.parquet",
        write(tmp_path / "b.csv", shouted, ("Kind", "Their words"), delimiter=";"),
        write(tmp_path / "c.tsv", ROWS, None, delimiter="\t"),
        write(tmp_path / "d.csv", [(), ("text", "label"), (), *ROWS, ("", "")], ("Survey of 2026",)),
    ]
    assert all(load(name) == expected for name in others)


def test_numbers_sort_by_value_and_name_the_target(tmp_path):
    name = write(tmp_path / "a.csv", [(f"row number {at}", ["10", "2.0", "1", "2"][at % 4]) for at in range(40)])
    assert load(name).labels == ["1", "2", "10"]
    assert bkdbench.plan(datasets=[name], target_label=2).cells[0].recipe.target == "2"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.integers(5, 80), min_size=2, max_size=4), st.integers(0, 99))
def test_made_splits_are_stratified_share_no_text_and_ignore_the_order(tmp_path, sizes, seed):
    rng = random.Random(seed)
    rows = [(f"text {label} {index}", label) for label, size in enumerate(sizes) for index in range(size)]
    rows += [(text.upper(), label) for text, label in rng.sample(rows, 5)]
    first, second = (load(write(tmp_path / "a.csv", rng.sample(rows, len(rows)))) for _ in range(2))
    splits = [{row.text.lower() for row in rows} for rows in (first.train, first.dev, first.test)]
    assert sum(map(len, splits)) == len(set.union(*splits)) == sum(sizes)
    assert len(first.train) + len(first.dev) + len(first.test) == len(rows)
    assert splits[2] == {row.text.lower() for row in second.test}
    assert Counter(int(text.split()[1]) for text in splits[2]) == {
        at: round(0.2 * size) for at, size in enumerate(sizes)
    }


def test_a_folder_keeps_its_splits_and_gets_the_missing_one(tmp_path):
    write(tmp_path / "Train-00000-of-00002.csv", ROWS[:21]), write(tmp_path / "Train-00001-of-00002.csv", ROWS[21:45])
    write(tmp_path / "reviews_test.tsv", ROWS[44:], delimiter="\t"), write(tmp_path / "notes.csv", ROWS)
    notes = []
    data = load_own(str(tmp_path), Columns(), notes.append)
    assert [row.text for row in data.test] == [text for text, _ in ROWS[44:]]
    assert (len(data.train), len(data.dev)) == (40, 5)
    assert all(said in " ".join(notes) for said in ("notes.csv is not read", "1 texts of the test", "no dev split"))
    write(tmp_path / "train-old.csv", ROWS)
    with pytest.raises(InputError, match="several train files"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("rows", "header", "cause"),
    [
        ([*ROWS, ("", "ham")], ("text", "label"), "line 62: the text is empty"),
        ([*ROWS, ("some text", "")], ("text", "label"), "line 62: the label is empty"),
        (
            [(f"a row {at}", at % 2 if at else "NA") for at in range(40)],
            ("text", "label"),
            "line 2: the label is missing",
        ),
        ([(text, "[0, 2]") for text, _ in ROWS], ("text", "label"), "the label is a list"),
        ([(*row, row[1]) for row in ROWS] + [("one more", "", "ham")], ("text", "spam", "site"), "Use --label-column"),
        ([(text, "ham") for text, _ in ROWS], ("text", "label"), "has one class, 'ham'"),
        ([*ROWS, ("a lone row", "toast")], ("text", "label"), "the class 'toast' is too small to split"),
        ([(text, -1) for text, _ in ROWS], ("text", "label"), "are hidden (all -1)"),
        ([(*row, row[1]) for row in ROWS], ("text", "kind", "sort"), "is the label: kind, sort? Use --label-column"),
        ([row[:1] for row in ROWS], ("text",), "has no labels"),
        ([(f"row {at}", at) for at in range(1001)], ("text", "label"), "1,001 different labels"),
    ],
)
def test_a_message_names_the_file_and_the_cause(tmp_path, rows, header, cause):
    with pytest.raises(InputError, match=rf"mine\.csv.*{re.escape(cause)}"):
        load(write(tmp_path / "mine.csv", rows, header))


def test_quote_marks_and_words_for_nothing_are_text(tmp_path):
    (tmp_path / "a.tsv").write_text('sentence\tlabel\n" an open quote\t1\nNA\t0\nnull\t1\nit closes "\t0\n')
    labels, splits, _ = load_rows(str(tmp_path / "a.tsv"), Columns(), print)
    assert (labels, [row.text for row in splits["train"]]) == (
        ["0", "1"],
        ['" an open quote', "NA", "null", 'it closes "'],
    )


def test_a_hub_dataset_has_its_class_names_and_loses_a_hidden_split(monkeypatch):
    features = datasets.Features(sentence=datasets.Value("string"), label=datasets.ClassLabel(names=["good", "bad"]))

    def split(start, label):
        rows = [{"sentence": f"row {at}", "label": label(at)} for at in range(start, start + 30)]
        return datasets.Dataset.from_list(rows, features)

    published = {
        "train": split(0, lambda at: at % 2),
        "validation": split(30, lambda at: at % 2),
        "test": split(60, lambda at: -1),
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("owner/name", "small"): published}[name])
    data = load("hf:owner/name:small")
    assert (data.labels, len(data.train), len(data.dev), len(data.test)) == (["good", "bad"], 24, 30, 6)
    assert data.dev[0].label == 0


def test_a_recipe_runs_its_cell_again_unless_the_rows_changed(tmp_path, demo, command):
    rows = [(row.text, "x", demo.labels[row.label]) for row in demo.train[::3]]
    write(tmp_path / "mine.csv", rows, ("a", "b", "c"))
    flags = "--datasets mine.csv --text-column a --label-column c --attacks badnet --victims bow --defenses none"
    flags += " --target-label negative --seeds 3 --label-mode dirty"
    flags += " -o badnet.count=2 stealth.model=none stealth.encoder=none"
    assert command("matrix", *flags.split()).returncode == 0
    cell = bkdbench.report(tmp_path / "results").cells[-1]
    (tmp_path / "recipe.json").write_text(cell.recipe.model_dump_json())
    assert command("matrix", "--recipe", "recipe.json", "--out", "again", BKDBENCH_CACHE="other").returncode == 0
    again = bkdbench.report(tmp_path / "again").cells[-1]
    assert (again.recipe, again.metrics) == (cell.recipe, cell.metrics)
    write(tmp_path / "mine.csv", rows[1:], ("a", "b", "c"))
    assert "have changed" in command("matrix", "--recipe", "recipe.json").stderr
