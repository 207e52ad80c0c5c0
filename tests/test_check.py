import json
from xml.etree import ElementTree

import pytest

import bkdbench
import toys
from bkdbench.api import Guarded, InputError


@pytest.fixture
def checked(matrix, tmp_path):
    """Checks a run with some change against a baseline that was made without it."""

    def run(edit=lambda cell: None, tolerances=None, **changes):
        for path in (tmp_path / "out" / "cells").iterdir():
            path.unlink()
        matrix(**{"defenses": ["scrub"]} | changes)
        edited = json.loads(baseline)
        for cell in edited["cells"]:
            edit(cell)
        (tmp_path / "baseline.json").write_text(json.dumps(edited))
        result = bkdbench.check(tmp_path / "out", tmp_path / "baseline.json", tolerances)
        return " ".join(problem for finding in result.findings for problem in finding.problems)

    matrix(defenses=["scrub"])
    baseline = bkdbench.report(tmp_path / "out").to_json()
    return run


def test_a_run_from_an_empty_store_passes(checked, monkeypatch, tmp_path):
    monkeypatch.setenv("BKDBENCH_CACHE", str(tmp_path / "empty"))
    assert checked(tolerances={"all": 0}) == ""


def test_each_kind_of_change_is_named(checked):
    assert checked(defenses=[]) == "missing missing"
    assert "another protocol: poison_rate was 0.2, and is 0.0" in checked(poison_rates=[0])
    assert "badnet.count was 1, and is 2" in checked(options={"badnet": {"count": 2}})
    assert "failed: 'loses-a-row' gave" in checked(defenses=["scrub", "loses-a-row"])


def test_a_sabotaged_defense_fails_and_so_does_an_attack_that_no_longer_takes(checked, monkeypatch, tmp_path):
    monkeypatch.setenv("BKDBENCH_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(toys.Scrub, "guard", lambda self, rows: [Guarded(row.text, score=0) for row in rows])
    assert "asr moved from" in checked()
    monkeypatch.setenv("BKDBENCH_CACHE", str(tmp_path / "emptier"))
    monkeypatch.setattr(
        "bkdbench_builtin.attacks.badnet.BadNet.trigger", lambda self, rows: [f"{row.text} !" for row in rows]
    )
    assert "no longer takes" in checked(tolerances={"all": 1})


def test_tolerances_can_be_set(checked):
    def nudge(cell):
        cell["metrics"]["cacc"] += 0.02

    assert checked(nudge) == ""
    assert "cacc moved" in checked(nudge, {"cacc": 0.01, "all": 1})
    with pytest.raises(InputError, match="Did you mean 'cacc'"):
        checked(nudge, {"acc": 0.01})


def test_an_option_that_the_baseline_s_release_lacked_is_no_other_protocol(checked):
    assert checked(lambda cell: cell["recipe"]["attack"]["options"].pop("count", None)) == ""


def test_the_command_exits_with_1_and_writes_its_files(checked, command, tmp_path):
    check = ["check", "out", "--baseline", "baseline.json", "--junit", "junit.xml", "--markdown", "check.md"]
    checked()
    assert command(*check).returncode == 0
    checked(defenses=[])
    result = command(*check)
    assert (result.returncode, "2 of 4 checks failed" in result.stdout) == (1, True)
    assert [each.get("message") for each in ElementTree.parse(tmp_path / "junit.xml").iter("failure")] == [
        "missing"
    ] * 2
    assert "scrub / seed 0 | missing |" in (tmp_path / "check.md").read_text()
    assert command("check", "out", "--baseline", "junit.xml").returncode == 2
