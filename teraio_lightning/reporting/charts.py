"""The report's figures, as SVG. They hold no text of the user's, and a fixed number of points."""

from __future__ import annotations

import io
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.planner.lifetimes import Floats, Ints
from teraio_lightning.planner.measurement import STALL, Span
from teraio_lightning.planner.simulator import LINKS
from teraio_lightning.planner.trace import KINDS, Kind
from teraio_lightning.reporting.timeline import Timeline
from teraio_lightning.units import GIB, MIB

_POINTS, _LINK_POINTS = 700, 160
_KIND_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
_PLANNED, _MEASURED = "#56b4e9", "#d55e00"


def memory_chart(stored: StoredPlan, timeline: Timeline) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    unit, scale = _unit_for(stored.plan.prediction.demand)
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, title, starts, by_kind in (
        (left, "Without a plan", timeline.ideal_starts, timeline.before),
        (right, "With the plan", timeline.starts, timeline.after),
    ):
        shown = _fullest(starts, by_kind)
        layers = [by_kind[kind][shown] / scale for kind in KINDS]
        axes.stackplot(starts[shown], *layers, labels=KINDS, colors=_KIND_COLOURS, step="post", linewidth=0)
        axes.axhline(stored.budget / scale, color="black", linestyle="--", linewidth=1, label="budget")
        axes.set(title=title, xlabel="seconds into the step")
        _tidy(axes)
    left.set_ylabel(unit)
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    return figure


def link_chart(stored: StoredPlan, timeline: Timeline) -> Figure:
    measured = stored.measured
    used = {span.track for span in (*timeline.spans, *(measured.spans if measured else ()))}
    tracks = [*(link for link in LINKS if link in used), STALL]
    figure = Figure((10, 1.25 * len(tracks) + 0.9), layout="constrained")
    seconds = max(stored.plan.prediction.seconds, measured.seconds if measured else 0)
    edges = np.linspace(0, seconds, _LINK_POINTS + 1)
    unit, scale = _unit_for(4 * stored.plan.machine.ssd_read)
    rows = figure.subplots(len(tracks), sharex=True, squeeze=False)[:, 0]
    for axes, track in zip(rows, tracks, strict=True):
        divisor = 0.01 if track == STALL else scale
        axes.stairs(
            _rates(timeline.spans, track, edges) / divisor, edges, fill=True, color=_PLANNED, label="planned"
        )
        if measured:
            axes.stairs(
                _rates(measured.spans, track, edges) / divisor, edges, color=_MEASURED, label="measured"
            )
        axes.set_ylabel("stalled\n% of time" if track == STALL else f"{track}\n{unit}/s")
        _tidy(axes)
    rows[-1].set(xlabel="seconds into the step", ylim=(0, 105))
    figure.legend(*rows[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def as_svg(figure: Figure) -> str:
    text = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def _fullest(starts: Floats, by_kind: dict[Kind, Ints]) -> list[int]:
    """The fullest operator of each stretch of time, so that thinning hides no peak."""
    total = np.sum(list(by_kind.values()), axis=0)
    edges = np.unique(np.searchsorted(starts, np.linspace(0, starts[-1], _POINTS))).tolist()
    return [
        start + int(total[start:stop].argmax())
        for start, stop in zip(edges, [*edges[1:], len(total)], strict=True)
    ]


def _rates(spans: Sequence[Span], track: str, edges: Floats) -> Floats:
    """Bytes, or for stalls seconds, per second between the edges."""
    starts, ends, sizes = np.array([span[1:] for span in spans if span.track == track]).reshape(-1, 3).T
    if not len(starts):
        return np.zeros(len(edges) - 1)
    rates = np.ones(len(starts)) if track == STALL else sizes / np.maximum(ends - starts, 1e-9)
    times = np.concatenate([starts, ends])
    order = np.argsort(times, kind="stable")
    running = np.cumsum(np.concatenate([rates, -rates])[order])
    done = np.concatenate([[0], np.cumsum(running[:-1] * np.diff(times[order]))])
    per_second: Floats = np.diff(np.interp(edges, times[order], done)) / np.diff(edges)
    return per_second


def _unit_for(size: float) -> tuple[str, int]:
    return ("GiB", GIB) if size >= 4 * GIB else ("MiB", MIB)


def _tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0)
