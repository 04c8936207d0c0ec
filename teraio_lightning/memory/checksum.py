"""Tells whether code that no operator shows has changed a storage, without moving it off the device."""

from __future__ import annotations

from math import isqrt

import torch

from teraio_lightning.torch_private import Storage


def checksum(storage: Storage) -> torch.Tensor | None:
    """The sums of its rows and columns, as a square of 64-bit words. None if there is no room for them."""
    words = storage.nbytes() // 8
    width = isqrt(words) | 1  # odd, so that no regular pattern of changes cancels
    square = words // width * width * 8
    try:
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        rows = data[:square].view(torch.int64).view(-1, width)
        return torch.cat([rows.sum(0).view(torch.uint8), rows.sum(1).view(torch.uint8), data[square:]])
    except torch.OutOfMemoryError:
        return None


def has_checksum(storage: Storage, expected: torch.Tensor) -> bool:
    """Waits for the device."""
    found = checksum(storage)
    return found is not None and torch.equal(found, expected)
