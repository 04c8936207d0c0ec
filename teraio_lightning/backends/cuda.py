"""A CUDA GPU as a device.

Ordering. The host runs ahead of the GPU, so every transfer first waits for the work that was queued when it
was issued. That puts a write after the storage's last use, and a read after the kernels that had the
allocator's block before. The gate queues copies to and from the host tier on two streams of their own, and
the compute streams wait for one before its memory is freed or used: the host never does. Transfers to a drive
wait on their I/O thread, and are complete on the host before their memory is freed or used.

Side streams. With one stream, the allocator's reuse is safe by itself. Once operators have run on a
second one (FSDP, a user's own), fences cover all of them. Memory that teraio allocates or frees for a
storage that a side stream has used is recorded on all of them, since their owners know nothing of it.
"""

from __future__ import annotations

import errno
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import torch

from teraio_lightning import libc
from teraio_lightning.backends import cuda_runtime
from teraio_lightning.backends.cuda_allocator import FRAGMENTATION, CachingAllocator
from teraio_lightning.backends.device import Device, Fence, Piece
from teraio_lightning.gate.library import native
from teraio_lightning.torch_private import (
    Storage,
    address_of,
    bytes_of,
    current_cuda_stream_id,
    spin,
    storage_at,
)
from teraio_lightning.units import MIB

_HOST_REGISTER_PORTABLE = 1
_SPIN_CYCLES = 800_000  # half a millisecond, which is longer than the host takes to record an operator
# Of one multiprocessor, by compute capability: the A100, H100 and B200. Others are like GeForce cards.
_MATMUL_RATES = {(8, 0): 2.4e12, (9, 0): 5e12, (10, 0): 10e12}

_Result = TypeVar("_Result")
# Pinned memory stays mapped until it is unpinned, even if its owner's `close` never finishes. Otherwise a
# later mapping could get its address, which the driver would take for the old pages.
_registered: dict[int, libc.Mapping] = {}


