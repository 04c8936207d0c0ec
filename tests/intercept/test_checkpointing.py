"""A checkpointed function runs once where a second pass would change nothing, and otherwise as in stock."""

import gc
import random
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from support import (
    ACCELERATOR,
    KIB,
    MIB,
    Model,
    Net,
    assert_same_bits,
    batches,
    bits,
    compare,
    exported,
    needs_a_real_device,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from teraio_lightning import offload
from teraio_lightning.gate.library import unseen
from teraio_lightning.runtime.history import History
from teraio_lightning.runtime.meter import Meter
from teraio_lightning.session import Session

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("quick_operators")]

DEPTH, WIDTH, STEPS, LATE = 4, 32, 7, 5
ONCE, TWICE = DEPTH, 2 * DEPTH
IS_OTHER_WAY_FASTER = History.is_other_way_faster


@pytest.fixture(autouse=True)
def _measured_times_decide_nothing(monkeypatch):
    monkeypatch.setattr(History, "is_other_way_faster", lambda *_, **__: False)


class Layer(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.running_hook = None
        self.linear, self.scale, self.scales = nn.Linear(WIDTH, WIDTH), 1.0, {"default": 1.0}
        self.merged = []
        self.register_buffer("count", torch.ones(WIDTH))
        self.on_host = torch.ones(())
        self.inside = job.inside  # a bound method, so the job's own attributes are no module's

    def forward(self, x):
        scale = self.scale * self.scales["default"] * getattr(self, "extra", 1)
        hidden = self.linear(x) * (scale * (1 + self.training + len(self.merged)))
        return self.inside(self, hidden + self.count + self.on_host.item())


class Job:
    """A plain loop. Subclasses add a hazard, as a rule only from the step `LATE` on."""

    options, rows = {}, 16

    def __init__(self, checkpoints=True):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        self.checkpoints, self.calls, self.seen = checkpoints, [], []
        self.generator, self.dice = torch.Generator(ACCELERATOR).manual_seed(0), random.Random(0)
        self.layers = nn.ModuleList(Layer(self) for _ in range(DEPTH)).to(ACCELERATOR)
        self.layers.forward = self.forward

    def forward(self, x):
        self.values = [x]
        for layer in self.layers:
            self.values.append(self.call(layer, self.values[-1]))
        return (self.values[-1] + 1).square().mean()

    def inside(self, layer, hidden):
        self.calls[-1] += 1
        return (self.late_inside(layer, hidden) if self.is_late else hidden).tanh()

    def late_inside(self, layer, hidden):
        return hidden

    def call(self, layer, x):
        return checkpoint(layer, x, use_reentrant=False, **self.options) if self.checkpoints else layer(x)

    def late_change(self):
        """Between forward and backward."""

    def backward(self, loss):
        loss.backward()

    def train(self, steps=STEPS):
        optimizer = torch.optim.SGD(self.layers.parameters(), 0.1)
        for step in range(steps):
            self.is_late, self.step = step >= LATE, step
            self.calls.append(0)
            loss = self.layers(torch.randn(self.rows, WIDTH).to(ACCELERATOR))
            if self.is_late:
                with torch.no_grad():
                    self.late_change()
            self.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        return self.layers.state_dict(), self.seen


def run(kind, steps=STEPS, **options):
    """Returns the calls in each step, having compared the bits with stock's."""
    stock = kind().train(steps)
    options = {
        "memory_budget": "8MiB",
        "min_tensor_size": KIB,
        "offload_dirs": "ssd",
        "profile_steps": 2,
    } | options
    with offload(**options) as offloading:
        ours = (job := kind()).train(steps)
        job.stats = offloading.stats
    assert_same_bits(ours, stock)
    return job


def hazard(**members):
    return type("Hazard", (Job,), members)


def change(function):
    return hazard(late_change=lambda job: function(job.layers[1]))


def set_attribute(name, value):
    return change(lambda layer: setattr(layer, name, value(layer)))


def restoring(member, before, after):
    """For hazards that must be undone after backward."""

    def backward(job, loss):
        loss.backward()
        after(job)

    return hazard(**{member: before, "backward": backward})


class Overwriting(torch.autograd.Function):
    """Like Liger's kernels, it puts its gradient where its saved tensor was."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(result := x.sigmoid())
        return result

    @staticmethod
    def backward(context, gradient):
        (result,) = context.saved_tensors
        return result.data.mul_(1 - result).mul_(gradient)


def twice_backward(job, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def noise(job, _, hidden):
    return hidden * torch.rand(hidden.shape, generator=job.generator, device=ACCELERATOR)


def without_arguments(job, layer, x):
    return checkpoint(partial(layer, x), use_reentrant=False) if job.checkpoints else layer(x)


def dropout(_, __, hidden):
    return nn.functional.dropout(hidden)


def counting(job, layer, hidden):
    layer.calls = getattr(layer, "calls", 0) + 1
    return Job.inside(job, layer, hidden * (1 + (layer.calls > STEPS + 1)))


def unseen_kernel(_, layer, hidden):
    """Stands for a Triton kernel that updates statistics through their pointer."""
    unseen(layer.count.data.add_, 1)
    return hidden


LATE_HAZARDS = {
    "it writes a buffer": hazard(late_inside=lambda _, layer, hidden: hidden * layer.count.add_(0.1)),
    "it writes a tensor on the host": hazard(
        late_inside=lambda _, layer, x: x * layer.on_host.add_(1).item()
    ),
    "it has a generator of its own": hazard(late_inside=noise),
    "its random state is not restored": hazard(late_inside=dropout, options={"preserve_rng_state": False}),
    "it draws from Python": hazard(late_inside=lambda _, __, hidden: hidden * random.random()),
    "it draws from NumPy": hazard(late_inside=lambda _, __, hidden: hidden * np.random.rand()),
    "a weight is written": change(lambda layer: layer.linear.weight.data.mul_(2)),
    "a bias, which is not saved, is written through data": change(
        lambda layer: layer.linear.bias.data.add_(1)
    ),
    "a bias is written through an array": change(
        lambda layer: exported(layer.linear.bias.detach()).__iadd__(1)
    ),
    "a bias gets other data": change(lambda layer: setattr(layer.linear.bias, "data", layer.linear.bias + 1)),
    "a buffer is replaced": set_attribute("count", lambda layer: layer.count + 1),
    "a number is replaced": set_attribute("scale", lambda layer: layer.scale * 1.5),
    "a scale changes in its dict": change(
        lambda layer: layer.scales.update(default=layer.scales["default"] / 2)
    ),
    "an empty list gets a name": change(lambda layer: layer.merged.append("default")),
    "an attribute is added": change(lambda layer: setattr(layer, "extra", 1.5 * getattr(layer, "extra", 1))),
    "a child is replaced": set_attribute("linear", lambda _: nn.Linear(WIDTH, WIDTH).to(ACCELERATOR)),
    "the mode changes": set_attribute("training", lambda layer: not layer.training),
    "an input is written": hazard(late_change=lambda job: job.values[0].data.mul_(2)),
    "a saved result is written": hazard(late_change=lambda job: job.values[-1].data.mul_(2)),
}


@pytest.mark.parametrize("name", LATE_HAZARDS)
def test_a_second_pass_that_comes_to_matter_runs(name):
    kind = LATE_HAZARDS[name]
    assert bits(kind().train()) != bits(kind(checkpoints=False).train())
    calls = run(kind).calls
    assert calls[LATE - 1] == ONCE < min(calls[LATE:])


STEADY_HAZARDS = {
    "it reads Python's state": hazard(inside=lambda job, _, x: Job.inside(job, _, x * job.dice.random())),
    "it counts its calls, and later acts on that": hazard(inside=counting),
    "a kernel writes a buffer unseen": hazard(
        inside=lambda job, layer, x: Job.inside(job, layer, unseen_kernel(job, layer, x))
    ),
    "it writes its result after the second pass would stop": hazard(
        inside=lambda job, layer, x: (result := Job.inside(job, layer, x), result.data.mul_(2))[0]
    ),
}


@pytest.mark.parametrize("name", STEADY_HAZARDS)
def test_a_second_pass_that_always_matters_always_runs(name):
    kind = STEADY_HAZARDS[name]
    assert bits(kind().train()) != bits(kind(checkpoints=False).train())
    assert run(kind).calls == [TWICE] * STEPS


def test_an_array_from_long_before_counts_as_a_write():
    class Exporting(Job):
        def backward(self, loss):
            if self.step == LATE - 1:
                self.array = exported(self.layers[1].linear.bias.detach())
            loss.backward()

        def late_change(self):
            self.array += 1

    assert run(Exporting).calls[LATE - 2 :] == [ONCE] + [ONCE + 1] * (STEPS - LATE + 1)


def test_random_numbers_on_a_device_that_no_argument_names_are_not_restored():
    calls = run(hazard(call=without_arguments, late_inside=dropout)).calls
    assert calls[LATE - 1 :] == [ONCE] + [TWICE if ACCELERATOR == "cuda" else ONCE] * (STEPS - LATE)


def test_a_setting_that_changes_before_backward():
    def flush(job):
        torch.set_flush_denormal(True), torch.backends.cudnn.__setattr__("deterministic", True)

    def undo(job):
        torch.set_flush_denormal(False), torch.backends.cudnn.__setattr__("deterministic", False)

    assert run(restoring("late_change", flush, undo)).calls[LATE - 1 :] == [ONCE, TWICE, TWICE]


def test_a_loop_inside_one_autocast_has_its_cache_emptied_as_in_stock():
    class InOneAutocast(Job):
        def train(self, steps):
            with torch.autocast(ACCELERATOR, torch.bfloat16):
                return super().train(steps)

    assert run(InOneAutocast).calls[-1] == ONCE


@pytest.mark.parametrize(("scale", "last"), [(0.1, ONCE), (None, TWICE)])
def test_a_default_dtype_for_the_forward_pass_alone_matters_only_if_it_is_used(scale, last):
    class InHalf(Job):
        def inside(self, layer, hidden):
            return super().inside(layer, hidden + (scale or torch.full((WIDTH,), 0.1, device=ACCELERATOR)))

        def forward(self, x):
            try:
                torch.set_default_dtype(torch.bfloat16)
                return super().forward(x)
            finally:
                torch.set_default_dtype(torch.float32)

    assert run(InHalf).calls[-1] == last


@contextmanager
def with_lossy_hooks():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.bfloat16(), lambda x: x.float()):
        yield


@pytest.mark.parametrize("way", ["reentrant", "context", "hooks", "off"])
def test_what_is_left_alone(way):
    def call(job, layer, x):
        options = {"context_fn": lambda: (nullcontext(), nullcontext())} if way == "context" else {}
        with with_lossy_hooks() if way == "hooks" else nullcontext():
            return checkpoint(layer, x.requires_grad_(), use_reentrant=way == "reentrant", **options)

    assert run(hazard(call=call), override_checkpointing=way != "off").calls == [TWICE] * STEPS


HARMLESS = {
    "dropout": hazard(late_inside=dropout),
    "no random numbers to restore": hazard(options={"preserve_rng_state": False}),
    "a write to what it has made": hazard(late_inside=lambda _, __, hidden: hidden.relu_().add(1).mul_(2)),
    "a pointer that its kernel takes": hazard(late_inside=lambda _, layer, x: (layer.count.data_ptr(), x)[1]),
    "a name that changes": set_attribute("running_hook", lambda _: "backward"),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_second_pass_that_changes_nothing_is_left_out(name):
    assert run(HARMLESS[name]).calls == [TWICE] * 2 + [ONCE] * (STEPS - 2)


def test_a_function_that_overwrites_what_it_saved_spares_the_users_tensor_and_a_later_backward():
    class Overwritten(Job):
        def inside(self, layer, hidden):
            self.calls[-1] += 1
            return Overwriting.apply(hidden)

        def backward(self, loss):
            twice_backward(self, loss)
            self.seen.append(self.values[-1].detach().clone())

    calls = run(Overwritten).calls
    assert (calls[0], calls[-1]) == (3 * DEPTH, 2 * DEPTH)


def test_of_nested_regions_the_outer_one_runs_once():
    def call(job, layer, x):
        return checkpoint(lambda x: checkpoint(layer, x, use_reentrant=False).sin(), x, use_reentrant=False)

    calls = run(hazard(call=call)).calls
    assert (calls[0], calls[-1]) == (3 * DEPTH, 2 * DEPTH)


def test_a_graph_that_never_gets_its_backward_pass_is_freed():
    class Forgetful(Job):
        def inside(self, layer, hidden):
            layer.side_loss = super().inside(layer, hidden)
            return layer.side_loss

        def late_change(self):
            with torch.enable_grad():
                self.dropped = weakref.ref(self.call(self.layers[0], self.values[0]).untyped_storage())
                self.layers[0].side_loss = None
            gc.collect()
            self.seen.append(self.dropped() is None)

    assert run(Forgetful).seen == [True] * (STEPS - LATE)


def test_what_changes_between_steps_is_watched_from_then_on():
    """What is known of a module is kept from step to step, and must not hide its new parts."""

    class Growing(Job):
        def backward(self, loss):
            loss.backward()
            if self.step == LATE - 2:
                self.layers[1].linear = nn.Sequential(self.layers[1].linear, nn.Dropout(0.5).eval())

        def late_change(self):
            self.layers[1].linear[1].p /= 2

    assert run(Growing).calls[LATE - 1 :] == [ONCE] + [ONCE + 1] * (STEPS - LATE)


def test_a_model_that_the_script_deletes_is_freed():
    with offload(memory_budget="8MiB", offload_dirs="ssd", profile_steps=2):
        (job := Job()).train()
        calls, weight = job.calls, weakref.ref(job.layers[0].linear.weight)
        del job
        gc.collect()
        assert calls[-1] == ONCE and weight() is None


class Wide(Job):
    """Each region saves sixteen times what it is given."""

    rows = 128

    def inside(self, layer, hidden):
        self.calls[-1] += 1
        # A running sum cannot be replayed, so only the function itself can make this again.
        return hidden.repeat(1, 16).cumsum(1).sin()[:, -WIDTH:].clone()


def test_only_as_many_regions_are_kept_as_there_is_room_for():
    job = run(Wide, memory_budget=1600 * KIB, host_memory=0, recompute=False)
    assert ONCE < job.calls[-1] < TWICE and job.stats.ssd_written_bytes == 0


def test_a_longer_batch_gives_regions_up_instead_of_writing_or_failing():
    class Growing(Wide):
        rows = property(lambda job: 128 if job.is_late else 48)

    for tiers in ({"host_memory": 0}, {"host_memory": 4 * KIB, "offload_dirs": "none"}):
        job = run(Growing, memory_budget=1400 * KIB, **tiers)
        assert job.calls[LATE - 1] == ONCE < job.calls[LATE] and job.stats.ssd_written_bytes == 0


def checkpointed_fit(side, calls, count=6, **settings):
    def run_block(block, x):
        return checkpoint(lambda x: (calls.append(None), block(x))[1], x, use_reentrant=False)

    net = Net(dropout=0.1)
    net.run_block = run_block
    for block in net.blocks:  # the stand-in's kernel would take it from the default dtype, unlike a real one
        block.norm2.eps = 1e-6
    model = Model(net)
    model.on_train_batch_start = lambda *_: calls.clear()
    return side.fit(model, batches(count), **settings)


@pytest.mark.parametrize(
    "settings", [{"precision": "bf16-true"}, {"precision": "bf16-mixed", "accumulate_grad_batches": 2}]
)
def test_kept_tensors_are_offloaded_like_any_others(settings, caplog):
    calls = []
    with caplog.at_level("INFO"):
        watch = compare(partial(checkpointed_fit, calls=calls, count=8, **settings), host_memory=32 * MIB)
    stats = watch.session.stats
    assert len(calls) == len(stats.plan.kept) == 4 and stats.plan.prediction.host_written["activations"]
    assert stats.measured.ssd_written == 0 < stats.measured.host_written
    assert "4 checkpointed calls a batch run once" in caplog.text


@needs_a_real_device
def test_compiled_blocks_run_once_too():
    def scenario(side):
        torch.compiler.reset()
        model = Model(optimizer=partial(torch.optim.SGD, lr=0.1), depth=2, dropout=0.1)
        compiled = {block: torch.compile(block) for block in model.net.blocks}
        model.net.run_block = lambda block, x: checkpoint(
            lambda x: (calls.append(None), compiled[block](x))[1], x, use_reentrant=False
        )
        model.on_train_batch_start = lambda *_: calls.clear()
        return side.fit(model, batches(5))

    calls = []
    compare(scenario, memory_budget=16 * MIB, offloads=False)
    assert len(calls) == 2


def test_a_stored_trace_is_audited_before_anything_is_kept():
    options = {"plan_file": "plan.json"}
    assert run(Job, **options).calls[:3] == [TWICE, TWICE, ONCE]
    assert run(Job, **options).calls[:3] == [TWICE, ONCE, ONCE]
    assert run(STEADY_HAZARDS["it reads Python's state"], **options).calls == [TWICE] * STEPS


@pytest.mark.parametrize(("slowdown", "last"), [(1, TWICE), (9, ONCE)])
def test_steps_that_turn_out_slower_go_back_unless_that_is_slower_still(monkeypatch, slowdown, last):
    def measured(meter):
        step, plan = stop(meter), Session.current.stats.plan
        factor = 3 if plan and plan.kept else slowdown
        return replace(step, seconds=plan.prediction.seconds * factor, stall_seconds=0) if plan else step

    stop = Meter.stop
    monkeypatch.setattr(Meter, "stop", measured)
    monkeypatch.setattr(History, "is_other_way_faster", IS_OTHER_WAY_FASTER)
    assert run(Job, steps=16).calls == [TWICE] * 2 + [ONCE] * 4 + [TWICE] * 4 + [last] * 6
