"""No fault hangs training or damages a tensor silently."""

import errno
import gc
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import lightning as L
import psutil
import pytest
import torch
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from support import (
    ACCELERATOR,
    KIB,
    MIB,
    ROOT,
    TIGHT,
    Model,
    Side,
    assert_same_bits,
    batches,
    compare,
    evict_everything,
    open_session,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from teraio_lightning import ConfigError, OffloadError
from teraio_lightning.backends import io_threads
from teraio_lightning.backends.drive import Drive
from teraio_lightning.gate.library import native
from teraio_lightning.session import Session

READ = Drive.read


class At(L.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action()


def fail(error):
    def raiser(*_):
        raise error

    return raiser


def stock_state(steps):
    L.seed_everything(0, verbose=False)
    return Side(None).fit(Model(), batches(steps))


def fit_until_it_fails(expected, match, action, step=3, **options):
    L.seed_everything(0, verbose=False)
    model = Model()
    trainer = Side(TIGHT | options).trainer(
        enable_checkpointing=True, callbacks=[At(step, action), OnExceptionCheckpoint(".", "rescued")]
    )
    with pytest.raises(expected, match=match):
        trainer.fit(model, batches(8))
    return trainer


@pytest.mark.any_device
@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "No space left"), OSError(errno.EIO, "I/O error"), SystemExit("thread dies")],
    ids=str,
)
def test_after_a_failed_write_a_whole_checkpoint_can_be_saved(monkeypatch, error):
    trainer = fit_until_it_fails(
        OffloadError, "can still be saved", lambda: monkeypatch.setattr(Drive, "write", fail(error))
    )
    trainer.save_checkpoint("later.ckpt")
    weights, (optimizer_state,) = stock_state(trainer.global_step)
    for path in ("rescued.ckpt", "later.ckpt"):
        saved = torch.load(path)
        assert_same_bits(
            (saved["state_dict"], saved["optimizer_states"][0]["state"]), (weights, optimizer_state)
        )


def test_a_disk_that_cannot_grow(monkeypatch):
    monkeypatch.setattr("teraio_lightning.backends.drive._GROWTH", 4 * KIB)
    full = fail(OSError(errno.ENOSPC, "No space left"))
    trainer = fit_until_it_fails(
        OffloadError, "Free space", lambda: monkeypatch.setattr(os, "posix_fallocate", full), step=1
    )
    assert_same_bits(trainer.lightning_module.state_dict(), stock_state(trainer.global_step)[0])


def test_free_space_is_checked_up_front(monkeypatch):
    monkeypatch.setattr(Drive, "free_space", lambda _: 100 * KIB)
    with pytest.raises(ConfigError, match=r"needs at least .* is free"):
        Side(TIGHT).fit(Model())


def test_short_reads_and_writes_are_continued(monkeypatch):
    for name in ("preadv", "pwritev"):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda fd, views, at, real=real: real(fd, [views[0][: 32 * KIB]], at))
    compare(lambda side: side.fit(Model(), batches(3)))


@pytest.mark.any_device
@pytest.mark.parametrize(
    "read", [lambda *_: 0, fail(OSError(errno.EIO, "I/O error"))], ids=["truncated", "error"]
)
def test_a_failed_read(monkeypatch, read):
    with pytest.warns(UserWarning, match="was not saved"):
        trainer = fit_until_it_fails(
            OffloadError, "Reading .* failed", lambda: monkeypatch.setattr(os, "preadv", read)
        )
    assert_no_checkpoint(trainer)


@pytest.mark.any_device
def test_a_read_that_has_failed_before_its_operator_waits_is_tried_again(monkeypatch):
    def fail_once(record, *rest):
        handlers["read"] = read
        with monkeypatch.context() as patch:
            patch.setattr(Drive, "read", fail(OSError(errno.EIO, "I/O error")))
            read(record, *rest)
            session.memory.residency.wait(record)

    with open_session(memory_budget=MIB, min_tensor_size=KIB) as session:
        tensor, handlers = torch.ones(4 * KIB, device=ACCELERATOR), session.executor.handlers
        evict_everything(session)
        read, handlers["read"] = handlers["read"], fail_once
        tensor += 1
        evict_everything(session)
        assert session.memory.residency.read_failure and tensor.cpu().unique().tolist() == [2]


def assert_no_checkpoint(trainer):
    with pytest.raises(OffloadError, match="was not saved"):
        trainer.save_checkpoint("later.ckpt")
    assert not list(Path().glob("*.ckpt"))


@pytest.mark.any_device
def test_a_failed_read_at_teardown(monkeypatch):
    model = Model(depth=1)
    model.on_train_end = lambda: (
        evict_everything(Session.current),
        monkeypatch.setattr(Drive, "read", fail(OSError(errno.EIO, "I/O error"))),
    )
    trainer = Side(TIGHT | {"memory_budget": 64 * MIB}).trainer()
    with pytest.raises(OffloadError, match=r"Reading .* failed"):
        trainer.fit(model, batches(2))
    assert_no_checkpoint(trainer)