class CudaDevice(Device):
    """Owns the list of compute streams, the I/O threads' streams, and every wait between them."""

    chunk_size = 16 * MIB
    runs_ahead = True
    reads_host = False
    _shares_streams = False

    def __init__(self, device: torch.device) -> None:
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self.torch_device = torch.device("cuda", self._index)
        self._main_stream = torch.cuda.current_stream(self._index)
        self._main_id = current_cuda_stream_id(self._index)
        self._streams = {self._main_id: self._main_stream}
        self._io = threading.local()
        self._uploads, self._downloads = self._new_stream(), self._new_stream()
        self._before_spin, self._issued = torch.cuda.Event(), torch.cuda.Event()

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name(self._index)} (CUDA {torch.version.cuda})"

    def matmul_rate(self) -> float:
        card = torch.cuda.get_device_properties(self._index)
        return float(card.multi_processor_count * _MATMUL_RATES.get((card.major, card.minor), 1e12))

    def free_memory(self, local_ranks: int) -> int:
        free, total = torch.cuda.mem_get_info(self._index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._index))
        return min(free + torch.cuda.memory_reserved(self._index), allowed)

    def share_streams(self) -> None:
        self._shares_streams = True
        for stream in (self._uploads, self._downloads, *self._streams.values()):  # `Track` in gate/link.h
            native.add_stream(stream.stream_id, stream.cuda_stream)

    def start(self, budget: int) -> None:
        self.allocator = CachingAllocator(self._index, self._main_stream, budget)

    def stop(self) -> None:
        if self.allocator:
            self.allocator.restore()

    def trim(self) -> None:
        torch.cuda.empty_cache()

    def overhead(self, tracked: int, budget: int) -> int:
        return self.allocator.overhead(tracked) if self.allocator else 0

    def headroom(self, budget: int, *, offloading: bool) -> int:
        return int(budget * FRAGMENTATION)

    def is_on_side_stream(self) -> bool:
        identity = current_cuda_stream_id(self._index)
        if identity not in self._streams and not torch.cuda.is_current_stream_capturing():
            stream = torch.cuda.current_stream(self._index)
            for known in self._streams.values():  # its owner cannot know of our copies
                stream.wait_stream(known)
            if self._shares_streams:
                native.add_stream(stream.stream_id, stream.cuda_stream)
            self._streams[identity] = stream
        return identity != self._main_id

    def streams(self) -> Iterable[torch.cuda.Stream]:
        self.is_on_side_stream()
        return self._streams.values()

    def fence(self) -> Fence:
        events = [stream.record_event(torch.cuda.Event(blocking=True)) for stream in self.streams()]

        def wait() -> None:
            self._io_stream()
            for event in events:
                event.synchronize()

        return wait

    def allocate(self, size: int) -> Storage:
        if not self.is_on_side_stream():
            return super().allocate(size)
        with torch.cuda.stream(self._main_stream):
            return super().allocate(size)

    def allocate_for_io(self, size: int) -> Storage:
        """Memory for I/O threads alone. It lies outside the main stream's pool, and needs no fence."""
        with torch.cuda.stream(self._io_stream()):
            memory = super().allocate(size)
        self._io_stream().synchronize()
        return memory

    def join_streams(self) -> None:
        self.is_on_side_stream()
        native.join_streams()

    def io_stream_handle(self) -> int:
        """The calling I/O thread's own stream, for libraries that take one."""
        return int(self._io_stream().cuda_stream)

    def _io_stream(self) -> torch.cuda.Stream:
        # PyTorch's streams are non-blocking: they never synchronise with the default one.
        if not hasattr(self._io, "stream"):
            torch.cuda.set_device(self._index)
            self._io.stream = self._new_stream()
        stream: torch.cuda.Stream = self._io.stream
        return stream

    def _new_stream(self) -> torch.cuda.Stream:
        # Streams come from a pool of 32 for each priority; models take theirs from the default one.
        return torch.cuda.Stream(self._index, priority=-2)

    def queue_copies(self, storage: Storage, pieces: Iterable[Piece], *, to_host: bool) -> tuple[Any, Any]:
        stream = self._downloads if to_host else self._uploads
        for compute in self.streams():
            self._issued.record(compute)  # a wait refers to the recording before it, so one event serves all
            stream.wait_event(self._issued)
        first, memory, handle = self._stamp_on(stream), address_of(storage), stream.cuda_stream
        for start, address, length in pieces:
            cuda_runtime.queue_copy(memory + start, address, length, handle, to_host=to_host)
        return first, self._stamp_on(stream)

    def finish_copies(self) -> None:
        self._uploads.synchronize()
        self._downloads.synchronize()

    def is_copying(self) -> bool:
        return not (self._uploads.query() and self._downloads.query())

    def is_idle(self) -> bool:
        torch.cuda.set_device(self._index)
        return all(stream.query() for stream in list(self._streams.values()))

    def has_passed(self, stamp: Any) -> bool:
        return bool(stamp.query())

    def _current_stream(self) -> torch.cuda.Stream:
        """Many times faster than `torch.cuda.current_stream`."""
        return self._streams.get(current_cuda_stream_id(self._index)) or torch.cuda.current_stream(
            self._index
        )

    def download(self, storage: Storage, start: int, host_address: int, length: int) -> None:
        self._copy(address_of(storage) + start, host_address, length, to_host=True)()

    def upload(self, storage: Storage, start: int, host_address: int, length: int) -> Fence:
        return self._copy(address_of(storage) + start, host_address, length, to_host=False)

    def _copy(self, on_device: int, on_host: int, length: int, *, to_host: bool) -> Fence:
        stream = self._io_stream()
        cuda_runtime.queue_copy(on_device, on_host, length, stream.cuda_stream, to_host=to_host)
        done: Fence = stream.record_event(torch.cuda.Event(blocking=True)).synchronize
        return done

    def copy_within(self, target: Storage, at: int, source: Storage, start: int, length: int) -> None:
        """Like `upload`, from device memory."""
        with torch.cuda.stream(self._io_stream()):
            _device_bytes(target, at, length).copy_(_device_bytes(source, start, length))
        self._io_stream().synchronize()

    def run_small(self, work: Callable[[], _Result]) -> _Result:
        # A side stream would need a page of the allocator's for itself.
        with torch.cuda.stream(self._main_stream) if self.is_on_side_stream() else nullcontext():
            with suppress(torch.OutOfMemoryError):
                return work()
            with self.allocator.uncapped() if self.allocator else nullcontext():
                return work()

    def register(self, memory: libc.Mapping, start: int, size: int) -> Callable[[], None]:
        # PyTorch's pinned allocator rounds up to a power of two, which could double the host tier.
        address, runtime = memory.address + start, torch.cuda.cudart()
        libc.hide_from_children(address, size)  # `fork` copies pinned pages at once
        libc.use_huge_pages(address, size)  # the driver faults each page in, and holds up launches meanwhile
        _registered[address] = memory
        with torch.cuda.device(self._index):
            status = runtime.cudaHostRegister(address, size, _HOST_REGISTER_PORTABLE)
        if int(status):
            del _registered[address]
            cuda_runtime.forget_error()
            raise OSError(
                errno.ENOMEM, f"could not page-lock host memory ({runtime.cudaGetErrorString(status)})"
            )

        def unregister() -> None:
            if _registered.get(address) is memory:
                runtime.cudaHostUnregister(address)
                libc.show_to_children(address, size)
                del _registered[address]

        return unregister

    def stamp(self) -> torch.cuda.Event:
        return self._stamp_on(self._current_stream())

    def _stamp_on(self, stream: torch.cuda.Stream) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(stream)
        return event

    def fall_behind(self) -> None:
        if self._before_spin.query():  # otherwise the last spin is still to come
            self._before_spin.record(self._current_stream())
            spin(_SPIN_CYCLES)

    def seconds_between(self, first: Any, second: Any) -> float:
        first.synchronize()
        second.synchronize()
        return max(float(first.elapsed_time(second)), 0.0) / 1000


def _device_bytes(storage: Storage, start: int, length: int) -> torch.Tensor:
    """By address: an I/O thread that used the storage itself would disarm the gate's pointer hook."""
    return bytes_of(storage_at(address_of(storage) + start, storage.device, length))
