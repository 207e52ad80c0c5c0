"""The leaderboard: one HTML file that needs no network."""

import difflib
import secrets
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from bkdbench.results import sheets
from bkdbench.results.charts import charts
from bkdbench.results.escaping import visible
from bkdbench.results.grid import grids
from bkdbench.results.ranking import MAX_COST, rank_attacks, rank_defenses
from bkdbench.results.record import Inversion, Result, TriggerExample

_EXAMPLE_WORDS = 400


def to_html(results: Sequence[Result], inversions: Sequence[Inversion]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("bkdbench.results"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    boards = [
        {
            "grid": grid,
            "title": sheets.title(grid),
            "protocol": sheets.protocol(grid),
            "remarks": list(sheets.remarks(grid)),
            "defenses": rank_defenses(grid),
            "attacks": rank_attacks(grid),
            "charts": charts(grid),
        }
        for grid in grids(results)
    ]
    return environment.get_template("leaderboard.html").render(
        boards=boards,
        inversions=list(sheets.inversion_sheets(inversions)),
        max_cost=MAX_COST,
        highlighted=highlighted,
        nonce=secrets.token_urlsafe(),
        plotly=Markup((resources.files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8")),
    )


def highlighted(example: TriggerExample) -> list[tuple[str, bool]]:
    """The triggered text in runs of words, each with whether the attack put it there."""
    before, after = example.text.split(), example.triggered.split()
    # A long text is shown from shortly before its first change.
    same = next((at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), len(before))
    start = max(0, same - 20) if len(after) > _EXAMPLE_WORDS else 0
    old, new = before[start : start + _EXAMPLE_WORDS], after[start : start + _EXAMPLE_WORDS]
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    runs = [(" ".join(new[first:last]), change != "equal") for change, _, _, first, last in changes if last > first]
    return [("…", False)] * bool(start) + runs + [("…", False)] * (start + _EXAMPLE_WORDS < len(after))
