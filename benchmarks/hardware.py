"""Measures what the stand-in GPU and the planner assume of a real GPU, its link and its driver."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from statistics import median

import torch

from teraio_lightning.backends import open_device
from teraio_lightning.libc import Mapping
from teraio_lightning.torch_private import set_allocator_settings

MIB, GIB = 1 << 20, 1 << 30


def seconds(work: Callable[[], object], repeats: int = 5) -> float:
    found = []
    for _ in range(repeats + 1):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        found.append(time.perf_counter() - start)
    return median(found[1:])


def microseconds_each(call: Callable[[], object], count: int = 500) -> str:
    return f"{seconds(lambda: [call() for _ in range(count)]) / count * 1e6:.1f} us"


def kernels() -> None:
    for dtype in (torch.bfloat16, torch.float32):
        square = torch.randn(8192, 8192, dtype=dtype, device="cuda")
        print(f"matmul, {dtype}: {2 * 8192**3 / seconds(lambda s=square: s @ s) / 1e12:.0f} TFLOP/s")
    large = torch.randn(GIB // 4, device="cuda")
    print(f"memory: {2 * GIB / seconds(large.clone) / 1e12:.2f} TB/s")


def link() -> None:
    up, down = torch.cuda.Stream(), torch.cuda.Stream()
    device = torch.ones(2, GIB, dtype=torch.uint8, device="cuda")
    host = torch.ones(2, GIB, dtype=torch.uint8).pin_memory()

    def copy(directions: str, chunk: int = GIB) -> None:
        for start in range(0, GIB, chunk):
            if "up" in directions:
                with torch.cuda.stream(up):
                    device[0, start : start + chunk].copy_(host[0, start : start + chunk], non_blocking=True)
            if "down" in directions:
                with torch.cuda.stream(down):
                    host[1, start : start + chunk].copy_(device[1, start : start + chunk], non_blocking=True)

    for directions in ("up", "down", "up and down"):
        rates = (GIB / seconds(lambda d=directions, c=c: copy(d, c)) / 1e9 for c in (GIB, 16 * MIB, 2 * MIB))
        print("link, {}: {:.1f} GB/s each way; {:.1f} in 16 MiB, {:.1f} in 2 MiB".format(directions, *rates))

    square = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    small = torch.ones(8, device="cuda")
    work = {"matmul": lambda: square @ square, "elementwise": lambda: square * 2, "tiny": lambda: small * 2}
    for name, kernel in work.items():
        kernel()  # the first call loads it
        for directions in ("", "up", "down"):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            for _ in range(4):
                copy(directions)
            torch.cuda._sleep(2 * 10**7)  # so that all are queued before the first one runs
            start.record()
            began = time.perf_counter()
            for _ in range(200):
                kernel()
            launch = (time.perf_counter() - began) / 200 * 1e6
            end.record()
            torch.cuda.synchronize()
            run = start.elapsed_time(end) / 200 * 1e3
            print(
                f"{name} kernel, link {directions or 'idle'}: launched in {launch:.1f} us, runs {run:.1f} us"
            )

    for _ in range(4):
        copy("down")
    start = time.perf_counter()
    small[0].item()
    print(f"item() behind 4 GiB of queued downloads: {(time.perf_counter() - start) * 1e3:.2f} ms")
    for _ in range(4):
        copy("up")
    start = time.perf_counter()
    torch.ones(8).cuda()
    print(f"a small upload behind 4 GiB of queued ones: {(time.perf_counter() - start) * 1e3:.2f} ms")
    torch.cuda.synchronize()


def host_costs() -> None:
    small, side, event = torch.ones(8, device="cuda"), torch.cuda.Stream(), torch.cuda.Event()
    pinned = torch.ones(8).pin_memory()
    calls = {
        "launch": lambda: small.add_(1),
        "copy": lambda: small.copy_(pinned, non_blocking=True),
        "new event, recorded": side.record_event,
        "timed event, recorded": lambda: torch.cuda.Event(enable_timing=True).record(side),
        "event query": event.query,
        "wait_stream": lambda: side.wait_stream(torch.cuda.current_stream()),
        "memory_allocated": torch.cuda.memory_allocated,
        "memory_stats_as_nested_dict": torch.cuda.memory_stats_as_nested_dict,
        "mem_get_info": torch.cuda.mem_get_info,
    }
    event.record()
    for name, call in calls.items():
        print(f"{name}: {microseconds_each(call, 200)}")
    torch.cuda._sleep(10**9)
    for launches in range(100_000):  # noqa: B007
        start = time.perf_counter()
        small.add_(1)
        if time.perf_counter() - start > 0.05:
            break
    print(f"launch queue: {launches} entries")
    torch.cuda.synchronize()


def pinning() -> None:
    device, small = open_device(torch.device("cuda")), torch.ones(8, device="cuda")
    for slab in (64 * MIB, 512 * MIB):
        memory, undo, longest = Mapping(2 * GIB), [], 0.0
        slabs = (device.register(memory, at, slab) for at in range(0, 2 * GIB, slab))
        thread = threading.Thread(target=undo.extend, args=[slabs])
        began = time.perf_counter()
        thread.start()
        while thread.is_alive():
            start = time.perf_counter()
            small.add_(1)
            longest = max(longest, time.perf_counter() - start)
        rate = 2 * GIB / (time.perf_counter() - began) / 1e9
        print(f"pinning {slab // MIB} MiB at a time: {rate:.2f} GB/s; a launch waited {longest * 1e3:.1f} ms")
        for unregister in undo:
            unregister()


def mapping() -> None:
    """What growing the allocator's pool costs, and a flush."""
    torch.cuda.empty_cache()
    set_allocator_settings("expandable_segments:True")
    began = time.perf_counter()
    pages = [torch.empty(20 * MIB, dtype=torch.uint8, device="cuda") for _ in range(100)]
    each, mapped = 1e6 / len(pages), time.perf_counter()
    del pages
    torch.cuda.empty_cache()
    grow, shrink = (mapped - began) * each, (time.perf_counter() - mapped) * each
    print(f"a page of 20 MiB: mapped in {grow:.0f} us, unmapped in {shrink:.0f} us")


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for part in (kernels, link, host_costs, pinning, mapping):
        part()