def test_resuming_makes_the_model_trusted_again(monkeypatch):
    def break_the_drive():
        trainer.save_checkpoint("good/model.ckpt")
        monkeypatch.setattr(Drive, "read", fail(OSError(errno.EIO, "I/O error")))

    breaker, model = At(1, break_the_drive), Model()
    trainer = Side(TIGHT).trainer(callbacks=[breaker])
    with pytest.raises(OffloadError):
        trainer.fit(model, batches(3))
    monkeypatch.setattr(Drive, "read", READ)
    breaker.step = None
    trainer.fit(model, batches(3), ckpt_path="good/model.ckpt")
    trainer.save_checkpoint("later.ckpt")
    assert torch.load("later.ckpt")["global_step"] > 1


@pytest.mark.any_device
def test_a_read_that_fails_once_is_tried_again(monkeypatch):
    real, failures = Drive.read, []

    def flaky(*arguments):
        if failures:
            raise failures.pop()
        real(*arguments)

    monkeypatch.setattr(Drive, "read", flaky)
    arm = At(3, lambda: Session.current and failures.append(OSError("once")))
    compare(lambda side: side.fit(Model(), callbacks=[arm]))
    assert not failures


@pytest.mark.parametrize("direction", ["read", "write"])
def test_a_hung_thread(monkeypatch, direction):
    release = threading.Event()
    monkeypatch.setattr(io_threads, "HANG_SECONDS", 1.0)
    try:
        hang = lambda: monkeypatch.setattr(Drive, direction, lambda *_: release.wait())  # noqa: E731
        trainer = fit_until_it_fails(OffloadError, "progress|responding", hang)
    finally:
        release.set()
    if direction == "write":
        assert_same_bits(trainer.lightning_module.state_dict(), stock_state(trainer.global_step)[0])


def test_checksums_catch_corruption():
    def corrupt():
        drive = Session.current.store.files[0].drive
        with open(f"/proc/self/fd/{drive.fd}", "r+b") as file:
            file.write(os.urandom(drive.extents.end))

    compare(lambda side: side.fit(Model(), batches(3)), checksums=True)
    with pytest.raises(OffloadError, match="checksum"):
        Side(TIGHT | {"checksums": True}).fit(Model(), callbacks=[At(3, corrupt)])


class Corruptible(L.Callback):
    def on_train_start(self, *_):
        self.drive = os.open(f"/proc/self/fd/{Session.current.store.files[0].drive.fd}", os.O_RDWR)

    def corrupt(self):
        os.write(self.drive, b"\x7f" * 16 * MIB)
        os.close(self.drive)


@pytest.mark.any_device
def test_checksums_catch_corruption_as_training_ends():
    drive = Corruptible()
    drive.on_train_end = lambda *_: drive.corrupt()
    trainer = Side(TIGHT | {"checksums": True}).trainer(callbacks=[drive])
    with pytest.raises(OffloadError, match="checksum"):
        trainer.fit(Model(), batches(2))
    assert_no_checkpoint(trainer)


@pytest.mark.any_device
def test_checksums_catch_corruption_after_training():
    drive, model = Corruptible(), Model()
    trainer = Side(TIGHT | {"checksums": True}).trainer(callbacks=[drive])
    trainer.fit(model, batches(2))
    model.net.head.weight.data.zero_()  # which is no corruption
    trainer.save_checkpoint("sound.ckpt")
    drive.corrupt()
    for use in (lambda: trainer.save_checkpoint("corrupt.ckpt"), lambda: Side(TIGHT).fit(model)):
        with pytest.raises(OffloadError, match="checksum"):
            use()
    assert not Path("corrupt.ckpt").exists()


class FailAtOperator(TorchDispatchMode):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count -= 1
        if self.count == 0:
            raise ZeroDivisionError
        return func(*args, **(kwargs or {}))


@pytest.mark.any_device
@pytest.mark.parametrize("count", [40, 200, 330])
def test_an_exception_anywhere_leaves_the_model_whole(count):
    class Failing(Model):
        def optimizer_step(self, *arguments):
            with FailAtOperator(count if self.global_step == 3 else -1):
                super().optimizer_step(*arguments)

    def scenario(side):
        model = Failing()
        with pytest.raises(ZeroDivisionError):
            side.fit(model)
        return model.state_dict(), model.cpu().net(next(iter(batches())))

    compare(scenario)


