"""The report as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from importlib.resources import files
from typing import NamedTuple

import jinja2

from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.planner.wear import describe_wear, terabytes_a_day
from teraio_lightning.reporting.charts import as_svg, link_chart, memory_chart
from teraio_lightning.reporting.timeline import Timeline
from teraio_lightning.units import format_size

_LARGEST_SHOWN = 25
_FATES = {"ssd": "goes to SSD", "host": "goes to host RAM"}


class _Row(NamedTuple):
    """One line of a table."""

    size: int
    name: str
    kind: str
    tensors: int
    fates: str


def render(stored: StoredPlan, timeline: Timeline) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"size": format_size, "percent": "{:.0%}".format, "seconds": "{:.3g} s".format}
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    plan, measured = stored.plan, stored.measured
    seconds = (measured or plan.prediction).seconds
    written = measured.ssd_written if measured else sum(plan.prediction.ssd_written.values())
    return template.render(
        budget=stored.budget,
        estimated=stored.fingerprint == "estimate",
        plan=plan,
        expected=plan.prediction,
        measured=measured,
        share=min(plan.prediction.ideal_seconds / seconds, 1),
        best=plan.best_share_of_ideal,
        memory_chart=as_svg(memory_chart(stored, timeline)),
        link_chart=as_svg(link_chart(stored, timeline)),
        largest=_largest(stored),
        wear=describe_wear(terabytes_a_day(written, seconds)),
    )


def _largest(stored: StoredPlan) -> list[_Row]:
    """Tensors of one name, kind and size share a row."""
    fates: dict[int, set[str]] = defaultdict(set)
    for move in stored.plan.moves:
        fates[move.tensor].add(_FATES[move.tier])
    for recipe in stored.plan.recipes:
        fates[recipe.tensor].add("is recomputed")
    groups: dict[tuple[int, str, str], Counter[str]] = defaultdict(Counter)
    for slot, tensor in enumerate(stored.followed.tensors):
        groups[tensor.size, tensor.name, tensor.kind][" and ".join(sorted(fates.get(slot, ["stays"])))] += 1
    rows = []
    for key in heapq.nlargest(_LARGEST_SHOWN, groups, key=lambda key: key[0]):
        counts = groups[key]
        text = [f"{fate} ({count})" if len(counts) > 1 else fate for fate, count in counts.most_common()]
        rows.append(_Row(*key, counts.total(), "; ".join(text)))
    return rows
