"""The settings outside an operator's arguments that can change its result.

A model may set them for its forward pass alone. So an operator that is run again later is given those that it
was called with. The gate sees to autocast and the random state, and notices when any of these has changed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from math import ulp
from typing import Any

import torch

from teraio_lightning.torch_private import Setting, kernel_settings


def _flushes_denormals(smallest: float = ulp(0.0)) -> bool:
    """PyTorch cannot tell, but the flag is the processor's, so Python's own arithmetic shows it."""
    return smallest * 3 == 0


class Settings:
    """Reads all of them in a few microseconds, and puts them back for a while."""

    def __init__(self, device_type: str) -> None:
        self._settings: list[Setting] = [
            (torch.get_num_threads, torch.set_num_threads),
            (torch.get_default_dtype, torch.set_default_dtype),
            (_flushes_denormals, torch.set_flush_denormal),
            *kernel_settings(cuda=device_type == "cuda"),
        ]

    def read(self) -> list[Any]:
        return [read() for read, _ in self._settings]

    @contextmanager
    def applied(self, values: Sequence[Any]) -> Iterator[None]:
        """`values` are from `read`."""
        undo: list[tuple[Callable[[Any], object], Any]] = []
        try:
            for (read, write), then in zip(self._settings, values, strict=True):
                if (now := read()) != then:
                    undo.append((write, now))
                    write(then)
            yield
        finally:
            for write, now in reversed(undo):
                write(now)
