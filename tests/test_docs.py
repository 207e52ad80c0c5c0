import re
import shlex
import types
from pathlib import Path

import pytest
from typer.testing import CliRunner

import bkdbench
from bkdbench.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("commands.md", "python")[0], {})
    assert "demo / badnet at 0.2 / bow / none / seed 0 True" in capsys.readouterr().out


def test_the_example_suite_plans(tmp_path):
    (tmp_path / "suite.toml").write_text(blocks("commands.md", "toml")[0])
    assert len(bkdbench.plan(suite=tmp_path / "suite.toml").cells) == 3 * 3 * 2


def test_the_example_plugin_beats_badnet(matrix):
    plugin = types.ModuleType("drop_short")
    exec(blocks("plugins.md", "python")[0], vars(plugin))
    assert matrix(plugins=[plugin], defenses=["drop-short"])["badnet", "drop-short"].metrics["asr"] < 0.6


def test_every_matrix_command_plans(public_data, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = [line for page in PAGES for line in re.findall(r"^bkdbench (matrix.*)", page.read_text("utf-8"), re.M)]
    assert lines
    for line in lines:
        assert CliRunner().invoke(app, [*shlex.split(line, comments=True), "--dry-run"]).exit_code == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in [
                title.lower().replace(" ", "-") for title in re.findall(r"#+ (.*)", path.read_text("utf-8"))
            ]
