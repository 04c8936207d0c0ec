"""Measures the executor against raw O_DIRECT on the same disk: python benchmarks/executor.py [DIR]"""

from __future__ import annotations

import os
import random
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import torch

from teraio_lightning.backends import open_device
from teraio_lightning.backends.store import Store
from teraio_lightning.libc import io_buffer

SIZE, COUNT, ROUNDS = 64 << 20, 16, 9


def through_executor(store: Store, storages: list, copies: list, direction: str) -> float:
    start = time.perf_counter()
    move = getattr(store, direction)
    for transfer in [move(weakref.ref(s), copy, 0, None) for s, copy in zip(storages, copies, strict=True)]:
        transfer.wait()
        if transfer.error:
            raise transfer.error
    return SIZE * COUNT / (time.perf_counter() - start)


def raw(store: Store, direction: str, threads: int) -> float:
    """The same bytes of the same file, straight from aligned buffers."""
    call, chunk = (os.pwritev if direction == "write" else os.preadv), store.device.chunk_size
    buffers = [io_buffer(chunk).view() for _ in range(threads)]
    for buffer in buffers:
        buffer[:] = os.urandom(chunk)

    def sweep(thread: int) -> None:
        for offset in range(thread * chunk, SIZE * COUNT, threads * chunk):
            call(store.files[0].drive.fd, [buffers[thread]], offset)

    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(sweep, range(threads)))
    return SIZE * COUNT / (time.perf_counter() - start)


def main(directory: str = "/var/tmp") -> None:
    device = open_device(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    with closing(Store(device, [Path(directory)])) as store:
        storages = [device.allocate(SIZE).fill_(7) for _ in range(COUNT)]
        copies = [store.reserve_ssd(SIZE) for _ in storages]
        print(f"Measured on {device.describe()}: {store.paths[0]}")
        for direction in ("write", "read"):
            runs = [partial(through_executor, store, storages, copies, direction)]
            runs += [partial(raw, store, direction, threads) for threads in (1, 2, 4)]
            # Virtual disks pause every so often, and a fixed order would always hit the same run.
            rates = {run: [] for run in runs}
            for run in runs[:1] + random.Random(0).sample(runs * ROUNDS, len(runs) * ROUNDS):
                rates[run].append(run())
            for name, summary in (("median", median), ("best", max)):
                ours, *others = map(summary, rates.values())
                print(
                    f"{direction}, {name}: {ours / 1e9:.2f} GB/s, raw {max(others) / 1e9:.2f} GB/s, "
                    f"{ours / max(others):.0%}"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
