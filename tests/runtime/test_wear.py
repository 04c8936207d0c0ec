"""The default allowance of writes on the system's drive, scaled down, and training with no drive at all."""

import logging
import os
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from support import MIB, TIGHT, Model, Net, Side, batches, compare, compare_loop, loss_of

from teraio_lightning import BudgetError, ConfigError, offload
from teraio_lightning.planner import wear
from teraio_lightning.runtime import write_limit
from teraio_lightning.session import Session

RATE = 1000  # bytes a second


@pytest.fixture
def clock(monkeypatch):
    """Allows 40 MiB on the system's drive. Waiting moves this clock, and takes no time."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds + 1e-6)
    monkeypatch.setattr(write_limit, "time", clock)
    monkeypatch.setattr(write_limit, "is_system_drive", lambda _: True)
    monkeypatch.setattr(wear, "SYSTEM_DRIVE", wear.Allowance(40 * MIB, RATE))
    return clock


def fit(count, options=(), **settings):
    side = Side(TIGHT | dict(options))
    side.fit(Model(depth=2), batches(count), **settings)
    return side.watch


def test_a_run_that_is_known_to_be_too_long_is_refused_when_its_plan_is_frozen(clock):
    side = Side(TIGHT)
    with pytest.raises(ConfigError, match="The 498 steps that are left") as error:
        side.fit(Model(depth=2), batches(5), max_epochs=100)
    assert side.watch.session.stats.steps == 2
    for part in (
        "TBW lasts",
        'max_ssd_writes="unlimited"',
        "host tier of about",
        "pure bf16",
        "8-bit optimizer",
    ):
        assert part in str(error.value)


def test_only_what_this_run_has_profiled_can_refuse_it(clock):
    """A cached trace does not know of a change to the code, such as the one that the refusal advised."""

    def fit_for_long(**options):
        model = Model(depth=2, optimizer=lambda parameters: torch.optim.SGD(parameters, **options))
        stop = L.pytorch.callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == 4)
        )
        side = Side(TIGHT | {"memory_budget": 3 * MIB})
        side.fit(model, batches(5, rows=1, length=4), max_epochs=100, callbacks=[stop])
        return side.watch.steps

    for _ in range(2):
        with pytest.raises(ConfigError, match="The 498 steps that are left"):
            fit_for_long(momentum=0.9)
    assert [step.written for step in fit_for_long()] == [0] * 4


def test_a_trial_is_not_refused(clock):
    class MakeTrial(L.Callback):
        def on_train_start(self, trainer, _):
            trainer.strategy.session.steps.is_trial = True

        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 3

    with pytest.warns(match="TBW lasts"):
        assert len(fit(5, max_epochs=100, callbacks=[MakeTrial()]).steps) == 3


def test_hugging_faces_trainer_is_asked_for_its_length_too(clock):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (8, 16))]
    arguments = transformers.TrainingArguments("out", max_steps=300, report_to=[], use_cpu=True)
    with pytest.raises(ConfigError, match=r"The 29[78] steps"), offload(offload_dirs="ssd", **TIGHT):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **shape))
        transformers.Trainer(model, arguments, train_dataset=data).train()


def test_any_other_run_is_told_and_then_paced(clock):
    def loop(run):
        net = Net(depth=2)
        optimizer = torch.optim.AdamW(net.parameters())
        for tokens in batches(14):
            loss_of(net(tokens), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            if run and run.stats.ssd_written_bytes < 40 * MIB:
                assert clock.now == 0
        if run:
            run.mark_step()
            assert 40 * MIB < run.stats.ssd_written_bytes <= 40 * MIB + RATE * clock.now + MIB
        return net.state_dict()

    with pytest.warns(UserWarning, match="reaches that after .* steps wait"):
        compare_loop(loop)
    assert clock.now > 0


def test_a_run_that_may_stop_by_itself_is_not_refused(clock):
    stop = L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda t, _: setattr(t, "should_stop", True))
    with pytest.warns(UserWarning, match="reaches that after"):
        fit(3, max_epochs=100, max_time="01:00:00:00", callbacks=[stop])


@pytest.mark.parametrize("way_out", ["short", "unlimited", "other drive"])
def test_no_cap_applies(clock, monkeypatch, way_out):
    monkeypatch.setattr(write_limit, "is_system_drive", lambda _: way_out != "other drive")
    with warnings.catch_warnings(record=True, action="always") as caught:
        watch = fit(
            3 if way_out == "short" else 14, {"max_ssd_writes": "unlimited"} if way_out == "unlimited" else {}
        )
    assert clock.now == 0 and not any("reaches that" in str(warning.message) for warning in caught)
    assert (watch.session.stats.traffic.ssd_written > 40 * MIB) == (way_out != "short")


@pytest.mark.any_device
def test_ram_alone_opens_no_file(caplog):
    class Descriptors(L.Callback):
        def on_train_batch_end(self, *_):
            assert not any("teraio-" in os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())

    caplog.set_level(logging.INFO)
    watch = compare(
        lambda side: side.fit(Model(), batches(4), callbacks=[Descriptors()]),
        offload_dirs="none",
        host_memory=16 * MIB,
    )
    assert watch.session.stats.traffic.ssd_written == 0 and not Path("none").exists()
    assert "budget 1.5 MiB on c" in caplog.text and "host tier 16.0 MiB, no files" in caplog.text


@pytest.mark.any_device
@pytest.mark.parametrize(("size", "error"), [(MIB, ConfigError), (4 * MIB, BudgetError)])
@pytest.mark.small_budget(beyond=3 * MIB)  # the cap's room is used before the error comes
def test_too_little_ram_alone_says_what_is_needed(size, error):
    with pytest.raises(error, match=r"needs at least [\d.]+ MiB of host RAM"):
        Side(TIGHT | {"offload_dirs": "none", "host_memory": size}).fit(Model())


@pytest.mark.any_device
def test_the_host_tier_gives_ram_back_when_the_system_is_short_and_grows_again(monkeypatch):
    system, seen = SimpleNamespace(ram=100 * MIB), {}
    monkeypatch.setattr(
        "teraio_lightning.memory.host_pressure.free_host_memory",
        lambda: max(system.ram - Session.current.store.host.taken, 0),
    )
    monkeypatch.setattr("teraio_lightning.memory.host_pressure._CALM_SECONDS", 0)
    monkeypatch.setattr("teraio_lightning.backends.host._SLAB", MIB)

    class Loader(L.Callback):
        def on_before_backward(self, trainer, *_):
            if not (session := Session.current) or trainer.global_step not in (2, 8):
                return
            arena = session.store.host
            before = arena.capacity, arena.taken
            system.ram = 18 * MIB if trainer.global_step == 2 else 100 * MIB
            for _ in range(3000):  # for the thread that watches
                if arena.capacity == before[0]:
                    time.sleep(0.01)
            seen[trainer.global_step] = (
                before[1],
                session.memory.exclusively(lambda: arena.taken),
                arena.capacity,
            )

    watch = compare(lambda side: side.fit(Model(), batches(10), callbacks=[Loader()]), host_memory=64 * MIB)
    assert seen[2][0] > 10 * MIB and seen[2][1] == seen[2][2] == 2 * MIB and seen[8][2] == 64 * MIB
    assert watch.steps[4].written > 0


@pytest.mark.any_device
@pytest.mark.parametrize("directory", ["ssd", "none"])
def test_the_host_tier_grows_once_the_script_has_freed_ram(monkeypatch, directory):
    def free_host_memory():
        """What the tier takes is no longer free, as on a real system."""
        session = Session.current
        return system.free - (session.store.host.taken if session and session.is_open else 0)

    system = SimpleNamespace(free=12 * MIB)
    monkeypatch.setattr("teraio_lightning.backends.host._SLAB", MIB)
    for module in ("memory.host_pressure", "resources"):
        monkeypatch.setattr(f"teraio_lightning.{module}.free_host_memory", free_host_memory)

    class Freeing(L.Callback):
        def on_fit_start(self, *_):
            if session := Session.current:
                first, system.free = session.store.host.capacity, 100 * MIB
                for _ in range(3000):  # for the thread that watches
                    if session.store.host.capacity == first:
                        time.sleep(0.01)
                assert first < 8 * MIB and session.store.host.capacity >= 50 * MIB

    watch = compare(
        lambda side: side.fit(Model(), batches(5), callbacks=[Freeing()]),
        host_memory="50%",
        offload_dirs=directory,
    )
    assert watch.steps[-1].read == 0


def test_a_short_run_is_not_told_of_wear(clock, monkeypatch):
    monkeypatch.setattr(wear, "SYSTEM_DRIVE", wear.Allowance(1e11, RATE))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert fit(4, max_time="01:00:00:00").steps[-1].written
    assert not any("TBW" in str(warning.message) for warning in caught)
