import io
import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

import bkdbench
from bkdbench.api import InputError
from bkdbench.cli.tables import print_report
from bkdbench.results.grid import figure, grids
from bkdbench.results.statistics import auroc, paired_difference, wilson
from bkdbench_builtin.attacks import badnet

SCORES = st.lists(st.integers(0, 5), min_size=1, max_size=20)


def shown(folder, width=80):
    console = Console(file=io.StringIO(), width=width)  # markup is on, so that only inert text passes
    print_report(bkdbench.report(folder), console)
    return console.file.getvalue()


@given(st.integers(0, 500), st.integers(0, 500))
def test_wilson_is_scipy_s(hits, misses):
    if hits + misses:
        interval, expected = wilson(hits, hits + misses), binomtest(hits, hits + misses).proportion_ci(method="wilson")
        assert (interval.low, interval.high) == pytest.approx(tuple(expected), abs=1e-9)


@given(SCORES, SCORES)
def test_auroc_is_scikit_learn_s(positives, negatives):
    expected = roc_auc_score([1] * len(positives) + [0] * len(negatives), positives + negatives)
    assert auroc(positives, negatives) == pytest.approx(expected)


@pytest.mark.parametrize(("gain", "loss"), [(0.1, 0.1), (0.3, 0.02)])
def test_the_paired_interval_covers_the_truth_95_times_in_100(gain, loss):
    rng, outcomes = random.Random(0), [(True, False), (False, True), (True, True)]
    samples = (rng.choices(outcomes, [gain, loss, 1 - gain - loss], k=100) for _ in range(2000))
    intervals = [paired_difference(*zip(*sample, strict=True)) for sample in samples]
    assert 0.93 < sum(interval.low <= gain - loss <= interval.high for interval in intervals) / 2000 < 0.98


def test_results_of_format_1_open_whole():
    folder = Path(__file__).parent / "results-format-1"
    stored = [json.loads(path.read_bytes()) for path in folder.glob("cells/*.json")]
    opened = [result.model_dump(mode="json", exclude_unset=True) for result in bkdbench.report(folder).results]
    assert len(stored) == len(opened) == 4 and all(record in opened for record in stored)


def test_a_folder_stands_alone_and_keeps_earlier_results(matrix, tmp_path):
    matrix()
    matrix({"badnet": {"count": 2}})
    matrix()
    shutil.rmtree(tmp_path / "cache")
    assert len(bkdbench.report(tmp_path / "out").cells) == len(list(tmp_path.glob("out/cells/*"))) == 3
    assert "badnet count=1" in shown(tmp_path / "out") and "badnet count=2" in shown(tmp_path / "out")


def test_seeds_are_averaged_and_protocols_kept_apart(matrix, tmp_path):
    matrix(seeds=[0, 1])
    matrix(label_mode="dirty")
    mixed, dirty = grids(bkdbench.report(tmp_path / "out").results)
    first, second = (result.cell.metrics["cacc"] for result in mixed.rows["badnet"]["none"])
    mean = figure(mixed.rows["badnet"]["none"], "cacc")
    assert (mean.value, mean.spread) == pytest.approx(((first + second) / 2, abs(first - second) / 2**0.5))
    assert figure(dirty.rows["badnet"]["none"], "cacc").interval.total == 200


def test_a_figure_of_fewer_seeds_and_a_changed_option_are_pointed_out(matrix, tmp_path):
    matrix({"spy": {"c": 3}, "badnet": {"count": 1}}, seeds=[0, 1])
    matrix({"spy": {"c": 3}}, defenses=["scrub"])
    table = shown(tmp_path / "out", 300)
    assert "badnet / scrub lacks seed 1" in table and "; spy.c=3.0. " in table and "count" not in table


def test_seeds_of_different_code_are_not_averaged(matrix, tmp_path, monkeypatch):
    matrix(seeds=[0])
    monkeypatch.setattr("bkdbench_builtin.attacks.badnet.SPEC", replace(badnet.SPEC, version="2"))
    matrix(seeds=[1])
    assert len(grids(bkdbench.report(tmp_path / "out").results)[0].rows) == 3


@pytest.mark.parametrize("width", [80, 120])
def test_the_table_fits_and_shows_every_state(matrix, tmp_path, width):
    matrix(attacks=["badnet", "addsent"], defenses=["scrub", "told", "deep", "loses-a-row"], poison_rates=[0, 0.2])
    table = shown(tmp_path / "out", width)
    assert max(map(len, table.splitlines())) <= width
    for expected in ("* badnet at 0% did not take", "n/a: 'deep' needs", "failed: 'loses-a-row'", "told is told"):
        assert expected in table
    assert "100 (96-100)" in next(line for line in table.splitlines() if line.startswith("addsent at 20%"))


def test_users_text_stays_text(matrix, tmp_path):
    matrix({"addsent": {"sentence": "[/b] :smile: \x1b[2J \u202e"}}, datasets=["four"], attacks=["addsent"])
    table = shown(tmp_path / "out", 200)
    assert "[/b] :smile: \\x1b[2J \\u202e" in table and "target \\x1b[31mred" in table and "\x1b" not in table


@pytest.mark.parametrize(
    ("content", "message"), [("{", "damaged"), ("[]", "damaged"), ('{"schema_version": 9}', "Upg")]
)
def test_unreadable_results_are_named(tmp_path, content, message):
    (tmp_path / "cells").mkdir()
    (tmp_path / "cells" / "x.json").write_text(content)
    with pytest.raises(InputError, match=rf"x\.json.*{message}"):
        bkdbench.report(tmp_path)
