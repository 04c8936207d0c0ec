"""The stand-in catches what it is for: a mistake gives wrong bits or an error, and its fix does not."""

import os
import subprocess
import sys
from collections.abc import Callable

import pytest
import torch
from support import STANDIN

pytestmark = pytest.mark.skipif(not STANDIN, reason="is about the stand-in GPU")

MIB = 1 << 20
CAPACITY = 192 * MIB
TRIALS = 20  # work runs early by chance, and always at the first launch of a shape


def ones() -> torch.Tensor:
    tensor = torch.ones(MIB, device="cuda")
    torch.cuda.synchronize()
    return tensor


def kernel_after_side_stream_copy(careful: bool) -> bool:
    side, host, device = torch.cuda.Stream(), torch.full((MIB,), 2.0).pin_memory(), ones()
    with torch.cuda.stream(side):
        device.copy_(host, non_blocking=True)
    if careful:
        torch.cuda.current_stream().wait_stream(side)
    return bool((device == 2).all())


def side_stream_copy_after_kernel(careful: bool) -> bool:
    side, device = torch.cuda.Stream(), ones().mul_(2)
    if careful:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        return bool((device.cpu() == 2).all())


def host_read_after_copy(careful: bool) -> bool:
    host = torch.zeros(MIB).pin_memory().copy_(ones(), non_blocking=True)
    if careful:
        torch.cuda.current_stream().synchronize()
    return bool((host == 1).all())


def use_after_free(careful: bool) -> bool:
    side, device = torch.cuda.Stream(), ones()
    with torch.cuda.stream(side):
        total = device.sum()
    if careful:
        device.record_stream(side)
    del device
    torch.cuda.current_stream().synchronize()
    side.synchronize()
    return total.item() == MIB


def use_after_release(careful: bool) -> bool:
    owner = torch.ones(16 * MIB, dtype=torch.uint8, device="cuda")
    stale = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), owner.device, owner.nbytes)
    view = owner.new_empty(0).set_(stale)
    if not careful:
        del owner
    torch.cuda.empty_cache()
    try:
        return bool(view.all())
    except RuntimeError:
        return False


def fits(size: int) -> bool:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cuda").is_cuda
    except torch.OutOfMemoryError:
        return False


def out_of_memory(careful: bool) -> bool:
    return fits(CAPACITY // 2 if careful else torch.cuda.mem_get_info()[1] + 1)


def fragmentation(careful: bool) -> bool:
    """A small tensor in a large cached block keeps all of the block from being released."""
    torch.cuda.empty_cache()
    capacity = CAPACITY - torch.cuda.memory_reserved()
    if not careful:
        fits(capacity // 2)
    _small = torch.empty(22 * MIB, dtype=torch.uint8, device="cuda")
    return fits(capacity * 2 // 3)


def test_gradients_match_the_cpu():
    layer = torch.nn.TransformerEncoderLayer(64, 2, 128, dropout=0.0, batch_first=True)
    model, data = (
        torch.nn.Sequential(torch.nn.RMSNorm(64), layer, torch.nn.Linear(64, 1)),
        torch.randn(2, 16, 64),
    )
    expected = torch.autograd.grad(model(data).square().sum(), list(model.parameters()))
    model.cuda()
    for _ in range(2):  # the second time it is queued
        found = torch.autograd.grad(model(data.cuda()).square().sum(), list(model.parameters()))
    assert all(torch.allclose(a.cpu(), b, atol=1e-4) for a, b in zip(found, expected, strict=True))


def count_failures(check: Callable[[bool], bool], careful: bool) -> int:
    failures = 0
    for _ in range(TRIALS):
        failures += not check(careful)
        torch.cuda.synchronize()
    return failures


@pytest.mark.parametrize(
    "check",
    [
        kernel_after_side_stream_copy,
        side_stream_copy_after_kernel,
        host_read_after_copy,
        use_after_free,
        use_after_release,
        out_of_memory,
        fragmentation,
    ],
)
def test_a_mistake_is_caught(check):
    torch.cuda.set_per_process_memory_fraction(CAPACITY / torch.cuda.mem_get_info()[1])
    try:
        assert count_failures(check, careful=False) > TRIALS // 2
        assert count_failures(check, careful=True) == 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_the_timed_drive_has_latency_bandwidth_and_a_write_cache():
    from standin_drive import Drive

    drive = Drive(read=10, write=8, latency=1, cache=30, sustained=2)
    assert [drive.end_of_read(20, 0) for _ in range(2)] == [3, 5]
    assert [drive.end_of_write(16, 0) for _ in range(5)] == [7, 9, 14, 22, 30]  # after the reads
    assert drive.end_of_write(16, 100) == 103


TWO_STREAMS = """
import torch

host = torch.empty(1 << 20, dtype=torch.uint8, pin_memory=True)
device, queue, side = host.cuda(), torch.cuda.Stream(), torch.cuda.Stream()

def upload(stream, count):
    with torch.cuda.stream(stream):
        for _ in range(count):
            device.copy_(host, non_blocking=True)
    return stream.record_event(torch.cuda.Event(enable_timing=True))

upload(side, 1).synchronize()
queued, late = upload(queue, 10), upload(side, 1)
torch.cuda.synchronize()
print(queued.elapsed_time(late))
"""


def test_a_timed_copy_waits_for_all_that_another_stream_has_queued():
    timed = {"STANDIN_GPU_TIMED": "1", "STANDIN_GPU_CARD": "rtx4090", "STANDIN_GPU_SLOWDOWN": "5000"}
    output = subprocess.check_output([sys.executable, "-c", TWO_STREAMS], env=os.environ | timed, text=True)
    copy = MIB / 24e9 * 5000 * 1000  # milliseconds on the timetable
    assert float(output) == pytest.approx(copy, rel=0.1)


LINK = """
import torch
from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.backends.host import measure_host_link

speed = measure_host_link(CudaDevice(torch.device("cuda")), 1 << 20)
print(speed.read, speed.duplex)
"""


def test_directions_that_slow_each_other_are_measured():
    timed = {"STANDIN_GPU_TIMED": "1", "STANDIN_GPU_SLOWDOWN": "500", "STANDIN_GPU_BOTH_WAYS": "0.5"}
    output = subprocess.check_output([sys.executable, "-c", LINK], env=os.environ | timed, text=True)
    assert list(map(float, output.split())) == pytest.approx([24e9 / 500, 1.0], rel=0.1)
