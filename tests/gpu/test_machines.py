"""What real PCs do and the stand-in does not, imitated one at a time."""

import ctypes
import threading
from contextlib import closing
from pathlib import Path

import lightning as L
import pytest
import torch
from cuda_support import BUDGET, DATA, OPTIONS, delayed_model
from support import MIB, Model, batches, compare, open_session

from teraio_lightning.backends import cuda_allocator, open_device
from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.backends.store import Store
from teraio_lightning.runtime import plan_maker
from teraio_lightning.tools import doctor, proof
from teraio_lightning.torch_private import allocator_settings


def fit_small(side):
    return side.fit(Model(depth=2), batches(4))


@pytest.mark.small_budget
def test_a_driver_that_pins_little(monkeypatch):
    """The staging buffers get what there is, and the plan is for the rate of unpinned memory."""
    register, measure, pinned, measured = CudaDevice.register, plan_maker.measure_host_link, [], []

    def limited(device, memory, start, size):
        if sum(pinned) + size > 144 * MIB:
            raise OSError(12, "could not pin host memory")
        pinned.append(size)
        return register(device, memory, start, size)

    monkeypatch.setattr(CudaDevice, "register", limited)
    monkeypatch.setattr(
        plan_maker, "measure_host_link", lambda *a, **k: measured.append(k) or measure(*a, **k)
    )
    with pytest.warns(UserWarning, match="of the host tier is page-locked"):
        compare(fit_small, host_memory="1GiB")
    assert pinned[:8] == [16 * MIB] * 8 and measured == [{"pinned": False}]


@pytest.mark.small_budget(room=32 * MIB)
def test_a_driver_without_expandable_segments(monkeypatch):
    def allocate(size, device):
        if allocator_settings()[1]:
            raise RuntimeError("CUDA driver error: operation not supported")
        return real(size, device)

    class Checking(L.Callback):
        def on_train_batch_end(self, *_):
            assert not allocator_settings()[1]

    real = cuda_allocator.new_storage
    monkeypatch.setattr(cuda_allocator, "new_storage", allocate)
    with pytest.warns(UserWarning, match="cannot make expandable segments"):
        compare(lambda side: side.fit(Model(depth=2), batches(4), callbacks=[Checking()]))


def test_a_geforce_card_is_not_told_to_install_gds(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA GeForce RTX 4090")
    with closing(Store(open_device(torch.device("cuda")), [Path("ssd")])) as store:
        assert "the right path for this card" in store.paths[0] and "install" not in store.paths[0]


class OtherProgram:
    """Takes all of the card but `leaves` bytes, unseen by PyTorch's allocator."""

    def __init__(self, leaves):
        torch.cuda.empty_cache()
        self.runtime, self.memory = ctypes.CDLL(None), ctypes.c_void_p()
        size = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - leaves
        size = min(size, torch.cuda.mem_get_info()[0])
        assert self.runtime.cudaMalloc(ctypes.byref(self.memory), ctypes.c_size_t(size)) == 0

    def end(self):
        self.runtime.cudaFree(self.memory)


@pytest.mark.whole_card
def test_a_program_that_takes_memory_in_mid_run_only_slows_the_job():
    class Display(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2 and (session := getattr(trainer.strategy, "session", None)):
                session.memory.exclusively(session.memory.evict_all)
                others.append(OtherProgram(leaves=BUDGET - 80 * MIB))

        def on_train_end(self, *_):
            while others:
                others.pop().end()

    others = []
    watch = compare(lambda side: side.fit(delayed_model(), DATA(4), callbacks=[Display()]), **OPTIONS)
    assert watch.session.stats.usable < BUDGET - 80 * MIB


@pytest.mark.whole_card
def test_an_operator_waits_for_a_program_that_has_taken_its_memory():
    with open_session(**OPTIONS):
        (
            ending := threading.Timer(1, OtherProgram(leaves=torch.cuda.memory_reserved() + 20 * MIB).end)
        ).start()
        with pytest.warns(UserWarning, match="Another program"):
            assert torch.ones(100 * MIB, dtype=torch.uint8, device="cuda")[-1].item() == 1
        ending.join()


@pytest.mark.slow
def test_doctor(monkeypatch):
    monkeypatch.setattr(proof, "_BLOCKS", 12)
    lines, news = zip(*doctor.examine([Path("ssd")], 0.1), strict=True)
    assert all(news) and sum("the same bits" in line for line in lines) == 2, lines
    assert any(line.startswith("link to page-locked RAM: up") for line in lines)
