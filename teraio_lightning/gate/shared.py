"""The data that the gate and the Python runtime both read. shared.h declares it for C++.

Each field has one writer. Python writes `orders` and the gate `status`, and a record says which of its fields
are whose. Only five modules use those two objects, and tests/gate/test_gate.py lists them.
"""

from __future__ import annotations

import ctypes
from ctypes import Structure, c_bool, c_char_p, c_int64
from typing import Any

# Where a storage's contents are. Only RESIDENT is false. docs/architecture.md has the transitions.
RESIDENT = 0
EVICTING = 1  # still in memory, which is freed once its copy is complete and the room is wanted
EVICTED = 2
FETCHING = 3  # being read into new memory
DROPPED = 4  # nowhere, but it can be recomputed
DEAD = 5

UNDECIDED, CPU, CUDA = range(3)  # `Orders.device_kind`
NO_REUSE, LAST_BATCH, MORE_BATCHES = range(3)  # `Orders.casting`
PERHAPS, FOR_A_FETCH, FOR_A_KERNEL = range(3)  # why room is wanted
NEVER = 1 << 62

# The flags of one call of an operator.
TRACED = 1  # it is the user's, on a thread that trains, and so part of the step's trace
MATCHED = 2  # the gate found it at the plan's cursor
UNTRACKED = 4  # some operand has no record
SCOPED = 8  # it runs inside a custom function or an extension's operator
TO_HOST = 16  # it copies to host RAM, and tensors read from the SSD have yet to be verified
AUTOCAST = 32  # autocast is on, and applies to any operators that its kernel is made of
ANSWERED = 64  # Python has given its results, so its kernel does not run
WANTS_COMMIT = 128  # Python is to be woken after the kernel

_C_TYPES = {"int": c_int64, "bool": c_bool, "bytes": c_char_p}


def _fields(annotations: dict[str, str]) -> list[tuple[str, Any]]:
    return [(name, _C_TYPES[kind]) for name, kind in annotations.items()]


class Record(Structure):
    """What both languages know of one storage."""

    # The gate writes these.
    storage: int  # the address of its StorageImpl
    size: int
    address: int  # of its memory on compaction's map, or 0
    state: int
    slot: int  # which of the trace's tensors it is, or -1
    pins: int  # of the custom functions and extensions' operators that are running
    users: int  # kernels that are running on it now
    last_use: int  # on `Status.clock`
    version: int  # counts the writes to it
    due: int  # when the plan next uses it, once it has been evicted
    host_end: int  # how far into the host tier its copy reaches, or 0 if it has none there
    cast_of: int  # the key of the weight whose reused 16-bit copy it is, or 0
    queued_at: int  # the bytes of all fetches from the host tier, up to the end of its own
    offloadable: bool
    in_transit: bool  # it has a transfer
    relied_on: bool  # by a recipe

    # Python writes these.
    loans: int  # pins for pointers, exported arrays and collectives; see memory/pins.py
    skew: int  # of the original address from PyTorch's alignment, since kernels may round by it
    watched: bool  # it has a copy on a drive or a checksum, so a write must wake Python first
    exposed: bool  # to code that may have written unseen, since the copies were last known to be right
    is_weight: bool
    on_side_stream: bool

    _fields_ = _fields(__annotations__)


class Facts(Structure):
    """What the gate needs to know about an operator. `Operator` fills it in, and explains the flags."""

    name: bytes
    number: int  # stands for the name in a plan's table
    written: int  # a bit for each argument
    builtin: bool
    library: bool
    collective: bool
    shape_only: bool
    per_tensor: bool
    is_cast: bool
    copies: bool
    wakes: bool
    random: bool
    replayable: bool

    _fields_ = _fields(__annotations__)


class Orders(Structure):
    """What Python has decided. Sizes are bytes."""

    device_kind: int
    device_index: int
    simulated: int  # tensors are an estimate's, whose memory is never touched
    min_size: int  # of an offloadable storage
    slice_size: int  # the most that one part of a split operator or update touches
    limit: int  # on `Status.resident`
    plentiful: int  # with less than this resident, operators are not split
    check_at: int  # on `Status.ever_allocated`: when Python next asks the device about its memory
    cache_limit: int  # on the sum of `Status.cached` and `Status.allocated`
    offloading: int  # something has left memory
    compacting: int
    host_address: int  # this and the next three are of the host tier
    host_capacity: int
    host_slab: int  # it is page-locked in ranges of this size
    host_ready: int  # how much of it is page-locked
    recording: int  # this and the next two make every operator wake Python
    troubled: int  # there is an error to raise, or an interruption to recover from
    in_pool: int  # some thread is inside `torch.cuda.use_mem_pool`
    measuring: int  # copies and stalls are timed
    casting: int
    unverified: int  # see TO_HOST
    notes_effects: int  # the script checkpoints; see effects.h

    _fields_ = _fields(__annotations__)


class Status(Structure):
    """What the gate reports. Sizes are bytes, and totals are since the session began."""

    enabled: int
    resident: int  # with what running kernels have allocated; see Note [Deaths] in registry.h
    live: int  # resident or not
    evicting: int
    peak: int  # of `resident`, in this step
    peak_demand: int  # of `live`, in this batch
    ever_allocated: int
    cached: int  # this and the next are of the CPU's allocator
    allocated: int
    clock: int  # ticks for each operator. What was used at the present tick must stay in memory
    operators: int  # traced ones
    launched: int  # PyTorch's own kernels that are running now, on any thread
    host_nanoseconds: int  # that the user's code has taken between operators, while recording
    cursor: int  # from here to `now`, see runtime/matcher.py
    position: int
    base: int
    now: int
    host_read: int
    host_written: int
    recomputed: int
    unplanned_fetches: int
    unplanned_bytes: int  # of those fetches

    _fields_ = _fields(__annotations__)


# From the C heap, since tensors are still freed after Python has torn its modules down.
_calloc = ctypes.CDLL(None).calloc
_calloc.restype = ctypes.c_void_p
orders = Orders.from_address(_calloc(1, ctypes.sizeof(Orders)))
status = Status.from_address(_calloc(1, ctypes.sizeof(Status)))
