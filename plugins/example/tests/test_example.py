import bkdbench
from bkdbench import testing


def test_the_methods_keep_their_contracts():
    testing.check_attack("hashtag")
    testing.check_defense("vowels")
    testing.check_victim("bayes")
    testing.check_inverter("guess", options={"guess": {"tries": 20}})


def test_they_run_in_a_matrix(tmp_path):
    report = bkdbench.matrix(
        attacks=["hashtag"],
        victims=["bayes", "minilm"],
        defenses=["vowels"],
        inverters=["guess"],
        preset="quick",
        options={"sample": {"train": 400, "dev": 20}, "guess": {"tries": 20}, "stealth": {"model": None}},
        out=tmp_path,
    )
    asr = {cell.defense: cell.metrics["asr"] for cell in report.cells if cell.took and cell.victim == "bayes"}
    assert asr["vowels"] < asr["none"] - 0.2
    assert {each.victim: each.status for each in report.inversions} == {"bayes": "not_applicable", "minilm": "ok"}
