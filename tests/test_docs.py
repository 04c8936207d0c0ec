"""The manual refers only to what exists."""

import re
from importlib import import_module

import pytest
from support import ROOT

from teraio_lightning.config import OPTIONS


def test_every_row_of_the_compatibility_table_names_a_test():
    defined = {
        name
        for path in ROOT.glob("tests/**/test_*.py")
        for name in re.findall(r"def (test_\w+)", path.read_text())
    }
    features = (ROOT / "docs/compatibility.md").read_text().partition("\n## ")[0]
    for row in [line for line in features.splitlines() if line.startswith("| ")][1:]:
        assert set() < set(re.findall(r"`(test_\w+)`", row)) <= defined, row


def test_every_option_is_documented():
    assert all(f"| `{name}` |" in (ROOT / "docs/options.md").read_text() for name in OPTIONS)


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
