import errno
import json
import os
import signal
import subprocess
import sys
import time

import pytest

import bkdbench
from bkdbench.api import AttackSpec, hookimpl
from bkdbench.engine import fingerprint
from bkdbench.engine.store import Store
from toys import CALLS

NO_STEALTH = ["-o", "stealth.model=none", "-o", "stealth.encoder=none"]


def figures(cells):
    return {key: (cell.metrics, cell.counts, cell.intervals) for key, cell in cells.items()}


def test_a_repeat_and_a_further_defense_train_nothing(matrix):
    first = matrix(defenses=["scrub"])
    CALLS.clear()
    assert figures(matrix(defenses=["scrub"])) == figures(first)
    assert not CALLS
    matrix(defenses=["scrub", "reject-all"])
    assert not CALLS["train"]


def test_a_changed_trigger_word_trains_its_victim_but_not_the_twin(matrix):
    matrix()
    matrix({"badnet": {"words": "cf,mn,bb,zz"}})
    assert len(CALLS["train"]) == 3


def test_a_factory_that_holds_values_is_never_served_old_results(matrix):
    def plugin(word):
        class Append:
            def __init__(self, options, context): ...

            def trigger(self, rows):
                return [f"{row.text} {word}" for row in rows]

        class Plugin:
            @hookimpl
            def bkdbench_attacks(self):
                return [AttackSpec(name="append", summary="", factory=Append)]

        return Plugin()

    for word in ("one", "zz"):
        matrix(plugins=[plugin(word)], attacks=["append"])
        assert sum(row.text.endswith(f" {word}") for row in CALLS["train"][-1][0]) == 120


PLUGIN = """
from bkdbench.api import AttackSpec, hookimpl

class Append:
    def __init__(self, options, context): ...

    def trigger(self, rows):
        from word import WORD
        return [f"{row.text} {WORD}" for row in rows]

@hookimpl
def bkdbench_attacks():
    return [AttackSpec(name="append", summary="", factory=Append)]
"""


def test_an_installed_plugin_runs_anew_when_a_module_that_it_imports_changes(command, tmp_path):
    info = tmp_path / "mine-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[bkdbench]\nmine = mine\nbroken = not_there\n")
    (tmp_path / "mine.py").write_text(PLUGIN)
    for word in ("zz", "qqq"):
        (tmp_path / "word.py").write_text(f"WORD = '{word}'")
        run = command("matrix", "--attacks", "append", "--victims", "bow", "--defenses", "none", *NO_STEALTH)
        assert run.returncode == 0, run.stderr
        assert f" {word}" in run.stdout
        assert "not_there failed to load" in run.stderr and "No file pins down" not in run.stderr


@pytest.mark.parametrize(("folder", "followed"), [("own", True), ("site-packages", False), ("dist-packages", False)])
def test_a_library_outside_the_environment_is_not_read_as_own_code(tmp_path, monkeypatch, folder, followed):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "imported.py").touch()
    (tmp_path / "importing.py").write_text("import imported")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / folder)
    digest = fingerprint.modules_digest.__wrapped__
    before = digest("importing")
    (tmp_path / folder / "imported.py").write_text("# edited")
    assert (digest("importing") != before) == followed


def test_damaged_entries_are_built_again():
    store = Store()
    folder = store.folder("train", 1, lambda path: (path / "weights").write_text("whole"))
    store.value("predict", 1, lambda: [1, 2])
    (folder / "weights").write_text("")
    next((store.root / "predict").iterdir()).write_text("[1,")
    assert (
        store.folder("train", 1, lambda path: (path / "weights").write_text("new")) / "weights"
    ).read_text() == "new"
    assert store.value("predict", 1, lambda: (3,)) == [3]


def test_prune_keeps_what_was_used_and_what_is_not_its_own(tmp_path):
    store = Store()
    for key in ("old", "used"):
        store.value("score", key, lambda: 1)
    for path in (store.root / "score").iterdir():
        os.utime(path, (0, 0))
    store.value("score", "used", lambda: 2)
    (tmp_path / "cache" / "notes.txt").write_text("mine")
    assert store.prune(30).entries == 1
    assert (store.value("score", "used", lambda: 2), store.value("score", "old", lambda: 2)) == (1, 2)
    assert store.prune(0).entries == 2 and store.usage() == {}
    assert (tmp_path / "cache" / "notes.txt").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_run_killed_in_training_ends_as_an_unbroken_one(command, tiny, tmp_path):
    arguments = ["matrix", "--preset", "quick", "--attacks", "badnet", "--victims", f"hf:{tiny('bert')}", *NO_STEALTH]
    arguments += ["-o", f"onion.model={tiny('gpt2')}", "-o", "hf.lr=3e-3", "-o", "sample.test=60", "sample.dev=30"]
    train = tmp_path / "cache" / "bkdbench-stages" / "train"
    with subprocess.Popen([sys.executable, "-m", "bkdbench", *arguments], cwd=tmp_path) as process:
        while not (any(train.glob("[!.]*")) and any((tmp_path / "results").glob("cells/*")) and any(train.glob(".*"))):
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    assert len(list(train.glob("[!.]*"))) == 1

    assert command(*arguments).returncode == 0
    assert command(*arguments, "--out", "unbroken", BKDBENCH_CACHE=str(tmp_path / "empty")).returncode == 0
    resumed, unbroken = (json.loads(bkdbench.report(tmp_path / out).to_json()) for out in ("results", "unbroken"))
    assert [cell | {"times": 0} for cell in resumed["cells"]] == [cell | {"times": 0} for cell in unbroken["cells"]]
    stored = [
        {path.parent.name: path.read_bytes() for path in (tmp_path / cache).glob("*/train/[!.]*/model.safetensors")}
        for cache in ("cache", "empty")
    ]
    assert len(stored[0]) == 2 and stored[0] == stored[1]


def test_a_file_system_without_locks_still_serves(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    assert [Store().value("score", "key", lambda value=value: value) for value in (1, 2)] == [1, 1]
