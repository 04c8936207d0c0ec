"""The manual refers only to what exists."""

import json
import math
import re
from importlib import import_module

import pytest
import tables
from agreement import NOT_FINITE, agreement
from support import ROOT

from teraio_lightning.config import OPTIONS


def test_every_row_of_the_compatibility_table_names_a_test():
    defined = {
        name
        for path in ROOT.glob("tests/**/test_*.py")
        for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    features = (ROOT / "docs/compatibility.md").read_text().partition("\n## How it is tested")[0]
    for row in re.findall(r"^\| (?!Feature).*", features, re.MULTILINE):
        assert set() < set(re.findall(r"`(test_\w+)`", row)) <= defined, row


def test_every_option_is_documented():
    assert all(f"| `{name}` |" in (ROOT / "docs/options.md").read_text() for name in OPTIONS)


def test_the_scoreboards_tables_are_those_of_its_files():
    assert (
        tables.PAGE.read_text() == tables.page_with_tables() and "| `8b-lora-24g`" in tables.PAGE.read_text()
    )


def test_a_table_gives_medians_ranges_and_the_lead_over_the_best_peer():
    def row(method, *seconds, **more):
        steps = [{"seconds": each, "peak": tables.GIB} for each in (9, 9, 9, *seconds) if seconds]
        run = {"steps": steps, "agreement": "same bits"} | more
        return {"case": "job", "method": method, "job": {"budget": tables.GIB, "model": "1b"}, "runs": [run]}

    rows = [row("peer", 6), row("other", problem="out of memory"), row("teraio", 2, 1.5, 4), row("stock", 1)]
    lines = tables.table(rows).splitlines()
    assert "teraio | 2.00 (1.50 to 4.00) | 50% | 50% | 3.00 | 1.0 | same bits" in lines[3]
    assert "other | out of memory" in lines[4]


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                page,
                anchor,
            )


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("benchmarks/*.py")))
def test_every_benchmark_can_be_imported(name):
    assert import_module(name).__doc__


def test_a_benchmark_never_calls_two_runs_of_nan_the_same():
    def run(*losses, **more):
        return json.loads(json.dumps({"losses": losses} | more))  # whose NaN is always the same object

    for broken in (run(1.0, math.nan), run(math.inf), run(), run(1.0, digest=[1], finite=False)):
        assert agreement(broken, broken) == agreement(run(1.0), broken, tolerance=1) == NOT_FINITE
    assert agreement(run(1.0, digest=[1]), run(1.0, digest=[1])) == "same bits"
    assert agreement(run(1.0, digest=[1]), run(1.0, digest=[2])) == "DIFFERS"


def test_a_row_says_by_how_much_its_test_lets_the_budget_be_exceeded():
    allowances = {
        name: max(map(float, re.findall(r"within=([\d.]+)", body)), default=1)
        for path in ROOT.glob("tests/**/test_*.py")
        for name, body in re.findall(r"^def (test_\w+)(.*?)(?=^\S[^:\n]|\Z)", path.read_text(), re.M | re.S)
    }
    assert max(allowances.values()) > 1.5
    for row in (ROOT / "docs/compatibility.md").read_text().splitlines():
        most = max((allowances[name] for name in re.findall(r"`(test_\w+)`", row)), default=1)
        assert most <= 1.05 or f"{most:g}x the budget" in row, row
