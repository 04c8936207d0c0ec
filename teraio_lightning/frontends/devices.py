"""Gives a strategy the base class that Lightning's "auto" would choose: for one device, or DDP for several.

Users' code and Lightning's own ask `isinstance(strategy, DDPStrategy)` to learn whether there is a process
group, so the answer must be stock's. But a strategy is made before the Trainer or Fabric knows the devices.
So it starts on the base for DDP, whose attributes Lightning then fills in, and moves to the other base if
there turns out to be one device. Both are subclasses of the user's class, whose overrides therefore hold.
"""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any, ClassVar, Self


class OneOrSeveralDevices:
    """Comes before Lightning's `Strategy` among a class's bases."""

    _strategies: ModuleType  # of the Lightning package that the class is for
    _chosen: ClassVar[tuple[type, str] | None] = None  # the user's class, and the name of its base

    def __new__(cls, *_: Any, **__: Any) -> Self:
        kind: Any = cls
        new: Self = object.__new__(cls if cls._chosen else _on_base(kind, "DDPStrategy"))
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle could not find the class by its name."""
        assert self._chosen is not None
        return _new, self._chosen, self.__getstate__()

    def _choose_base(self: Any) -> bool:
        """Once the devices are known. Returns whether there is only one."""
        if is_alone := self.num_nodes * self.num_processes == 1:
            device, self.__class__ = self.root_device, _on_base(self._chosen[0], "SingleDeviceStrategy")
            vars(self).update(_root_device=device, global_rank=0, local_rank=0, world_size=1)
        return bool(is_alone)


def users_class(strategy: object) -> type:
    chosen = getattr(strategy, "_chosen", None)
    return chosen[0] if chosen else type(strategy)


def become(strategy: Any, kind: Any) -> None:
    """Makes a strategy that no Trainer has seen yet one of that class."""
    strategy.__class__ = type(kind.__new__(kind))


@cache
def _on_base(kind: Any, base: str) -> Any:
    """LightningCLI offers users every subclass, except one whose name shows that it cannot be imported."""
    names = {"__module__": kind.__module__, "__qualname__": f"{kind.__qualname__}.<locals>.{base}"}
    names |= {"__doc__": kind.__doc__, "_chosen": (kind, base)}
    return type(kind)(kind.__name__, (kind, getattr(kind._strategies, base)), names)


def _new(kind: type, base: str) -> object:
    return object.__new__(_on_base(kind, base))
