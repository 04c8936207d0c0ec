"""Finalizers, log handlers and warnings are the user's code, and must not run inside the runtime."""

import gc
import logging
import os
import threading
import warnings
from collections import UserDict
from contextlib import ExitStack, contextmanager

import lightning as L
import pytest
import torch
from support import (
    ACCELERATOR,
    KIB,
    MIB,
    Model,
    Net,
    adamw,
    batches,
    compare,
    compare_loop,
    loss_of,
    open_session,
)

from teraio_lightning.gate.library import load, locked, native, postpone, unseen
from teraio_lightning.runtime import plan_maker
from teraio_lightning.torch_private import overriding_kernel

pytestmark = pytest.mark.any_device


@pytest.fixture(autouse=True)
def _the_stock_run_can_ask_the_gate_too():
    load()


@pytest.fixture
def eager_collector():
    before = gc.get_threshold()
    gc.set_threshold(3, 10, 10**9)
    yield
    gc.set_threshold(*before)


@contextmanager
def another_thread_inside(enter):
    """`enter` is `locked` or `unseen`, by which a thread enters the runtime."""
    entered, leave = threading.Event(), threading.Event()
    other = threading.Thread(target=enter, args=(lambda: (entered.set(), leave.wait()),))
    other.start()
    entered.wait()
    try:
        yield
    finally:
        leave.set()
        other.join()


class Garbage:
    """Only the collector frees it. It then adds to a tensor, which by then has been offloaded."""

    def __init__(self, total, places):
        self.total, self.places, self.cycle = total, places, self

    def __del__(self):
        is_worker = threading.current_thread().name.endswith((" read", " write", " pinning"))
        self.places.append((native.is_busy(), is_worker))
        self.total.add_(1)


@pytest.mark.parametrize("host_memory", [0, MIB])
def test_a_finalizer_finds_its_tensors_on_whichever_thread_garbage_is_made(eager_collector, host_memory):
    def loop(run):
        net, places = Net(depth=2).to(ACCELERATOR), []
        optimizer, total = adamw(net.parameters()), torch.zeros(16 * KIB, device=ACCELERATOR)
        for module in net.modules():
            module.register_forward_hook(lambda *_: Garbage(total, places) and None)
        for tokens in batches(5):
            loss_of(net(tokens := tokens.to(ACCELERATOR)), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
        during_training = len(places)
        gc.collect()
        assert during_training > len(places) / 2 and not (run and any(map(any, places)))
        return total, net.state_dict()

    compare_loop(loop, host_memory=host_memory)


@pytest.mark.cpu_only
def test_a_finalizer_inside_a_kernel_that_is_written_in_python():
    def collecting(original, *args):
        gc.collect()
        return original(*args)

    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as session:
        total, places = torch.zeros(16 * KIB), []
        session.memory.exclusively(session.memory.evict_all)
        with overriding_kernel("flip", "CPU", collecting):
            gc.disable()
            Garbage(total, places)
            torch.ones(2).flip(0)
            gc.enable()
        assert places == [(False, False)]
        session.memory.exclusively(session.memory.evict_all)
        assert total.unique().item() == 1


@pytest.mark.parametrize("wanted", [True, False])
def test_the_users_choice_for_the_collector_holds_while_it_is_paused(wanted):
    really_enabled = gc.isenabled
    with open_session(memory_budget=2 * MIB):
        with another_thread_inside(locked):
            seen = [gc.isenabled(), really_enabled()]
            gc.enable() if wanted else gc.disable()
            seen += [gc.isenabled(), really_enabled()]
        seen.append(really_enabled())
    seen.append(gc.isenabled())
    gc.enable()
    assert seen == [True, False, wanted, False, wanted, wanted]


@pytest.mark.cpu_only
def test_a_forked_child_collects_garbage_although_its_parent_was_moving_tensors():
    really_enabled = gc.isenabled
    with open_session(memory_budget=2 * MIB), another_thread_inside(unseen):
        if not (child := os.fork()):
            os._exit(int(really_enabled()))
        paused = not really_enabled()
    assert paused and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_garbage_is_collected_between_batches_although_an_io_thread_is_never_idle():
    places = []
    with open_session(memory_budget=2 * MIB) as session, another_thread_inside(unseen):
        total = torch.zeros(1, device=ACCELERATOR)
        for _ in range(gc.get_threshold()[0] + 1):
            Garbage(total, places)
        before = len(places)
        with session.batch(None):
            after = len(places)
    assert before == 0 < after


class Recording(logging.Handler):
    def __init__(self):
        super().__init__()
        self.seen = []

    def emit(self, record):
        self.seen.append((record.getMessage(), native.is_busy()))


@pytest.fixture
def handler():
    """Once both of Lightning's packages are imported, either's logger may get teraio's messages."""
    loggers, handler = list(map(logging.getLogger, ("lightning.pytorch", "pytorch_lightning"))), Recording()
    with ExitStack() as undo:
        for logger in loggers:
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.addHandler(handler), logger.setLevel(logging.INFO)
        yield handler


def test_messages_are_logged_outside_the_runtime_and_before_the_wait_that_they_explain(handler, monkeypatch):
    def make_plan(*args, real=plan_maker.make_plan, **options):
        last_at_planning.append(handler.seen[-1][0])
        return real(*args, **options)

    last_at_planning = []
    monkeypatch.setattr(plan_maker, "make_plan", make_plan)
    compare(lambda side: side.fit(Model(depth=2), batches(4)))
    ours = [(text, is_busy) for text, is_busy in handler.seen if text.startswith("teraio:")]
    assert len(ours) >= 6 and not any(is_busy for _, is_busy in ours)
    assert "budget" in ours[0][0] and "planning the training step" in last_at_planning[0]


@pytest.mark.timeout(120)
def test_another_thread_may_log_tensors(handler):
    """`logging` formats a record with its handler's lock, and formatting a tensor needs the gate's."""

    def scenario(side):
        model, stop = Model(depth=2), threading.Event()

        def report():
            while not stop.wait(0.001):
                logging.getLogger("lightning.pytorch").info("%s", model.net.blocks[0].norm1.bias[:2].detach())

        reporter = threading.Thread(target=report, daemon=True)
        start = type("Start", (L.Callback,), {"on_train_start": lambda *_: reporter.start()})
        end = type("End", (L.Callback,), {"on_train_end": lambda *_: (stop.set(), reporter.join())})
        return side.fit(model, batches(5), callbacks=[start(), end()])

    compare(scenario)
    assert any(text.startswith("tensor(") for text, _ in handler.seen)


def test_a_warning_from_inside_is_shown_once_the_runtime_has_been_left():
    shown = []
    with open_session(memory_budget=2 * MIB), warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: shown.append((str(message), native.is_busy()))
        locked(
            lambda: (warnings.warn("first", stacklevel=1), postpone(shown.append, "second"), shown.append(0))
        )
    assert shown == [0, ("first", False), "second"]


def test_a_batch_is_looked_into_outside_the_runtime():
    class Lazy(UserDict):
        def __getitem__(self, key):
            busy.append(native.is_busy())
            return super().__getitem__(key)

    busy = []
    with open_session(memory_budget=2 * MIB) as session, session.batch(Lazy(x=torch.ones(1))):
        pass
    assert busy == [False]
