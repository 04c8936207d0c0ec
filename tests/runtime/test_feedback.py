"""A run that is slower than its plan says why, and plans again with what it has learned."""

import logging
import re
from dataclasses import replace
from functools import partial

import lightning as L
from support import MIB, Model, batches, compare

from teraio_lightning.planner.measurement import Measurement, Span
from teraio_lightning.runtime.meter import Meter
from teraio_lightning.session import Session


def run_with(monkeypatch, caplog, change):
    """`change` turns a step that went as predicted into what is measured under the first plan."""
    stop, plans = Meter.stop, []

    def measured(meter):
        step, plan = stop(meter), Session.current.stats.plan
        if plan is None:
            return step
        plans.append(plan)
        step = replace(step, seconds=plan.prediction.seconds, stall_seconds=plan.prediction.stall_seconds)
        step = replace(step, spans=(), unplanned_fetches=0)
        return change(step) if plan is plans[0] else step

    monkeypatch.setattr(Meter, "stop", measured)
    monkeypatch.setattr("teraio_lightning.runtime.step_kind._PATIENCE", 99)
    with caplog.at_level(logging.INFO):
        watch = compare(lambda side: side.fit(Model(depth=2), batches(8)), memory_budget=2 * MIB)
    return plans[0], watch.session.stats.plan, caplog.text


def with_slow_writes(seconds, step):
    spans = Span("SSD write", 0, seconds, seconds * MIB), Span("stall", 0, seconds + 0.01, 0)
    return replace(
        step, seconds=step.seconds + seconds, stall_seconds=step.stall_seconds + seconds, spans=spans
    )


def test_a_slow_drive(monkeypatch, caplog):
    first, last, log = run_with(monkeypatch, caplog, partial(with_slow_writes, 4))
    assert "waiting for the drive 4." in log
    assert log.count("s a step, predicted") == 2  # once for each plan
    assert (last.machine.ssd_write, last.machine.ssd_read) == (MIB, first.machine.ssd_read)


def test_time_outside_stalls_is_reported_and_changes_no_plan(monkeypatch, caplog):
    first, last, log = run_with(monkeypatch, caplog, lambda step: replace(step, seconds=step.seconds + 4))
    assert "unexplained 4." in log and "the host" not in log and last is first


def test_a_small_loss_is_not_worth_planning_again(monkeypatch, caplog):
    first, last, log = run_with(monkeypatch, caplog, partial(with_slow_writes, 1))
    assert "waiting for the drive 1." in log and last is first


def test_a_run_that_keeps_to_its_plan_gives_its_summary_once(monkeypatch, caplog):
    first, last, log = run_with(monkeypatch, caplog, lambda step: step)
    assert log.count("s a step, predicted") == 1 and last is first
    assert re.search(r"SSD: [\d.]+ MiB in use, [\d.]+ MiB written a step", log)
    assert re.search(r"planning .*the training step", log)


def test_steps_are_held_to_the_cap_on_writes(caplog):
    steps = []

    class Listener(L.Callback):
        def on_train_start(self, trainer, _):
            if session := Session.current:
                session.steps.on_step.append(steps.append)

    with caplog.at_level(logging.INFO):
        compare(
            lambda side: side.fit(Model(depth=2), batches(4), callbacks=[Listener()]),
            max_ssd_writes="1TB/day",
        )
    assert all(0 < step.ssd_written <= step.seconds * 1e12 / 86400 for step in steps) and len(steps) == 4
    assert "max_ssd_writes costs" in caplog.text


def test_each_second_that_is_lost_has_one_cause():
    spans = {
        "stall": [(0, 1), (2, 4), (5, 9)],
        "SSD read": [(2, 7)],
        "compaction": [(5, 10)],
        "idle": [(3, 4), (11, 17)],
    }
    spans = tuple(Span(track, *times, 0) for track, some in spans.items() for times in some)
    assert Measurement(20, 7, *[0] * 7, spans).losses() == {
        "waiting for the host link": 1,
        "waiting for the drive": 2,
        "compaction": 5,
        "the host": 6,
    }
