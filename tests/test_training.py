"""The main path: profile, freeze, replay, with the same bits as stock Lightning."""

import logging
import os
from functools import partial, wraps

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file, save_file
from support import (
    KIB,
    MIB,
    QUIET,
    TIGHT,
    Model,
    Net,
    Side,
    assert_same_bits,
    batches,
    compare,
    evict_everything,
    open_session,
    state_of,
)
from torch import optim

from teraio_lightning import BudgetError, ConfigError, LifetimeProfiler, TeraIOStrategy
from teraio_lightning.gate.library import native
from teraio_lightning.runtime.updates import _sliceable_base


def test_weights_exceed_the_budget_and_steady_steps_follow_the_plan(caplog):
    with caplog.at_level(logging.INFO, "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger("lightning.pytorch.utilities.rank_zero").addHandler(caplog.handler)
        watch = compare(lambda side: side.fit(Model(), batches(7)))
    assert [step.planned for step in watch.steps[:3]] == [False, False, True]
    assert watch.steps[1].unplanned_fetches > 0
    assert all(step.unplanned_fetches == 0 and step.read > MIB for step in watch.steps[3:])
    for expected in ("the step needs", "budget is 1.5 MiB", "optimizer state", "of ideal speed", "POSIX"):
        assert expected in caplog.text


def test_a_model_that_fits_causes_no_traffic():
    watch = compare(lambda side: side.fit(Model()), memory_budget="1GiB", offloads=False)
    assert sum(watch.session.stats.traffic) == 0
    assert watch.session.store.files[0].drive.size == 0


def test_by_name_with_options_from_the_environment(monkeypatch):
    monkeypatch.setenv("TERAIO_MEMORY_BUDGET", "1.5 MiB")
    monkeypatch.setenv("TERAIO_MIN_TENSOR_SIZE", "4096")
    monkeypatch.setenv("TERAIO_OFFLOAD_DIRS", "made/on/demand")
    side = Side(None)
    trainer = L.Trainer(strategy="teraio", accelerator="cpu", max_steps=2, callbacks=[side.watch], **QUIET)
    trainer.fit(Model(), batches())
    assert side.watch.steps[-1].read > MIB
    assert os.listdir("made/on/demand") == []


def test_accumulation_clipping_schedule_ties_and_validation():
    def scheduled(parameters):
        optimizer = optim.AdamW(parameters, lr=1e-3)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=10)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def scenario(side):
        model = Model(optimizer=scheduled, tied=True, dropout=0.1)
        return side.fit(
            model, batches(8), batches(2), max_epochs=2, accumulate_grad_batches=3, gradient_clip_val=0.5
        )

    assert compare(scenario).steps[-1].planned


def test_long_steps_follow_a_batch_plan_while_they_are_profiled():
    class Count(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if session := getattr(trainer.strategy, "session", None):
                fetches.append(session.stats.unplanned_fetches)

    fetches = []
    compare(lambda side: side.fit(Model(), batches(8), accumulate_grad_batches=8, callbacks=[Count()]))
    assert fetches[1] - fetches[0] > 20
    assert fetches[6] == fetches[3]


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64-true"])
def test_precision(precision):
    budget = {"bf16-true": MIB, "64-true": 3 * MIB}.get(precision, TIGHT["memory_budget"])
    compare(lambda side: side.fit(Model(depth=2), batches(4), precision=precision), memory_budget=budget)


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(optim.AdamW, foreach=True, amsgrad=True),
        partial(optim.AdamW, fused=True),
        partial(optim.SGD, lr=0.01, momentum=0.9, fused=True),
        partial(optim.NAdam, foreach=True),
        optim.Adafactor,
        optim.Adagrad,
    ],
    ids=["foreach", "fused", "fused-sgd", "nadam", "adafactor", "adagrad"],
)
def test_optimizers(optimizer):
    compare(lambda side: side.fit(Model(optimizer=optimizer), batches(4), gradient_clip_val=1.0))


@pytest.mark.parametrize("flavour", ["foreach", "fused"])
def test_an_unknown_optimizer_runs_unsliced_with_its_operators_split(flavour):
    class Coupled(optim.AdamW):
        def step(self, closure=None):
            loss = closure()
            assert len(self.param_groups) == 1
            super().step()
            return loss

    compare(lambda side: side.fit(Model(optimizer=partial(Coupled, **{flavour: True})), batches(4)))


def test_step_hooks_fire_once_and_see_whole_groups():
    def scenario(side):
        seen = []

        def hooked(parameters):
            optimizer = optim.AdamW(parameters)
            optimizer.register_step_pre_hook(lambda o, *_: seen.append(("pre", len(o.param_groups))))
            optimizer.register_step_post_hook(lambda o, *_: seen.append(("post", len(o.param_groups))))
            return optimizer

        return side.fit(Model(optimizer=hooked), batches(3)), seen

    compare(scenario)


