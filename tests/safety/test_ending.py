"""Whatever reads the model at the end of a run, after it, or beside it finds the right bytes."""

import logging
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from lightning_utilities.core import rank_zero
from safetensors.torch import save_file
from support import (
    ACCELERATOR,
    KIB,
    MIB,
    TIGHT,
    Model,
    Net,
    Side,
    adamw,
    assert_same_bits,
    batches,
    bits,
    loss_of,
    run_python,
)
from torch.utils.data import DataLoader

from teraio_lightning import ConfigError, OffloadError, offload
from teraio_lightning.backends import integrity
from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.session import Session

pytestmark = pytest.mark.any_device
OPTIONS = TIGHT | {"offload_dirs": "ssd"}


@pytest.fixture(autouse=True)
def _the_model_does_not_fit_on_the_card(monkeypatch):
    monkeypatch.setattr(CudaDevice, "free_memory", lambda *_: MIB)


def trained(steps=3):
    torch.manual_seed(0)
    net = Net().to(ACCELERATOR)
    train(net, optimizer := adamw(net.parameters()), steps)
    return net, optimizer


def train(net, optimizer, steps):
    for tokens in batches(steps):
        loss_of(net(tokens := tokens.to(ACCELERATOR)), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


AT_EXIT = """
import atexit, sys
atexit.register(lambda: torch.save((net.state_dict(), optimizer.state_dict()), sys.argv[1]))
import torch
torch.manual_seed(0)
net = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(12))).to(sys.argv[2])
optimizer = torch.optim.AdamW(net.parameters())
for _ in range(3):
    net(torch.ones(4, 1024, device=sys.argv[2])).sum().backward()
    optimizer.step()
"""


def test_an_exit_handler_saves_the_model():
    Path("job.py").write_text(AT_EXIT)
    run_python("job.py", "stock.pt", ACCELERATOR)
    budget = "32MiB" if ACCELERATOR == "cpu" else "160MiB"
    flags = "--memory-budget", budget, "--host-memory", "32MiB", "--offload-dirs", "ssd"
    done = run_python("-m", "teraio_lightning", "run", *flags, "job.py", "ours.pt", ACCELERATOR)
    assert (
        "plan frozen" in done.stderr
        and "nothing is offloaded" not in done.stderr
        and "Traceback" not in done.stderr
    )
    assert_same_bits(torch.load("ours.pt"), torch.load("stock.pt"))


def test_a_log_line_that_cannot_be_written_loses_nothing():
    class Broken(logging.Handler):
        def emit(self, record):
            if "measured" in record.getMessage():
                raise BrokenPipeError

    logger, handler, models = rank_zero.log, Broken(), []
    for options in (None, TIGHT):
        torch.manual_seed(0)
        models.append(model := Model())
        model.on_train_end = lambda: logger.addHandler(handler)
        try:
            Side(options).fit(model, batches(4))
            assert options is None
        except BrokenPipeError:
            pass
        finally:
            logger.removeHandler(handler)
    assert_same_bits(models[1].state_dict(), models[0].state_dict())


def test_views_earlier_state_dicts_and_subclasses_follow_the_model():
    class Marked(torch.nn.Parameter):
        pass

    with offload(**OPTIONS) as run:
        net = Net().to(ACCELERATOR)
        net.head.weight = Marked(net.head.weight.detach())
        state, large, small = (
            net.state_dict(),
            net.head.weight.detach()[3:].t(),
            net.blocks[0].out.bias.detach()[2:],
        )
        train(net, adamw(net.parameters()), 3)
    assert run.stats.ssd_read_bytes and all(weight.is_cpu for weight in net.parameters())
    with torch.no_grad():
        for weight in net.parameters():
            weight.fill_(7)
    assert type(net.head.weight) is Marked and all(
        (view == 7).all() for view in (large, small, *state.values())
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize("ends", [False, True], ids=["training goes on", "the session ends"])
def test_a_forked_saver_writes_the_model_as_it_was(ends):
    expected, context = bits(trained()[0].state_dict()), multiprocessing.get_context("fork")
    go = context.Event()
    with offload(**OPTIONS):
        net, optimizer = trained()
        saver = context.Process(target=lambda: (go.wait(), torch.save(net.state_dict(), "saved.pt")))
        saver.start()
        train(net, optimizer, 2)
        if not ends:
            go.set(), saver.join()
            drive = Session.current.store.files[0].drive
            held = drive.extents.end
            train(net, optimizer, 3)
            assert drive.extents.end <= held and not Session.current.store._lent
    go.set(), saver.join()
    assert bits(torch.load("saved.pt")) == expected


@pytest.mark.cpu_only
def test_a_persistent_worker_keeps_its_offloaded_data():
    with offload(**OPTIONS):
        rows = [torch.full((4 * KIB,), float(number)) for number in range(8)]
        net, optimizer = trained()
        loader = DataLoader(
            rows, None, num_workers=1, persistent_workers=True, collate_fn=lambda row: row.unique().item()
        )
        assert list(loader) == list(range(8))
        for row in rows:
            row.zero_()  # in this process alone
        train(net, optimizer, 2)
        assert list(loader) == list(range(8))


def open_offload_file():
    return os.open(f"/proc/self/fd/{Session.current.store.files[0].drive.fd}", os.O_RDWR)


def corrupt(descriptor):
    for offset in range(0, 16 * MIB, 16 * KIB):
        os.pwrite(descriptor, bytes([os.pread(descriptor, 1, offset)[0] ^ 1]), offset)
    os.fsync(descriptor)
    os.close(descriptor)


ROUTES_OUT = {
    "torch.save": lambda state: torch.save(state, "saved"),
    "legacy": lambda state: torch.save(state, "saved", _use_new_zipfile_serialization=False),
    "safetensors": lambda state: save_file(state, "saved"),
    "numpy": lambda state: [tensor.cpu().numpy() for tensor in state.values()],
    "tolist": lambda state: [tensor.tolist() for tensor in state.values()],
}


@pytest.mark.parametrize("route", ROUTES_OUT)
def test_one_changed_bit_reaches_no_checkpoint_during_the_run_or_after_the_error(route):
    with pytest.raises(OffloadError, match="checksum"), offload(**OPTIONS):
        net, _ = trained()
        corrupt(open_offload_file())
        ROUTES_OUT[route](net.state_dict())
        pytest.fail("the damage went unnoticed")
    with pytest.raises(OffloadError, match="checksum"):
        torch.save(net.state_dict(), "saved")


@pytest.mark.parametrize("route", ["torch.save", "legacy", "safetensors"])
def test_one_changed_bit_reaches_no_checkpoint_after_the_run(route):
    with offload(**OPTIONS):
        (net, _), file = trained(), open_offload_file()
    ROUTES_OUT[route](net.state_dict())
    corrupt(file)
    with pytest.raises(OffloadError, match="checksum"):
        ROUTES_OUT[route](net.state_dict())


def test_a_drive_too_full_to_measure_is_named(monkeypatch, tmp_path):
    def fallocate(fd, offset, length):
        if offset + length > 100 * MIB:
            raise OSError(28, "No space left on device")
        real(fd, offset, length)

    real = os.posix_fallocate
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so that it has not been measured
    monkeypatch.setattr(os, "posix_fallocate", fallocate)
    with (
        pytest.raises(ConfigError, match=r"measure the drive under .*ssd: No space.*offload_dirs"),
        offload(**OPTIONS),
    ):
        trained()


@pytest.mark.cpu_only
def test_children_that_have_ended_leave_no_descriptor():
    with offload(offload_dirs="ssd"):
        counts = []
        for _ in range(20):
            if not (child := os.fork()):
                os._exit(0)
            os.waitpid(child, 0)
            counts.append(len(os.listdir("/proc/self/fd")))
    assert max(counts) <= counts[0]


@pytest.mark.cpu_only
def test_each_save_verifies_a_loaded_tensor_once_for_all_its_views(monkeypatch):
    def counting(*arguments, real=integrity.host_sums):
        checks.append(arguments)
        return real(*arguments)

    torch.save(torch.ones(64, 8 * KIB), "features.pt")
    with offload(**OPTIONS):
        rows, checks = list(torch.load("features.pt")), []
        monkeypatch.setattr(integrity, "host_sums", counting)
        for count in (1, 2):
            torch.save(rows, "rows.pt")
            assert len(checks) == count
        assert len({row.untyped_storage().data_ptr() for row in rows}) == 1 and len(checks) == 2
