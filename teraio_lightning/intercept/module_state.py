"""What a checkpointed function may read from Python: its closure, and the attributes of its modules."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.nn import Module

from teraio_lightning.torch_private import impls_under, members_of

_DEEPEST, _LONGEST = 4, 16  # the search for modules goes through so many wrappers, and lists of this length
_NUMBERS = bool, int, float
_BOOKKEEPING = frozenset(vars(Module())) - {"training"}


class _Snapshot:
    """Of some modules and all below them. Making one is slow, and telling whether it still holds is quick.

    It keeps no attribute alive. One might lead back here through autograd's graph, and never be collected.
    """

    def __init__(self, roots: list[Module]) -> None:
        self.modules, seen = list(roots), {id(None), *map(id, roots)}
        self.tensors, self._views = list[Tensor](), list[Iterable[object]]()
        values: list[Any] = []
        for module in self.modules:  # which grows. `Module.modules` would take several times as long
            children, parameters, buffers = members_of(module)
            self._views += vars(module).values(), children.values(), parameters.values(), buffers.values()
            self.tensors += [t for t in (*parameters.values(), *buffers.values()) if t is not None]
            values += [value for name, value in vars(module).items() if name not in _BOOKKEEPING]
            for child in children.values():
                if id(child) not in seen:
                    seen.add(id(child))
                    self.modules.append(child)
        self.tokens = [*map(id, self.modules), *map(id, self.tensors), *map(_token, values)]
        self.numbers = [value for value in values if type(value) in _NUMBERS]
        self._views += filter(None, map(_settings_in, values))
        self._identities = self._read()

    def holds(self) -> bool:
        """Its tokens keep the numbers alive, so a new one cannot have an old one's identity."""
        return self._read() == self._identities

    def _read(self) -> list[int]:
        return list(map(id, chain.from_iterable(self._views)))


class ModuleState:
    """Owns what the modules that a function and its arguments lead to were like, when it had run."""

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self._roots, self._cells, self._codes = list[Module](), list[Any](), list[CodeType]()
        self._search((function, *arguments), _DEEPEST)
        self.site = (type(function), *self._codes, *map(type, self._roots))  # the same for alike blocks
        self._snapshot = _Snapshot(self._roots)
        self._tokens, self.storages = self._read(self._snapshot)

    def has_changed(self) -> bool:
        return self._read(self._present()) != (self._tokens, self.storages)

    def numbers(self) -> list[object]:
        """Those among the attributes, as they are now."""
        return self._present().numbers

    def buffers(self) -> list[Tensor]:
        """With the tensors that are plain attributes."""
        values = (v for m in self._snapshot.modules for v in (*m.buffers(recurse=False), *vars(m).values()))
        return [value for value in values if isinstance(value, Tensor)]

    def _present(self) -> _Snapshot:
        return self._snapshot if self._snapshot.holds() else _Snapshot(self._roots)

    def _search(self, values: Iterable[Any], depth: int) -> None:
        for value in values if depth else ():
            if isinstance(value, Module):
                self._roots.append(value)
            elif isinstance(value, MethodType):
                self._search((value.__self__, value.__func__), depth - 1)
            elif isinstance(value, partial):
                self._search((value.func, *value.args, *value.keywords.values()), depth - 1)
            elif isinstance(value, FunctionType):
                self._codes.append(value.__code__)
                self._cells += (cells := value.__closure__ or ())
                self._search((*map(_content, cells), *(value.__defaults__ or ())), depth - 1)
            elif type(value) in (list, tuple) and len(value) <= _LONGEST:
                self._search(value, depth - 1)

    def _read(self, snapshot: _Snapshot) -> tuple[object, list[int]]:
        cells = [_token(_content(cell)) for cell in self._cells]
        return (snapshot.tokens, cells), impls_under(snapshot.tensors)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _settings_in(value: Any) -> Collection[object]:
    """The items of a short container of names or scales, as PEFT has for its adapters. Otherwise none."""
    if type(value) not in (list, tuple, dict) or len(value) > _LONGEST:
        return ()
    items: Collection[object] = value.values() if type(value) is dict else value
    return items if all(type(item) in (str, float) for item in items) else ()


def _token(value: Any) -> object:
    """Stands for a value. A name does not count, since a LightningModule notes which hook is running."""
    if type(value) in _NUMBERS:
        return value
    return None if value is None or type(value) is str else tuple(_settings_in(value)) or id(value)
