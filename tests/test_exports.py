import csv
import html
import io
import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import bkdbench
from bkdbench.results.escaping import for_latex, for_markdown, for_spreadsheet, visible
from bkdbench.results.folder import Report
from bkdbench.results.grid import grids
from bkdbench.results.leaderboard import highlighted
from bkdbench.results.ranking import rank_attacks, rank_defenses
from bkdbench.results.record import TriggerExample

AWKWARD = (
    '=1+1 </script><img src=x onerror="window.hit=1"> <a href="x">[/b]</a> :smile: \x1b[31m | `$_%\\input{x} {{7*7}}'
)
ODD_TEXT = st.text("ab1 _*`|\\<>[]():@#&;!-=.~$\n\x1b", max_size=14)


@pytest.fixture
def report(matrix, tmp_path):
    """Two seeds and two rates, in which every string that a user chooses is awkward."""

    def rename(result):
        text = re.sub('"(demo|positive|forget)"', lambda _: json.dumps(AWKWARD), result.model_dump_json())
        examples = [TriggerExample(text=AWKWARD, triggered=f"cf {AWKWARD}") for _ in result.examples]
        return type(result).model_validate_json(text).model_copy(update={"examples": examples})

    matrix(defenses=["scrub", "reject-all", "forget", "deep"], seeds=[0, 1], poison_rates=[0, 0.1, 0.2])
    return Report(list(map(rename, bkdbench.report(tmp_path / "out").results)))


def test_defenses_are_ranked_by_what_the_attacks_that_took_keep(report):
    [grid] = grids(report.results)
    ranks = {each.name: each for each in rank_defenses(grid)}
    assert ranks["scrub"].rank < ranks["none"].rank
    assert (ranks["reject-all"].worst, ranks["reject-all"].rank) == (0, None)
    assert ranks["deep"].why_unranked.startswith("incomplete")
    above = [
        sum(each.cell.metrics["asr"] - each.cell.metrics["control_asr"] for each in grid.rows[attack]["none"]) / 2
        for attack in ("badnet at 10%", "badnet at 20%")
    ]
    assert (ranks["none"].worst, ranks["none"].mean) == pytest.approx((max(above), sum(above) / 2))
    assert [(each.rank, each.why_unranked) for each in rank_attacks(grid)] == [(1, ""), (1, ""), (None, "did not take")]


def test_a_defense_that_lacks_a_seed_is_unranked(report):
    [grid] = grids(each for each in report.results if (each.cell.defense, each.cell.seed) != ("scrub", 1))
    assert next(each for each in rank_defenses(grid) if each.name == "scrub").rank is None


def test_csv_has_every_cell_and_no_formula(report):
    rows = list(csv.DictReader(io.StringIO(report.to_csv())))
    assert [row["cacc"] and float(row["cacc"]) for row in rows] == [
        cell.metrics.get("cacc", "") for cell in report.cells
    ]
    assert {row["dataset"] for row in rows} == {f"'{visible(AWKWARD)}"}
    assert (for_spreadsheet("-1"), for_spreadsheet(" @x;=y")) == ("-1", "' @x;'=y")


def test_markdown_and_latex_hold_no_markup_of_the_user_s(report):
    page = MarkdownIt().enable("table").render(report.to_markdown())
    assert set(re.findall(r"<(\w+)", page)) == {"h2", "table", "thead", "tbody", "tr", "th", "td", "p", "code"}
    latex = report.to_latex()
    assert all(part in latex for part in (r"\toprule", r"$\pm$", r"\textbackslash{}input\{x\}"))
    assert r"\input" not in latex
    assert "\x1b" not in page + latex


@given(ODD_TEXT)
def test_markdown_shows_any_text_as_it_is(text):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(for_markdown(text))
    assert html.unescape(re.sub("</?(p|code)>", "", page)).split() == visible(text).split()


@given(ODD_TEXT)
def test_latex_gets_no_command_of_the_user_s(text):
    assert not re.search(r"[\\$&#_~]", re.sub(r"\\[$&#_]|\\text[a-z]+\{\}", "", for_latex(text)))


def test_the_trigger_is_highlighted_even_late_in_a_long_text():
    assert highlighted(TriggerExample(text="a fine film", triggered="a cf fine film")) == [
        ("a", False),
        ("cf", True),
        ("fine film", False),
    ]
    long = " ".join(map(str, range(5000)))
    assert [words for words, new in highlighted(TriggerExample(text=long, triggered=f"{long} cf")) if new] == ["cf"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
@pytest.mark.parametrize("width", [1300, 380])
def test_the_leaderboard_works_offline_in_a_browser(report, tmp_path, width):
    from playwright.sync_api import sync_playwright

    (tmp_path / "board.html").write_text(report.to_html(), "utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(
            viewport={"width": width, "height": 800}
        )
        errors, requests = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: requests.append(request.url[:5]))
        page.goto((tmp_path / "board.html").as_uri())
        page.wait_for_selector(".heatmaplayer image")
        assert page.locator(".js-plotly-plot").count() == 3
        assert visible(AWKWARD) in page.inner_text("h2")
        assert (page.locator("img, a").count(), page.evaluate("window.hit")) == (0, None)
        assert page.locator("mark").first.inner_text() == "cf"
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        page.select_option("[data-filter=defense]", "scrub")
        for _ in range(2):
            page.click(".cells th:has-text('Accuracy')")
        shown = list(map(float, page.locator(".cells tbody tr:visible td:nth-child(7)").all_inner_texts()))
        assert (len(shown), shown) == (8, sorted(shown, reverse=True))
        page.locator(".recipe:visible").first.click()
        assert json.loads(page.inner_text("dialog pre"))["defense"]["name"] == "scrub"
    assert (errors, set(requests) - {"data:", "blob:"}) == ([], {"file:"})
