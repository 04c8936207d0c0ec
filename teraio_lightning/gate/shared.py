"""The data that the gate and the Python runtime both read and write. shared.h declares it for C++."""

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

UNDECIDED, CPU, CUDA = range(3)  # `Shared.device_kind`

# Why the gate wakes Python. `Executor.wake` handles all but the first.
FIRST_USE, DESCRIBE, ANSWER, ACQUIRE, REFUSED, COMMIT, POINTER = range(7)

# The flags of one call of an operator.
TRACED = 1  # it is the user's, on a thread that trains, and so part of the step's trace
MATCHED = 2  # the gate found it at the plan's cursor
UNTRACKED = 4  # some operand has no record
SCOPED = 8  # it runs inside a custom function or an extension's operator
TO_HOST = 16  # it copies to host RAM, and tensors read from the SSD have yet to be verified
REPLAYED = 32  # it is part of a recomputation
AUTOCAST = 64  # autocast is on, and applies to any operators that its kernel is made of
ACQUIRED = 128  # Python has prepared it
ANSWERED = 256  # Python has given its results, so its kernel does not run
WANTS_COMMIT = 512  # Python is to be woken after the kernel

_C_TYPES = {"int": c_int64, "bool": c_bool, "bytes": c_char_p}


def _fields(annotations: dict[str, str]) -> list[tuple[str, Any]]:
    return [(name, _C_TYPES[kind]) for name, kind in annotations.items()]


class Record(Structure):
    """The gate's part of what is known of one storage."""

    storage: int  # the address of its StorageImpl
    size: int
    address: int  # of its memory on compaction's map, or 0
    state: int
    slot: int  # which of the trace's tensors it is, or -1
    pins: int  # while above zero, code that the gate cannot see may be using its memory
    users: int  # kernels that are running on it now
    last_use: int  # on `Shared.clock`
    version: int  # counts the writes to it
    offloadable: bool  # anyone may clear this, for a storage whose memory is not ours to free
    watched: bool  # a write must wake Python first, since a copy or a recipe relies on the contents
    is_weight: bool
    on_side_stream: bool
    in_transit: bool  # it has a transfer

    _fields_ = _fields(__annotations__)


class Facts(Structure):
    """What the gate needs to know about an operator. `Operator` fills it in, and explains the flags."""

    name: bytes
    number: int  # stands for the name in a plan's table
    written: int  # a bit for each argument
    builtin: bool
    library: bool
    shape_only: bool
    per_tensor: bool
    is_cast: bool
    copies: bool
    wakes: bool

    _fields_ = _fields(__annotations__)


class Shared(Structure):
    """The state of the gate. Sizes are bytes. Only the holder of the lock changes it."""

    enabled: int
    device_kind: int
    device_index: int
    main_stream: int
    simulated: int  # tensors are an estimate's, whose memory is never touched
    min_size: int  # of an offloadable storage
    slice_size: int  # the most that one part of a split operator or update touches
    limit: int  # on `resident`
    plentiful: int  # with less than this resident, an operator needs no plan to run without Python
    resident: int  # see Note [Deaths] in registry.h
    live: int  # resident or not
    peak: int  # of `resident`, in this step
    peak_demand: int  # of `live`, in this batch
    until_check: int  # what may be allocated before Python asks the device about its memory again
    clock: int  # ticks for each operator. What was used at the present tick must stay in memory
    operators: int  # traced ones so far
    launched: int  # PyTorch's own kernels that are running now, on any thread
    deaths: int  # that Python has yet to collect
    recording: int  # this and the next make every operator wake Python
    troubled: int  # there is an error to raise, or an interruption to recover from
    casting: int  # `CastCache` is active
    unverified: int  # see TO_HOST
    awaits_python: int  # the idle callback is to run when the user's Python next does
    host_nanoseconds: int  # that the user's code has taken between operators, while recording
    replay_room: int  # what the operator that a recipe is running again allocated the first time
    expected: int  # this and the next two are the addresses of `TraceMatcher`'s tables, or 0
    slots: int
    bound: int
    length: int  # from here to `now`, see `TraceMatcher`
    cursor: int
    position: int
    base: int
    now: int
    wake_at: int  # when the prefetcher next has work
    passed: int  # the position of an operator whose evictions are yet to start, or -1
    compacting: int
    largest_free: int  # this and the next are of compaction's map
    free_bytes: int
    cache_limit: int  # on the sum of the next two, which are of the CPU's allocator
    cached: int
    allocated: int

    _fields_ = _fields(__annotations__)


# From the C heap, since tensors are still freed after Python has torn its modules down.
_calloc = ctypes.CDLL(None).calloc
_calloc.restype = ctypes.c_void_p
shared = Shared.from_address(_calloc(1, ctypes.sizeof(Shared)))
