"""The plan_file option, and the file's format."""

import json
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import MIB, ROOT, TIGHT, Model, Side, batches, compare

from teraio_lightning import ConfigError
from teraio_lightning.backends.cpu import CpuDevice
from teraio_lightning.planner.files import load_trace, save_plan
from teraio_lightning.reporting.output import write_report

VERSION_1 = ROOT / "tests/data/plan-v1.json"


def scenario(side):
    return side.fit(Model(depth=2), batches(4))


def test_a_stored_plan_skips_profiling():
    assert not compare(scenario, plan_file="plans/run.json").steps[0].planned
    assert load_trace(Path("plans/run.json")).measured.ssd_read > MIB
    steps = compare(scenario, plan_file="plans/run.json").steps
    assert all(step.planned for step in steps) and steps[2].unplanned_fetches == 0


def test_a_released_plan_with_a_deferred_update_opens_and_its_trace_is_used(monkeypatch):
    shutil.copy(ROOT / "tests/data/plan-v1-deferred.json", "plan.json")
    stored = load_trace(Path("plan.json"))
    write_report(stored.planned(), Path("page.html"))
    assert "<svg" in Path("page.html").read_text()

    def as_recorded(side):
        model = Model(depth=1, optimizer=lambda parameters: torch.optim.AdamW(parameters, fused=True))
        return side.fit(model, batches(4, length=24), gradient_clip_val=0.5)

    monkeypatch.setattr(CpuDevice, "describe", lambda _: "a CPU")
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    watch = compare(as_recorded, memory_budget=MIB, recompute=False, plan_file="plan.json")
    assert watch.steps[0].planned
    assert load_trace(Path("plan.json")).fingerprint == stored.fingerprint


def test_a_stored_plan_survives_a_change_in_free_memory(monkeypatch):
    for free, planned in ((2.0, False), (1.9, True), (2.1, True), (4.0, False)):
        monkeypatch.setattr(CpuDevice, "free_memory", lambda *_, free=free: int(free * MIB))
        steps = compare(scenario, plan_file="plan.json", memory_budget="60%").steps
        assert steps[0].planned == planned and steps[-1].unplanned_fetches == 0


def test_a_stored_trace_is_planned_again_for_another_drive():
    compare(scenario, plan_file="plan.json")
    assert compare(scenario, plan_file="plan.json", ssd_bandwidth=10**8).steps[0].planned
    assert load_trace(Path("plan.json")).plan.machine.ssd_read <= 10**8


def test_a_plan_for_another_run_is_replaced():
    shutil.copy(VERSION_1, "plan.json")
    assert not compare(scenario, plan_file="plan.json").steps[0].planned
    assert load_trace(Path("plan.json")).fingerprint != load_trace(VERSION_1).fingerprint


def test_version_1_opens_whole():
    stored, released = load_trace(VERSION_1).planned(), json.loads(VERSION_1.read_text())
    assert stored.plan.moves and stored.plan.recipes
    write_report(stored, Path("report.html"))
    save_plan(Path("again.json"), stored)
    again = json.loads(Path("again.json").read_text())
    assert again["trace"]["ops"] == [row[:7] for row in released["trace"]["ops"]]
    assert again["trace"]["tensors"] == [row[:6] for row in released["trace"]["tensors"]]
    assert released["measured"].items() <= again["measured"].items()
    assert released["plan"]["machine"].items() <= again["plan"]["machine"].items()
    assert (again["fingerprint"], again["budget"]) == (released["fingerprint"], released["budget"])


def edited(*keys, to):
    def damage(text):
        node = whole = json.loads(text)
        for key in keys[:-1]:
            node = node[key]
        node[keys[-1]] = to
        return json.dumps(whole)

    return damage


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda text: text[: len(text) // 2], "JSON"),
        (lambda text: "", "JSON"),
        (lambda text: '{"name": "some other file"}', "format"),
        (lambda text: "[" * 100_000, "JSON"),
        (edited("version", to=2), "version 2"),
        (edited("budget", to=0), "impossible"),
        (edited("trace", "ops", 0, 2, to=[10**6]), "impossible time or tensor"),
        (edited("trace", "tensors", 0, 0, to=10**30), "impossible size"),
        (edited("plan", "machine", "ssd_read", to=0), "bandwidth"),
        (edited("measured", "seconds", to=-1), "impossible"),
    ],
)
def test_a_damaged_file_is_named_and_left_alone(damage, reason):
    Path("plan.json").write_text(text := damage(VERSION_1.read_text()))
    with pytest.raises(ConfigError, match=rf"plan\.json is not a usable.*{reason}"):
        Side(TIGHT | {"plan_file": "plan.json"}).fit(Model(depth=1))
    assert Path("plan.json").read_text() == text


def test_an_oversized_file_is_not_read():
    Path("plan.json").touch()
    os.truncate("plan.json", 1 << 33)
    with pytest.raises(ConfigError, match="at most"):
        load_trace(Path("plan.json"))


def test_a_restart_takes_its_trace_from_the_users_cache(caplog):
    def profiles(length=48, edited=False, **options):
        def scenario(side):
            model = Model(depth=2)
            if edited:
                model.net.run_block = lambda block, x: sum(block(x * k) for k in range(3))
            return side.fit(model, batches(4, length=length))

        caplog.clear()
        compare(scenario, **options)
        return "profiling skipped" not in caplog.text, "plan frozen" in caplog.text

    caplog.set_level(logging.INFO)
    assert profiles() == (True, True) and profiles(length=40) == (False, False)
    assert profiles(profile_steps=2) == profiles(length=16) == (True, True)
    assert profiles(edited=True) == (False, True)  # the code has changed, which shows in one step
    for path in Path(os.environ["XDG_CACHE_HOME"], "teraio/traces").iterdir():
        path.write_text("{")
    assert profiles() == (True, True)
