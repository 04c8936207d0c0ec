"""Checksums for tensors that outlive training as mappings of an offload file."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from teraio_lightning.errors import OffloadError
from teraio_lightning.libc import Mapping
from teraio_lightning.torch_private import Storage, address_of


class _Expected(NamedTuple):
    """The checksums of one mapping."""

    file: Mapping  # a second one, since the tensor's own also shows what has been written to it since
    checksums: list[tuple[int, int, int]]  # start, length and CRC


_BY_ADDRESS: dict[int, _Expected] = {}


def expect(mapping: Mapping, file: Mapping, checksums: list[tuple[int, int, int]]) -> None:
    _BY_ADDRESS[mapping.address] = _Expected(file, checksums)
    weakref.finalize(mapping, _BY_ADDRESS.pop, mapping.address).atexit = False


def verify(storages: Iterable[Storage]) -> None:
    """Raises if the file under one of them has changed. Storages of any other kind pass."""
    addresses = {address_of(s) for s in storages if s.device.type == "cpu"} if _BY_ADDRESS else ()
    for expected in filter(None, map(_BY_ADDRESS.get, addresses)):
        view = expected.file.view()
        if any(zlib.crc32(view[start : start + length]) != crc for start, length, crc in expected.checksums):
            raise OffloadError(
                "A tensor on the offload drive no longer matches its checksum. "
                "Check the drive, and resume from the last checkpoint."
            )