class Counting(optim.AdamW):
    def _init_group(self, group, *lists):
        group["calls"] = group.get("calls", 0) + 1
        group["lr"] = 1e-3 / group["calls"]
        return super()._init_group(group, *lists)


class Disguised(optim.AdamW):
    @wraps(optim.AdamW.step)
    def step(self, closure):
        loss = super().step(closure)
        self.param_groups[0]["lr"] /= 2 * len(self.param_groups)
        return loss


def patched_instance(parameters):
    optimizer = optim.AdamW(parameters)
    init_group = optimizer._init_group
    optimizer._init_group = lambda group, *lists: (
        group.update(lr=group["lr"] / 2) or init_group(group, *lists)
    )
    return optimizer


@pytest.mark.parametrize("optimizer", [Counting, Disguised, patched_instance])
def test_the_users_code_inside_step_has_the_real_groups(optimizer):
    def scenario(side):
        trainer = side.trainer()
        trainer.fit(Model(optimizer=optimizer, depth=2), batches(4))
        return state_of(trainer), trainer.optimizers[0].state_dict()["param_groups"]

    compare(scenario)


def test_a_subclass_that_leaves_the_update_alone_is_still_sliced():
    class WithDefaults(optim.AdamW):
        def __init__(self, parameters):
            super().__init__(parameters, lr=1e-4)

    optimizer = WithDefaults([torch.ones(1, requires_grad=True)])
    optim.lr_scheduler.StepLR(optimizer, 1)
    assert _sliceable_base(optimizer) is optim.AdamW


def with_lists_of_two_lengths(tensors):
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_(tensors, tensors[1:])
    return tensors


@pytest.mark.parametrize(
    "call",
    [
        lambda xs: torch._foreach_pow(0.5, xs),
        lambda xs: torch._foreach_pow(xs, [float(n) for n in range(len(xs))]),
        lambda xs: torch._foreach_mul(xs, torch.tensor(3.0)),
        lambda xs: torch._foreach_addcmul(xs, xs, xs, torch.arange(float(len(xs)))),
        lambda xs: torch._foreach_lerp(xs, xs[::-1], [0.25] * len(xs)),
        lambda xs: torch._foreach_norm(xs, 1),
        with_lists_of_two_lengths,
    ],
)
def test_foreach_operators_beyond_the_budget(call):
    def work():
        torch.manual_seed(0)
        return call([torch.rand(20_000) for _ in range(20)])

    with open_session(memory_budget="4MiB", min_tensor_size=64) as session:
        ours = work()
        evict_everything(session)
    assert_same_bits(ours, work())


@pytest.mark.parametrize("holder", ["attribute", "closure", "view", "bytearray", "file"])
def test_a_buffer_stays_tied_to_the_memory_that_it_was_made_from(holder):
    def scenario(side):
        model, path = Model(depth=2), f"{id(side)}.bin"
        memory = {"bytearray": bytearray, "file": lambda n: np.memmap(path, mode="w+", shape=n)}.get(
            holder, lambda n: np.zeros(n, np.uint8)
        )(48 * 256 * 4)
        model.register_buffer("table", torch.frombuffer(memory, dtype=torch.float32).view(48, 256))
        model.kept = {"memory": memory[8:] if holder == "view" else memory}
        if holder == "closure":
            model.kept = lambda memory=model.kept["memory"]: memory
        del memory

        def write(*_):
            (model.kept() if holder == "closure" else model.kept["memory"])[3] += 9

        model.on_train_batch_start = write
        model.net.head.register_forward_hook(lambda _, __, logits: logits + model.table)
        return side.fit(model, batches(3))

    compare(scenario)


def test_a_host_tier_beyond_the_machine():
    with pytest.raises(ConfigError, match="host_memory"):
        Side(TIGHT | {"host_memory": "1000TB"}).fit(Model(depth=1))
    with pytest.warns(UserWarning, match="free RAM"):
        Side(TIGHT | {"host_memory": "8TB"}).fit(Model(depth=1), batches(1))


def test_the_update_sweeps_the_optimizer_state_once():
    foreach = partial(optim.AdamW, foreach=True)
    watch = compare(lambda side: side.fit(Model(optimizer=foreach), batches(4, length=4)))
    weights = sum(p.nbytes for p in Net().parameters())
    assert watch.steps[-1].read < 6.5 * weights  # forward, backward, and four tensors for each update


@pytest.mark.parametrize("loader", ["safetensors", "mmap", "numpy"])
def test_weights_as_loaded(loader):
    def scenario(side):
        net = Net()
        if loader == "safetensors":
            save_file(net.state_dict(), "net.safetensors")
            weights = load_file("net.safetensors")
        elif loader == "mmap":
            torch.save(net.state_dict(), f"{id(side)}.pt")
            weights = torch.load(f"{id(side)}.pt", mmap=True)
        else:
            weights = {
                name: torch.from_numpy(value.numpy().copy()) for name, value in net.state_dict().items()
            }
        net.load_state_dict(weights, assign=True)
        net.head.weight = torch.nn.Parameter(net.embed.weight.data)  # tied by storage alone
        del weights
        return side.fit(Model(net), batches(3))

    compare(scenario)


