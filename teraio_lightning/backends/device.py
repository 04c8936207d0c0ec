"""The device interface."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from teraio_lightning.backends.cuda_allocator import CachingAllocator
from teraio_lightning.libc import Mapping
from teraio_lightning.torch_private import Storage, new_storage

# Blocks the calling thread until the device has finished what was queued when the fence was made.
Fence = Callable[[], None]
# Where in a storage, at which address of registered host memory, and how many bytes.
Piece = tuple[int, int, int]
_Result = TypeVar("_Result")


class Device(ABC):
    """`download` and `upload` run on I/O threads; everything else runs where operators are dispatched."""

    torch_device: torch.device
    # Bytes moved by one step of a transfer, and so the longest that an urgent one waits.
    chunk_size: int
    # Whether an operator returns before its work is done.
    runs_ahead: bool
    # Whether kernels can read host memory, so that an evicted storage can point at its copy.
    reads_host: bool
    # Holds the budget between `start` and `stop`, on a device whose allocator can.
    allocator: CachingAllocator | None = None

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def free_memory(self, local_ranks: int) -> int:
        """What this rank could still allocate."""

    @abstractmethod
    def fence(self) -> Fence: ...

    @abstractmethod
    def download(self, storage: Storage, start: int, host_address: int, length: int) -> None:
        """Copies to registered host memory, and returns when the bytes are there."""

    @abstractmethod
    def upload(self, storage: Storage, start: int, host_address: int, length: int) -> Fence | None:
        """Copies from registered host memory. If the bytes are not there yet, the result waits for them."""

    @abstractmethod
    def stamp(self) -> Any:
        """Marks the present point of the device's work."""

    @abstractmethod
    def seconds_between(self, first: Any, second: Any) -> float: ...

    def matmul_rate(self) -> float:
        """Roughly, in 16-bit operations a second. 0 if it is not known."""
        return 0.0

    def queue_copies(self, storage: Storage, pieces: Iterable[Piece], *, to_host: bool) -> tuple[Any, Any]:
        """For teraio's own measurements and flags. Copies after all work so far, and returns
        stamps from before and after the copies."""
        first = self.stamp()
        for piece in pieces:
            (self.download if to_host else self.upload)(storage, *piece)
        return first, self.stamp()

    def finish_copies(self) -> None:
        """Waits for all that `queue_copies` was given."""
        return

    def is_copying(self) -> bool:
        return False

    def is_idle(self) -> bool:
        """Whether it has done all that training has given it. Any thread may ask."""
        return False

    def has_passed(self, stamp: Any) -> bool:
        return True

    def fall_behind(self) -> None:
        """Sees to it that the device is still busy when the next kernel and its stamps have been queued."""
        return

    def allocate(self, size: int) -> Storage:
        """Memory that belongs to the stream that training computes on."""
        return new_storage(size, self.torch_device)

    def join_streams(self) -> None:
        """Whatever any stream is given from now on runs after all that any has been given so far."""
        return

    def is_on_side_stream(self) -> bool:
        """Called before each operator, on devices that run ahead."""
        return False

    def run_small(self, work: Callable[[], _Result]) -> _Result:
        """Runs kernels of teraio's own that allocate a few kilobytes, at a point where nothing can leave."""
        return work()

    def register(self, memory: Mapping, start: int, size: int) -> Callable[[], None]:
        """Prepares host memory for `download` and `upload`; the result undoes that. Raises OSError."""
        return lambda: None

    def share_streams(self) -> None:
        """Tells the gate of the streams, and from now on of each new one."""
        return

    def start(self, budget: int) -> None:
        """Called before the first operator."""
        return

    def stop(self) -> None:
        """Undoes `start`."""
        return

    def trim(self) -> None:
        """Makes freed memory available to code other than PyTorch's."""
        return

    def overhead(self, tracked: int, budget: int) -> int:
        """Called now and then. Returns the part of the budget that tensors must leave free."""
        return 0

    def headroom(self, budget: int, *, offloading: bool) -> int:
        """The part of the budget that is better left free, but that an operator may use if it must."""
        return 0
