"""An exception or a signal at any line of training or teardown leaves a whole model that resumes."""

import gc
import io
import random
import signal
import sys
from contextlib import contextmanager, nullcontext

import lightning as L
import pytest
import torch
from support import ACCELERATOR, MIB, TIGHT, Model, Side, adamw, assert_same_bits, batches, loss_of

from teraio_lightning import offload
from teraio_lightning.backends.cuda import CudaDevice

pytestmark = pytest.mark.any_device

STEPS, LEARNING_RATE = 4, 1e-3
OPTIONS = TIGHT | {"memory_budget": MIB, "offload_dirs": "ssd"}


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--interruptions")))


@pytest.fixture(autouse=True)
def _the_model_does_not_fit_on_the_card(monkeypatch):
    monkeypatch.setattr(CudaDevice, "free_memory", lambda *_: MIB)


class Job:
    """Keeps what a user would have after it has failed. `on_phase` hears when training and teardown start."""

    def __init__(self, entry, host_memory=0, on_phase=lambda name: None):
        L.seed_everything(0, verbose=False)
        self.model, self.optimizer = Model(depth=2), None
        self.entry, self.on_phase, self.options = entry, on_phase, OPTIONS | {"host_memory": host_memory}
        self.states = []

    def run(self, offloading=True):
        getattr(self, self.entry)(offloading)

    def trainer(self, offloading):
        def keep(parameters):
            self.optimizer = adamw(parameters)
            return self.optimizer

        self.model.make_optimizer = keep
        self.model.on_train_batch_start = lambda _, index: self.start_step(index, offloading)
        self.model.on_train_end = lambda: self.start_step(STEPS, offloading)
        Side(self.options if offloading else None).fit(self.model, batches(STEPS))

    def loop(self, offloading):
        with offload(**self.options) if offloading else nullcontext():
            self.optimizer = adamw(self.model.to(ACCELERATOR).parameters())
            for index, tokens in enumerate(batches(STEPS)):
                self.start_step(index, offloading)
                loss_of(self.model.net(tokens := tokens.to(ACCELERATOR)), tokens).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()
            self.start_step(STEPS, offloading)

    def start_step(self, index, offloading):
        if not offloading:
            self.states.append(self.saved())
        elif index in (1, STEPS):
            self.on_phase("training" if index == 1 else "teardown")

    def saved(self):
        torch.save((self.model.state_dict(), self.optimizer.state_dict()), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@contextmanager
def at_a_line(action):
    """Yields a function that has `action` called after so many lines of teraio, and the count so far."""
    state = {"left": -1, "lines": 0}

    def tracer(frame, event, _):
        name = frame.f_code.co_filename
        if "teraio_lightning" not in name or "/planner/" in name:  # which touches no tensor, at great length
            return None
        if event == "line":
            state["lines"] += 1
            state["left"] -= 1
            if state["left"] == 0:
                sys.settrace(None)
                action()
        return tracer

    def start(lines):
        state.update(left=lines, lines=0)
        sys.settrace(tracer)

    try:
        # On a GPU, backward would run on a thread that is not traced.
        with torch.autograd.set_multithreading_enabled(False):
            yield start, state
    finally:
        sys.settrace(None)


_KNOWN = {}


def stock_and_lines(entry, host_memory):
    """Stock's state before each step and at the end, and the lines of teraio that each phase runs."""
    if (entry, host_memory) not in _KNOWN:
        (stock := Job(entry)).run(offloading=False)
        lines = {}
        with at_a_line(tuple) as (start, state):
            Job(entry, host_memory, lambda _: (lines.update(training=state["lines"]), start(-1))).run()
        _KNOWN[entry, host_memory] = stock.states, lines | {"teardown": state["lines"]}
    return _KNOWN[entry, host_memory]


def interrupted(seed, action, expected):
    """Returns the job that `action` has ended with the `expected` exception, and stock's states."""
    entry, phase = ("trainer", "loop")[seed % 2], ("training", "teardown")[seed // 2 % 2]
    states, lines = stock_and_lines(entry, host_memory := (0, MIB // 2)[seed // 4 % 2])
    line = random.Random(seed).randrange(1, lines[phase])
    while line:
        with at_a_line(lambda: action(job)) as (start, state):  # noqa: B023
            job = Job(entry, host_memory, lambda name: name == phase and start(line))  # noqa: B023
            try:
                job.run()
            except expected:
                return job, states
        assert state["left"], "the exception was swallowed"
        line = line * 3 // 4  # this run was shorter
    raise AssertionError("no line was interrupted")


def assert_resumes(weights, optimizer_state):
    model = Model(depth=2)
    model.load_state_dict(weights)
    with offload(**OPTIONS):
        (optimizer := adamw(model.to(ACCELERATOR).parameters())).load_state_dict(optimizer_state)
        tokens = next(iter(batches())).to(ACCELERATOR)
        loss_of(model.net(tokens), tokens).backward()
        optimizer.step()
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_an_exception(seed):
    def fail(_):
        raise MemoryError("injected")

    job, states = interrupted(seed, fail, MemoryError)
    weights, optimizer_state = job.saved()
    steps = [int(state["step"]) for state in optimizer_state["state"].values()]
    if min(steps) == max(steps) and all(map(torch.equal, weights.values(), states[steps[0]][0].values())):
        assert_same_bits(optimizer_state, states[steps[0]][1])
    else:  # it came inside the update, which leaves stock's half done too
        for ours, stock in zip(weights.values(), states[max(steps)][0].values(), strict=True):
            assert (ours - stock).abs().max() < 2 * LEARNING_RATE
    del job
    assert_resumes(weights, optimizer_state)


def test_a_signal_whose_handler_saves_and_exits(seed):
    def preempt(job):
        signal.signal(signal.SIGUSR1, lambda *_: (saved.append(job.saved()), sys.exit(3)))
        signal.raise_signal(signal.SIGUSR1)

    saved = []
    try:
        _, states = interrupted(seed, preempt, SystemExit)
    finally:
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    assert_same_bits(saved[0], states[int(saved[0][1]["state"][0]["step"])])
    assert_resumes(*saved[0])


def test_the_users_signal_and_collector_settings_stay_theirs():
    def handler(*_):
        return

    thresholds, before = gc.get_threshold(), signal.getsignal(signal.SIGINT)
    with offload(**OPTIONS):
        assert signal.signal(signal.SIGUSR2, handler) == signal.SIG_DFL
        assert signal.getsignal(signal.SIGUSR2) is handler and signal.getsignal(signal.SIGINT) is before
        Job("loop").run(offloading=False)
        assert gc.get_threshold() == thresholds and gc.isenabled()
    assert signal._signal.getsignal(signal.SIGINT) is before
    assert signal._signal.signal(signal.SIGUSR2, signal.SIG_DFL.value) is handler