def test_a_numpy_view_from_before_training_keeps_following_its_weight():
    def scenario(side):
        model = Model()
        view = model.net.head.weight.detach().numpy()
        return side.fit(model, batches(3)), view.tobytes()

    compare(scenario)


def test_checkpoints_resume_with_and_without_teraio():
    def scenario(side):
        path = None
        for leg, stock in enumerate([False, True, False], start=1):
            saver = ModelCheckpoint(f"{id(side)}-{leg}")
            settings = {"max_epochs": leg, "enable_checkpointing": True, "callbacks": [saver]}
            state = side.fit(Model(), batches(3), stock=stock, ckpt_path=path, **settings)
            path = saver.best_model_path
        return state, torch.load(path)["state_dict"]

    compare(scenario)


def test_the_model_is_whole_after_fit_and_trains_on():
    def scenario(side):
        model = Model()
        side.fit(model, batches(3))
        return side.fit(model, batches(2), stock=True), model.net(next(iter(batches())))

    compare(scenario)


def test_host_tier_and_two_drives():
    ends = []  # how far the copies reach into the host tier

    class Looking(L.Callback):
        def on_before_backward(self, *_):
            ends.append(native.end_of_copies())

        on_train_batch_end = on_before_backward

    def scenario(side):
        return side.fit(Model(), callbacks=[Looking()] if side.options else [])

    watch = compare(scenario, host_memory="1MiB", offload_dirs=["ssd-a", "ssd-b"])
    assert watch.session.stats.traffic.host_read > MIB and 0 < max(ends) <= MIB
    assert all(file.drive.size for file in watch.session.store.files)


def test_a_slow_drive_makes_the_plan_recompute(quick_operators):
    def scenario(side):
        return side.fit(Model(dropout=0.1), batches(8, rows=4), accumulate_grad_batches=2)

    options = {"memory_budget": 6 * MIB, "ssd_bandwidth": "40MB/s"}
    assert compare(scenario, **options).session.stats.recomputed > MIB
    assert compare(scenario, recompute=False, **options).session.stats.recomputed == 0


@pytest.mark.parametrize(
    ("options", "callbacks", "steps"),
    [
        ({"profile_steps": 3}, [], 3),
        ({"profile_epochs": 1}, [], 4),
        ({}, [LifetimeProfiler(profile_steps=5)], 5),
    ],
)
def test_how_long_profiling_lasts(options, callbacks, steps):
    side = Side(TIGHT | options)
    trainer = side.trainer(max_epochs=2, callbacks=callbacks)
    trainer.callbacks.insert(0, trainer.callbacks.pop(trainer.callbacks.index(side.watch)))
    trainer.fit(Model(depth=2), batches(4))
    assert [step.planned for step in side.watch.steps].count(False) == steps
    assert sum(isinstance(callback, LifetimeProfiler) for callback in trainer.callbacks) == 1


def test_a_small_budget_names_one_that_works():
    with pytest.raises(BudgetError, match=r'memory_budget="\d+MiB"') as caught:
        Side(TIGHT | {"memory_budget": 64 * KIB}).fit(Model(), batches(rows=8), batches(1, rows=8))
    suggestion = str(caught.value).split('"')[1]
    compare(lambda side: side.fit(Model(), batches(3, rows=8)), memory_budget=suggestion)


def test_tensors_too_small_to_move_are_named_as_the_cause():
    with pytest.raises(BudgetError, match="lower min_tensor_size"):
        Side({"memory_budget": 2 * MIB}).fit(Model())


def test_an_unwritable_directory_fails_before_training(tmp_path):
    (tmp_path / "file").touch()
    model = Model()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(ConfigError, match="writable directory"):
        Side(TIGHT | {"offload_dirs": "file/ssd"}).fit(model)
    assert_same_bits(model.state_dict(), before)


def test_a_directory_in_ram_warns():
    with pytest.warns(UserWarning, match="is in RAM"):
        Side(TIGHT | {"offload_dirs": "/dev/shm"}).fit(Model(depth=1), batches(1))


def test_the_profiler_needs_a_teraio_strategy():
    with pytest.raises(ConfigError, match='strategy="teraio"'):
        Side(None).fit(Model(), callbacks=[LifetimeProfiler()])


def test_one_device_keeps_the_users_sampler():
    trainer = L.Trainer(strategy=TeraIOStrategy(offload_dirs="ssd"), accelerator="cpu", max_steps=1, **QUIET)
    trainer.fit(Model(depth=1), batches())
    assert type(trainer.train_dataloader.sampler).__name__ == "SequentialSampler"
    assert not torch.distributed.is_initialized() and state_of(trainer)[1]
