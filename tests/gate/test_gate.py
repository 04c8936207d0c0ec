"""The gate sees every operator on every thread, and wakes Python only when there is something to do."""

import ast
import collections
import gc
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    ACCELERATOR,
    KIB,
    MIB,
    ROOT,
    Model,
    Net,
    adamw,
    batches,
    compare,
    compare_loop,
    evict_everything,
    loss_of,
    open_session,
)
from torch.nn.attention.flex_attention import flex_attention

from teraio_lightning.backends.calibration import Speed
from teraio_lightning.gate.shared import Record, status
from teraio_lightning.memory.budget import Budget
from teraio_lightning.planner.planner import make_plan
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.session import Session

pytestmark = pytest.mark.any_device


def share_woken_in_last_step(monkeypatch, data=None, work=None, **options):
    """Apart from looks at the device, whose number depends on the budget and not on the operators."""
    wakes, wake, marks = collections.Counter(), Executor.wake, []
    monkeypatch.setattr(
        Executor, "wake", lambda self, reason, *rest: wakes.update([reason]) or wake(self, reason, *rest)
    )
    monkeypatch.setattr("teraio_lightning.memory.budget._CHECK", 4)

    class Marking(Model):
        def on_train_batch_end(self, *_):
            marks.append((wakes.total(), status.operators))

    settings = {"precision": "bf16-mixed", "accumulate_grad_batches": 2} if work == "casts" else {}
    watch = compare(lambda side: side.fit(Marking(), data or batches(10), **settings), **options)
    assert not watch.steps[-1].unplanned_fetches
    return (marks[-1][0] - marks[-3][0]) / (marks[-1][1] - marks[-3][1]), watch.session.stats


@pytest.mark.parametrize("work", ["moves", "casts", "lengths", "recipes"])
def test_a_planned_step_that_stays_in_ram_hardly_wakes_python(monkeypatch, quick_operators, work):
    rate = 3e7 if work == "recipes" else 1e10
    monkeypatch.setattr(PlanMaker, "_host_link", Speed(rate, rate, rate, rate))
    data = batches(length=[48, 48, 48, 40, 44, 36, 47, 42]) if work == "lengths" else None
    options = {"memory_budget": 6 * MIB, "host_memory": 64 * MIB, "offload_dirs": "none"}
    share, stats = share_woken_in_last_step(monkeypatch, data, work, **options)
    assert share < 0.02 and stats.measured.host_read > MIB
    assert work != "recipes" or stats.measured.recomputed > 0


@pytest.mark.parametrize("budget", [16 * MIB, 64 * MIB])
def test_a_model_that_fits_hardly_wakes_python(monkeypatch, budget):
    assert share_woken_in_last_step(monkeypatch, memory_budget=budget, offloads=False)[0] < 0.02


@pytest.mark.cpu_only
def test_each_field_has_one_writer_and_five_modules_use_the_gates_data():
    users, written = set(), set()
    for path in (ROOT / "teraio_lightning").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and {"orders", "status"} & {name.name for name in node.names}:
                users.add(path.stem)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                written.add(ast.unparse(node))
    assert users == {"library", "budget", "residency", "matcher", "executor"}
    fields = [name for name, _ in Record._fields_]
    assert not {f"record.{name}" for name in fields[: fields.index("loans")]} & written
    assert not [name for name in written if name.startswith("status.")]


def test_the_budget_holds_when_a_model_that_fitted_outgrows_it():
    data = batches(rows=2, length=[48] * 4 + [240, 48, 240])
    watch = compare(lambda side: side.fit(Model(), data), memory_budget=16 * MIB)
    assert not watch.steps[3].written and watch.steps[4].written


def training(net):
    optimizer = adamw(net.parameters())
    for tokens in batches(5):
        loss_of(net(tokens := tokens.to(ACCELERATOR)), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def test_a_saver_and_an_average_work_on_other_threads_while_training_goes_on():
    def work(snapshot, average):
        torch._foreach_lerp_(average, snapshot, 0.1)
        torch.save(snapshot, file := io.BytesIO())
        return file

    def loop(_):
        net = Net().to(ACCELERATOR)
        average = [weight.detach().clone() for weight in net.parameters()]
        with ThreadPoolExecutor(1) as pool:
            files = [
                pool.submit(work, [w.detach().clone() for w in net.parameters()], average)
                for _ in training(net)
            ]
        return average, [torch.load(io.BytesIO(file.result().getvalue()), "cpu") for file in files]

    compare_loop(loop, memory_budget=2 * MIB, within=1.3)  # each thread makes room for itself alone


def test_a_kernel_may_wait_for_a_thread_that_runs_operators():
    @torch.library.custom_op("teraio_tests::delegating", mutates_args=())
    def delegating(x: torch.Tensor) -> torch.Tensor:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.add, x, other).result(timeout=60)

    with open_session(memory_budget=MIB, min_tensor_size=KIB) as session:
        x, other = (
            torch.ones(2, 4 * KIB, device=ACCELERATOR).unbind()[0],
            torch.ones(4 * KIB, device=ACCELERATOR),
        )
        evict_everything(session)
        assert delegating(x).unique().item() == 2 and threading.current_thread() is threading.main_thread()


