"""The settings outside an operator's arguments that can change its result.

A model may set them for its forward pass alone. So an operator that is run again later, or in parts, is given
those that it was called with.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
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
        self._autocast: Setting = (
            partial(torch.is_autocast_enabled, device_type),
            partial(torch.set_autocast_enabled, device_type),
        )
        self._settings: list[Setting] = [
            (torch.get_num_threads, torch.set_num_threads),
            (torch.get_default_dtype, torch.set_default_dtype),
            (_flushes_denormals, torch.set_flush_denormal),
            (partial(torch.get_autocast_dtype, device_type), partial(torch.set_autocast_dtype, device_type)),
            *kernel_settings(cuda=device_type == "cuda"),
        ]

    def read(self, *, autocast: bool) -> list[Any]:
        """Autocast is off inside the runtime, so the gate has to say whether it was on for the operator."""
        return [*[read() for read, _ in self._settings], autocast]

    @contextmanager
    def applied(self, values: Sequence[Any], *more: tuple[Setting, Any]) -> Iterator[None]:
        """`values` are from `read`. `more` are settings that are written without being compared first."""
        undo: list[tuple[Callable[[Any], object], Any]] = []
        try:
            for (read, write), then in zip((*self._settings, self._autocast), values, strict=True):
                if (now := read()) != then:
                    undo.append((write, now))
                    write(then)
            for (read, write), then in more:
                undo.append((write, read()))
                write(then)
            yield
        finally:
            for write, now in reversed(undo):
                write(now)