@pytest.mark.parametrize("seed", range(6))
def test_ctrl_c_at_any_line_of_the_runtime(seed):
    class Interrupt(Model):
        def training_step(self, tokens, batch_idx):
            if batch_idx == 3:
                sys.settrace(tracer)
            return super().training_step(tokens, batch_idx)

    lines = [random.Random(seed).randrange(1, 20_000)]

    def tracer(frame, event, _):
        if "teraio_lightning" not in frame.f_code.co_filename:
            return None
        lines[0] -= event == "line"
        if lines[0] == 0:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)
        return tracer

    L.seed_everything(0, verbose=False)
    model, handler = Interrupt(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit):
            Side(TIGHT).fit(model)
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, handler)
    assert_same_bits(model.state_dict(), stock_state(3)[0])


def test_sigterm_stops_cleanly():
    trainer = fit_until_it_fails(SystemExit, None, lambda: signal.raise_signal(signal.SIGTERM))
    assert_same_bits(torch.load("rescued.ckpt")["state_dict"], stock_state(trainer.global_step)[0])


@pytest.mark.any_device
def test_slurm_requeue_saves_between_operators(monkeypatch):
    @torch.library.custom_op("teraio_tests::signalling", mutates_args=())
    def signalling(x: torch.Tensor) -> None:
        signal.raise_signal(signal.SIGUSR1)

    class Signalled(Model):
        def on_train_batch_end(self, *_):
            if self.global_step == 1:
                signalling(torch.ones(1))

    busy = []
    monkeypatch.setattr(
        L.Trainer,
        "save_checkpoint",
        lambda *_: busy.append(native.is_busy() or Session.current.executor.batch.size is not None),
    )
    monkeypatch.setattr("lightning.pytorch.trainer.connectors.signal_connector.call", lambda *_, **__: 0)
    for name in ("SLURM_JOB_ID", "SLURM_NODEID", "SLURM_LOCALID"):
        monkeypatch.setenv(name, "0")
    Side(TIGHT).fit(Signalled(depth=1), batches(2), plugins=[SLURMEnvironment()])
    assert busy == [False]


def test_files_are_private_and_vanish_after_kill_9(tmp_path):
    script = """
from support import *
model = Model()
model.on_train_epoch_end = lambda: (print("ready", flush=True), input())
Side(TIGHT).fit(model, batches(1))"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen([sys.executable, "-c", script], env=environment, stdin=-1, stdout=-1) as job:
        assert job.stdout.readline() == b"ready\n"
        (descriptor,) = (fd for fd in Path(f"/proc/{job.pid}/fd").iterdir() if "teraio-" in os.readlink(fd))
        status = descriptor.stat()
        job.kill()
    assert status.st_size > MIB and status.st_mode & 0o777 == 0o600 and status.st_nlink == 0
    assert os.listdir(tmp_path / "ssd") == []


def test_a_crash_while_saving_keeps_the_previous_checkpoint():
    class Unpicklable:
        def __reduce__(self):
            raise OSError("crash")

    trainer = Side(TIGHT).trainer()
    trainer.fit(Model(), batches(1))
    trainer.save_checkpoint("saved/model.ckpt")
    shutil.copy("saved/model.ckpt", "expected.ckpt")
    trainer.lightning_module.on_save_checkpoint = lambda checkpoint: checkpoint.update(extra=Unpicklable())
    with pytest.raises(OSError, match="crash"):
        trainer.save_checkpoint("saved/model.ckpt")
    assert Path("saved/model.ckpt").read_bytes() == Path("expected.ckpt").read_bytes()
    assert os.listdir("saved") == ["model.ckpt"]


def test_nothing_grows_over_2000_steps():
    class Tiny(Model):
        def __init__(self):
            super().__init__(torch.nn.Sequential(*(torch.nn.Linear(48, 48, bias=False) for _ in range(2))))

        def training_step(self, tokens, batch_idx):
            return self.net(tokens.float()).square().mean()

        def on_train_batch_end(self, *_):
            if self.global_step in (300, 2000):
                self.trainer.callbacks[0].steps.clear()
                gc.collect()
                process, session = psutil.Process(), Session.current
                flat = process.num_fds(), threading.active_count(), session.store.files[0].drive.size
                mappings = len(Path("/proc/self/maps").read_text().splitlines())
                samples.append(
                    (
                        flat,
                        len(gc.get_objects()),
                        mappings,
                        process.memory_info().rss,
                        session.stats.traffic.ssd_read,
                    )
                )

    samples, threads, descriptors = [], threading.active_count(), psutil.Process().num_fds()
    repeating = DataLoader(list(batches(10)) * 200, batch_size=None)
    Side({"memory_budget": 60 * KIB, "min_tensor_size": 4 * KIB}).fit(Tiny(), repeating)
    (flat, objects, mappings, memory, read), late = samples
    assert (
        late[0] == flat and late[1] < objects + 500 and late[2] < mappings + 50 and late[3] < memory + 4 * MIB
    )
    assert late[4] > 5 * read > 0
    assert threading.active_count() <= threads and psutil.Process().num_fds() <= descriptors
