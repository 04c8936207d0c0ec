"""One tracked storage. Tracking storages, not tensors, makes views and tied weights no special case."""

from __future__ import annotations

import weakref
from enum import IntEnum

from torch import Tensor

from teraio_lightning.planning.trace import Kind
from teraio_lightning.storage.store import Copy
from teraio_lightning.storage.transfer import Transfer
from teraio_lightning.torch_private import Storage


class State(IntEnum):
    """Where a storage's contents are. Only RESIDENT is false, since every operand is tested for it."""

    RESIDENT = 0
    EVICTING = 1  # still in memory, which is freed once its copy is complete and the room is wanted
    EVICTED = 2
    FETCHING = 3  # being read into `buffer`
    DROPPED = 4  # nowhere, but it can be recomputed
    DEAD = 5


RESIDENT, EVICTING, EVICTED, FETCHING, DROPPED, DEAD = State

# RESIDENT and EVICTED meet directly when two storages exchange contents, and at teardown.
TRANSITIONS = {
    RESIDENT: {EVICTING, EVICTED, DROPPED, DEAD},
    EVICTING: {RESIDENT, EVICTED},
    EVICTED: {FETCHING, RESIDENT, DEAD},
    FETCHING: {RESIDENT, EVICTED},
    DROPPED: {RESIDENT, DEAD},
    DEAD: set(),
}


class StorageRecord(weakref.ref[Storage]):
    """A weak reference to one storage. Each group of fields has one owner, which alone writes it."""

    __slots__ = (
        "address", "buffer", "checksum", "due", "exposed", "host_copy", "key", "label", "last_use",
        "offloadable", "on_side_stream",
        "pins", "size", "skew", "slot", "ssd_copy", "state", "transfer", "version",
    )  # fmt: skip
    __hash__ = object.__hash__
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    # Whoever tracks it
    key: int
    offloadable: bool  # anyone may clear it, for a storage whose memory is not ours to free
    label: tuple[Kind, str] | None
    skew: int  # of the original address from PyTorch's alignment, since kernels may round by it

    # Residency
    state: State
    size: int
    ssd_copy: Copy | None  # kept until the storage changes
    host_copy: Copy | None  # likewise, or until its room is wanted while the storage is resident
    checksum: Tensor | None  # of those copies, once a weight has been exposed
    exposed: bool  # to unseen code, since the copies were last known to be right
    transfer: Transfer | None
    buffer: Storage | None  # memory of its own that the storage does not hold; see Residency
    address: int  # of its device memory, once compaction needs to know

    # Pins
    pins: int  # while above zero, something unseen may use its memory

    # Whoever runs an operator on it
    last_use: int  # on the registry's clock
    version: float  # counts its changes; infinite if they cannot be seen
    on_side_stream: bool

    # TraceMatcher and Prefetcher
    slot: int | None  # which of the trace's tensors it is
    due: float  # when its next use is expected

    @property
    def is_weight(self) -> bool:
        return self.label is not None and self.label[0] == "weights"
