"""Finds bytes that have changed on the drive, before they can reach a checkpoint.

A copy's checksum is the sums of its 64-bit words, in up to 64 equal parts. That is one pass over memory, on
either device, and shows flipped bits, zeroed or stale blocks, and blocks written to the wrong place.

On the CPU, the I/O thread that reads a copy compares the sums, and a difference fails the read. On a GPU the
bytes may never pass through the host, and the host must not wait for the card. So the card computes and
compares the sums, and the host asks for the verdict when a step ends, and before anything is copied to it.
"""

from __future__ import annotations

import ctypes
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from math import gcd
from types import FrameType
from typing import Any

import numpy as np
import torch

from teraio_lightning.backends.copies import Copy
from teraio_lightning.backends.device import Device
from teraio_lightning.backends.extents import PAGE
from teraio_lightning.errors import OffloadError
from teraio_lightning.gate.library import set_unverified
from teraio_lightning.libc import Mapping
from teraio_lightning.torch_private import Storage, address_of, bytes_of

_MOST_PARTS = 64
_MOST_PENDING = 256  # pairs of sums on the card that have not been compared yet
DAMAGED = (
    "A tensor that was read from the offload drive no longer matches its checksum. "
    "Check the drive, and resume from the last checkpoint."
)


def host_sums(address: int, size: int) -> np.ndarray:
    """With NumPy, which works on any thread and in a forked child."""
    data = np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
    words = data[: size // 8 * 8].view(np.int64)
    return np.concatenate([words.reshape(gcd(len(words), _MOST_PARTS), -1).sum(1), data[size // 8 * 8 :]])


def device_sums(storage: Storage) -> torch.Tensor:
    """The same numbers as `host_sums`."""
    size = storage.nbytes()
    parts = gcd(size // 8, _MOST_PARTS)
    length, words = size // 8 // parts, torch.empty(0, dtype=torch.int64, device=storage.device)
    sums = words.set_(storage, 0, (parts, length), (length, 1)).sum(1)
    return torch.cat([sums, bytes_of(storage)[size // 8 * 8 :]]) if size % 8 else sums


def note_on_host(copy: Copy, storage: Storage) -> None:
    copy.sums = host_sums(address_of(storage), storage.nbytes())


def check_on_host(copy: Copy, storage: Storage) -> None:
    if not np.array_equal(copy.sums, host_sums(address_of(storage), storage.nbytes())):
        raise OSError("the data read back does not match its checksum")


class DeviceVerifier:
    """Owns the sums that a GPU has yet to compare, and its verdict so far. On the CPU it is idle."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pending: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._differs: torch.Tensor | None = None  # one flag on the card, which stays set
        self._verdict = Mapping(PAGE)  # where that flag is copied to
        self._copied: Any = None  # the stamp after the last such copy
        self._registered = ExitStack()
        self._is_behind = False  # some read has not been judged yet

    def note(self, copy: Copy, storage: Storage) -> None:
        """Called as the storage starts to be written to a drive."""
        self._device.join_streams()
        copy.sums = self._device.run_small(partial(device_sums, storage))

    def check(self, copy: Copy, storage: Storage) -> None:
        """Called once the copy has been read into the storage, before anything uses it."""
        if isinstance(copy.sums, torch.Tensor):
            set_unverified(True)
            self._is_behind = True
            self._pending.append((copy.sums, self._device.run_small(partial(device_sums, storage))))
            self._device.join_streams()
            if len(self._pending) >= _MOST_PENDING:
                self._compare()

    def verify(self, *, wait: bool) -> None:
        """Raises if damage has been found. Without `wait`, the latest reads may be judged only next time."""
        if not self._is_behind:
            return
        self._compare()
        if wait and self._copied:
            self._copied.synchronize()
        if self._verdict.view()[0]:
            raise OffloadError(DAMAGED)
        self._is_behind = not wait
        set_unverified(not wait)

    def close(self) -> None:
        self._registered.close()
        self._pending, self._differs = [], None

    def _compare(self) -> None:
        if not self._pending:
            return
        if self._differs is None:
            with suppress(OSError):  # the driver pins no more, and the copy then waits for the card
                self._registered.callback(self._device.register(self._verdict, 0, PAGE))
        self._differs = self._device.run_small(self._any_differs)
        self._device.join_streams()
        pieces = [(0, self._verdict.address, 1)]
        _, self._copied = self._device.queue_copies(self._differs.untyped_storage(), pieces, to_host=True)
        self._pending.clear()

    def _any_differs(self) -> torch.Tensor:
        expected, found = map(torch.cat, zip(*self._pending, strict=True))
        differs = (expected != found).any()
        return differs if self._differs is None else self._differs.logical_or_(differs)


def guard_mapping(storage: Storage, file: Mapping, sums: np.ndarray) -> None:
    """Makes a storage that maps a file verify that file whenever it is saved.

    `file` is a second mapping, since the storage's own also shows what has been written to the tensor since.
    """
    size = storage.nbytes()
    guard_storage(storage, lambda: np.array_equal(sums, host_sums(file.address, size)))


def guard_storage(storage: Storage, is_sound: Callable[[], bool]) -> None:
    """`torch.save`, pickle and safetensors all ask a storage for its `data_ptr`, so this replaces that.

    Only this one object changes, and only for as long as it has its present memory.
    """
    reference, address = weakref.ref(storage), address_of(storage)

    def verify() -> None:
        alive = reference()
        if alive is not None and address_of(alive) == address and not is_sound():
            raise OffloadError(DAMAGED)

    def data_ptr() -> int:
        """Savers ask once for each view, and a check reads the whole storage. So each save makes one."""
        if saver := _saver():
            verified = saver.f_locals.setdefault("_teraio_verified", set())  # which ends with that call
            if verify not in verified:
                verify()
                verified.add(verify)
        alive = reference()
        assert alive is not None
        return Storage.data_ptr(alive)

    vars(storage).update(_teraio_verify=verify, data_ptr=data_ptr)


def _saver() -> FrameType | None:
    """The innermost call that saves, such as `torch.save` or `save_file`. Other callers only want a name."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((frame for frame in frames if "save" in frame.f_code.co_name), None)


def verify_guarded(storage: Storage) -> None:
    """Raises if the storage is guarded and damaged. Any other storage passes."""
    vars(storage).get("_teraio_verify", tuple)()


def unguard(storage: Storage) -> None:
    for name in ("_teraio_verify", "data_ptr"):
        vars(storage).pop(name, None)
