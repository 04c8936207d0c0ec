"""What a checkpointed function may read from Python: its closure, and the attributes of its modules."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.nn import Module

from teraio_lightning.torch_private import impls_under, members_of

_DEEPEST, _LONGEST = 4, 16  # the search for modules goes through so many wrappers, and lists of this length
_BOOKKEEPING = frozenset(vars(Module())) - {"training"}


class ModuleState:
    """Owns a snapshot of the modules that a function and its arguments lead to.

    It keeps no attribute alive. One might lead back here through autograd's graph, and never be collected.
    """

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self._roots, self._cells, self._codes = list[Module](), list[Any](), list[CodeType]()
        self._search((function, *arguments), _DEEPEST)
        self.site = (type(function), *self._codes, *map(type, self._roots))  # the same for alike blocks
        self._tokens, self.storages = self._read()

    def has_changed(self) -> bool:
        return self._read() != (self._tokens, self.storages)

    def buffers(self) -> list[Tensor]:
        """With the tensors that are plain attributes."""
        values = (v for m in self._modules() for v in (*m.buffers(recurse=False), *vars(m).values()))
        return [value for value in values if isinstance(value, Tensor)]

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

    def _modules(self) -> list[Module]:
        """`Module.modules` would take several times as long."""
        modules, seen = list(self._roots), {id(None), *map(id, self._roots)}
        for module in modules:
            for child in members_of(module)[0].values():
                if id(child) not in seen:
                    seen.add(id(child))
                    modules.append(child)
        return modules

    def _read(self) -> tuple[list[object], list[int]]:
        modules = self._modules()
        tensors = [t for m in modules for some in members_of(m)[1:] for t in some.values() if t is not None]
        values = [value for m in modules for name, value in vars(m).items() if name not in _BOOKKEEPING]
        values += map(_content, self._cells)
        return [*map(id, modules), *map(id, tensors), *map(_token, values)], impls_under(tensors)


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _token(value: Any) -> object:
    """Stands for a value in a snapshot. Names do not count, since a LightningModule notes its running hook."""
    kind = type(value)
    if kind is bool or kind is int or kind is float:
        return value
    if value is None or kind is str:
        return None
    if (
        kind in (list, tuple, dict) and len(value) <= _LONGEST
    ):  # as PEFT has for its adapters and their scales
        items = tuple(value.values() if kind is dict else value)
        if items and all(type(item) in (str, float) for item in items):
            return items
    return id(value)
