"""The host tier is pinned as it is used, and stays out of forked workers."""

import os
import threading
import weakref
from pathlib import Path

import pytest
import torch
from support import MIB, STANDIN, Model, batches, compare, evict_everything, open_session, record_of

from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.gate.library import native
from teraio_lightning.libc import Mapping
from teraio_lightning.session import _at_exit


def with_a_host_tier():
    return open_session(memory_budget=400 * MIB, host_memory=8192 * MIB, offload_dirs="none")


def round_trip(session, size):
    expected = torch.arange(size // 4, dtype=torch.int32)
    tensor = expected.cuda()
    evict_everything(session)
    return record_of(session, tensor).host_end and torch.equal(tensor.cpu(), expected)


@pytest.mark.skipif(not STANDIN, reason="CUDA does not tell how much is pinned")
def test_only_what_is_used_is_pinned():
    before = STANDIN.pinned_bytes()
    with with_a_host_tier() as session:
        assert STANDIN.pinned_bytes() == before
        assert round_trip(session, 3 * MIB) and round_trip(session, 70 * MIB)  # which spans two slabs
        assert 73 * MIB <= STANDIN.pinned_bytes() - before <= 400 * MIB
    assert STANDIN.pinned_bytes() == before


def test_a_tensor_that_fits_no_single_gap_still_stays_off_the_drive():
    with open_session(memory_budget=400 * MIB, host_memory=80 * MIB) as session:
        others = []
        for value in range(5):
            others.append(torch.full((16 * MIB,), value, dtype=torch.uint8, device="cuda"))
            evict_everything(session)
        del others[::2]
        expected = torch.arange(10 * MIB + 3, dtype=torch.int32)
        tensor = expected.cuda()
        evict_everything(session)
        copy = session.store.keep_in_host(native.lend_host_copy(record_of(session, tensor)))
        assert len(copy.pieces) == 3 and session.stats.traffic.ssd_written == 0
        session.memory.device.finish_copies()  # as teardown does, since evicting never holds up the host
        mapped = torch.empty(0, dtype=torch.int32).set_(session.memory.store.map(copy))
        assert torch.equal(mapped, expected) and torch.equal(tensor.cpu(), expected)
        assert [other.cpu().unique().tolist() for other in others] == [[1], [3]]


def test_pinning_does_not_hold_up_the_trainer(monkeypatch):
    threads, register = set(), CudaDevice.register
    monkeypatch.setattr(
        CudaDevice, "register", lambda *args: (threads.add(threading.current_thread()), register(*args))[1]
    )
    with with_a_host_tier() as session:
        assert round_trip(session, MIB)
    assert threads and threading.current_thread() not in threads


def test_no_thread_is_left_in_the_driver_when_python_exits():
    def is_pinning():
        return any(thread.name == "teraio pinning" for thread in threading.enumerate())

    with open_session(memory_budget=400 * MIB, host_memory=1024 * MIB) as session:
        early = torch.ones(MIB, device="cuda")
        evict_everything(session)
        assert is_pinning()
        _at_exit()
        late = [torch.full((16 * MIB,), float(value), device="cuda") for value in range(3)]  # a later handler
        evict_everything(session)
        assert not is_pinning() and record_of(session, late[0]).host_end
        assert [float(tensor[-1]) for tensor in (early, *late)] == [1, 0, 1, 2]


def test_a_forked_worker_does_not_get_the_pinned_memory():
    def is_mapped(address):
        spans = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)

    with with_a_host_tier() as session:
        address = session.store.host.memory.address + 32 * MIB
        assert round_trip(session, MIB) and is_mapped(address)
        if not (child := os.fork()):
            os._exit(is_mapped(address))
        assert os.waitpid(child, 0)[1] == 0


def test_memory_that_cannot_be_pinned_still_serves(monkeypatch):
    def refuse(*_):
        raise OSError(12, "could not pin host memory")

    monkeypatch.setattr(CudaDevice, "register", refuse)
    with pytest.warns(UserWarning, match="of the host tier is page-locked"), with_a_host_tier() as session:
        assert round_trip(session, MIB)


def test_memory_that_was_never_unpinned_keeps_its_address():
    device = CudaDevice(torch.device("cuda"))
    forgotten = weakref.ref(memory := Mapping(MIB))
    unregister = weakref.ref(device.register(memory, 0, MIB))
    del memory
    assert unregister() is None and forgotten() is not None
    for _ in range(8):  # the kernel would give one of these the same address
        device.register(Mapping(MIB), 0, MIB)()


def test_checksums_get_memory_although_the_allocator_is_at_its_cap():
    device = CudaDevice(torch.device("cuda"))
    device.start(torch.cuda.memory_reserved() + 4 * MIB)
    try:
        held = []
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                held.append(torch.ones(512, dtype=torch.uint8, device="cuda"))
        assert device.run_small(lambda: held[0].sum()).item() == 512
    finally:
        device.stop()


@pytest.mark.small_budget
@pytest.mark.parametrize(("host_memory", "stays_in_ram"), [("64MiB", True), ("2MiB", False)])
def test_a_model_that_leaves_ample_ram_is_not_written_to_the_drive_at_the_end(host_memory, stays_in_ram):
    def train_twice(side):
        side.fit(model := Model(), batches(3))
        maps = Path("/proc/self/maps").read_text()
        mapped.append(str(Path("ssd").absolute()) in maps)
        return side.fit(model, batches(3))

    mapped = []
    compare(train_twice, host_memory=host_memory)
    assert mapped == [False, not stays_in_ram]
