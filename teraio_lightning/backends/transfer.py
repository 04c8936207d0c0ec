"""The future that every read and write returns."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any


class Transfer(ABC):
    """A storage on its way to or from a tier. Its memory stays untouched until `wait` or `cancel`."""

    owner: Any  # whatever its starter gave
    error: BaseException | None = None
    on_stream = False  # it is queued on the device: it cannot fail, and `wait` never blocks

    def has_ended(self) -> bool:
        """If so, `wait` costs no time. False may also mean that nobody knows."""
        return False

    @abstractmethod
    def wait(self) -> None:
        """Whatever the device is given from now on runs after the transfer. This may block the caller."""

    @abstractmethod
    def expedite(self) -> None:
        """Lets it overtake other transfers, where that is possible."""

    @abstractmethod
    def cancel(self) -> bool:
        """Like `wait`, but it may skip what has not begun. Returns whether it succeeded."""