@pytest.mark.parametrize("defined", ["before", "during"])
def test_an_operator_whose_schema_hides_its_writes(defined):
    def define(library):
        library.define("sgd(Tensor weight, Tensor gradient) -> ()")
        library.impl(
            "sgd", lambda weight, gradient: (weight.sub_(gradient), None)[1], "CompositeExplicitAutograd"
        )

    def loop(_):
        with torch.library._scoped_library(f"during_{bool(_)}", "DEF") as library:
            define(library)
            space = getattr(torch.ops, "before" if defined == "before" else library.ns)
            net = Net().to(ACCELERATOR)
            for tokens in batches(4):
                loss_of(net(tokens := tokens.to(ACCELERATOR)), tokens).backward()
                for weight in net.parameters():
                    space.sgd(weight.data, weight.grad)
                net.zero_grad()
        return net.state_dict()

    with torch.library._scoped_library("before", "DEF") as early:
        define(early)
        compare_loop(loop)


@pytest.mark.parametrize("name", ["flex_attention", "cond"])
def test_higher_order_operators(name):
    def run_block(block, x):
        if name == "cond":
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (block(x),))
        heads = block(x).view(2, 48, 3, 32).transpose(1, 2)
        return flex_attention(heads, heads, heads).transpose(1, 2).flatten(2)

    def loop(_):
        (net := Net().to(ACCELERATOR)).run_block = run_block
        # The CPU has no backward for flex_attention.
        with torch.set_grad_enabled(name == "cond" or ACCELERATOR == "cuda"):
            losses = [loss_of(net(ids.to(ACCELERATOR)), ids.to(ACCELERATOR)) for ids in batches(2)]
        if losses[0].requires_grad:
            sum(losses).backward()
        return losses, [weight.grad for weight in net.parameters()]

    compare_loop(loop, memory_budget=1.25 * MIB)


@pytest.mark.cpu_only  # the stand-in GPU's kernels do not copy on write
def test_a_lazy_clone_keeps_both_tensors_right():
    with open_session(memory_budget=MIB, min_tensor_size=KIB) as session:
        original = torch.ones(4 * KIB, device=ACCELERATOR)
        clone = original._lazy_clone()
        evict_everything(session)
        original += 1
        assert (original.unique().item(), clone.unique().item()) == (2, 1)


@pytest.mark.cpu_only
def test_the_cpu_reuses_freed_memory_within_the_budget():
    gc.collect()  # or tensors from earlier sessions would take the cache's room
    with open_session(memory_budget=8 * MIB) as session:
        assert len([torch.ones(MIB // 4) for _ in range(12)]) and session.memory.residency.offloading
        session.memory.exclusively(session.memory.check_device)
        kept = [torch.full((MIB // 4,), 7.0)[5:], torch.full((MIB // 4,), 7.0).numpy()]
        x, cached = torch.ones(MIB // 4), []
        for _ in range(20):
            x = x * 1.5
            cached.append(status.cached)
            assert status.allocated + status.cached <= 8 * MIB
        assert max(cached) >= MIB and all((part == 7).all() for part in kept)
    assert not status.cached


@pytest.mark.cpu_only
def test_the_planner_finds_a_quarter_of_the_budget_free(monkeypatch):
    def noting(*arguments, **options):
        used.append((status.resident + status.cached) / Session.current.memory.budget.total)
        return make_plan(*arguments, **options)

    used = []
    monkeypatch.setattr("teraio_lightning.runtime.plan_maker.make_plan", noting)
    compare(lambda side: side.fit(Model()), memory_budget=4 * MIB)
    assert max(used) <= 0.75


@pytest.mark.cpu_only
def test_malloc_is_asked_for_its_free_pages_before_a_large_planned_result(monkeypatch):
    class Wide(Model):
        def training_step(self, tokens, batch_idx):
            incoming.clear()
            return super().training_step(tokens, batch_idx) + tokens[0, 0].float().expand(MIB).sin().mean()

    incoming, update = [], Budget.update
    monkeypatch.setattr(
        Budget, "update", lambda self, size, **named: incoming.append(size) or update(self, size, **named)
    )
    watch = compare(lambda side: side.fit(Wide()), memory_budget=24 * MIB, offloads=False)
    assert watch.steps[-1].planned and 4 * MIB in incoming
