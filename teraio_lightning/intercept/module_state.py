"""What a checkpointed function may read from Python: its closure, and the attributes of its modules."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable
from functools import partial
from itertools import chain, compress, repeat
from operator import call, is_not
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from teraio_lightning.torch_private import impls_under, members_of

_DEEPEST, _LONGEST = 4, 16  # the search for modules goes through so many wrappers, and lists of this length
_NUMBERS = bool, int, float
_BOOKKEEPING = frozenset(vars(Module())) - {"training"}


class _Reading(NamedTuple):
    """One module and all below it, at one moment.

    It keeps no attribute alive. One might lead back here through autograd's graph, and never be collected.
    """

    modules: list[Module]
    tensors: list[Tensor]  # their parameters and buffers
    tokens: list[object]  # which stand for those two, and for the other attributes
    numbers: list[object]


class _Snapshot:
    """Of one module and all below it. Making one is slow, and telling whether it still holds is quick.

    So it serves later steps too, and keeps nothing of the model alive meanwhile.
    """

    def __init__(self, modules: list[Module], members: list[Any]) -> None:
        """The `members` are the children, parameters and buffers of the `modules`."""
        self._modules = list(map(weakref.ref, modules))
        names = [[name for name in vars(module) if name not in _BOOKKEEPING] for module in modules]
        self._owners = [at for at, own in enumerate(names) for _ in own]
        self._names = list(chain.from_iterable(names))
        values, self._identities = self._look_at(modules, members)
        self._are_tensors = [isinstance(member, Tensor) for member in members]
        self._are_containers = [type(value) in (list, dict) and len(value) <= _LONGEST for value in values]
        self._items = self._items_in(values)
        # These keep the numbers alive, so a new one cannot have an old one's identity.
        self._tokens = [id(modules[0]), *map(id, members), *map(_token, values)]
        self._numbers = [value for value in values if type(value) in _NUMBERS]

    def read(self, root: Module) -> _Reading | None:
        """None if anything has changed."""
        modules: list[Any] = list(map(call, self._modules))
        if modules[0] is not root or not all(map(is_not, modules, repeat(None))):
            return None
        values, identities = self._look_at(modules, members := _members_of_all(modules))
        holds = identities == self._identities and self._items_in(values) == self._items
        return self.reading(modules, members) if holds else None

    def reading(self, modules: list[Module], members: list[Any]) -> _Reading:
        return _Reading(modules, list(compress(members, self._are_tensors)), self._tokens, self._numbers)

    def _look_at(self, modules: list[Module], members: list[Any]) -> tuple[list[Any], list[object]]:
        """The modules' other attributes, and the identities of all. A dead object's address may be reused."""
        attributes = list(map(vars, modules))
        values = list(map(dict.get, map(attributes.__getitem__, self._owners), self._names, repeat(self)))
        both = members + values
        return values, [*map(len, attributes), *map(id, both), *map(type, both)]

    def _items_in(self, values: list[Any]) -> list[list[int]]:
        containers = compress(values, self._are_containers)
        return [[*map(id, each.values() if type(each) is dict else each)] for each in containers]


_snapshots = weakref.WeakKeyDictionary[Module, _Snapshot]()


def _read(root: Module) -> _Reading:
    if (known := _snapshots.get(root)) and (reading := known.read(root)):
        return reading
    modules, seen = [root], {id(None), id(root)}
    for module in modules:  # which grows. `Module.modules` would take several times as long
        for child in members_of(module)[0].values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    members = _members_of_all(modules)
    snapshot = _snapshots[root] = _Snapshot(modules, members)
    return snapshot.reading(modules, members)


def _members_of_all(modules: list[Module]) -> list[Any]:
    groups = filter(None, chain.from_iterable(map(members_of, modules)))
    return [member for group in groups for member in group.values()]


class ModuleState:
    """Owns what the modules that a function and its arguments lead to were like, when it had run."""

    def __init__(self, function: Any, arguments: Iterable[Any]) -> None:
        self._roots, self._cells, self._codes = list[Module](), list[Any](), list[CodeType]()
        self._search((function, *arguments), _DEEPEST)
        self.site = (type(function), *self._codes, *map(type, self._roots))  # the same for alike blocks
        self._readings = self._present()
        self._tokens, self.storages = self._summarize(self._readings)

    def has_changed(self) -> bool:
        return self._summarize(self._present()) != (self._tokens, self.storages)

    def numbers(self) -> list[object]:
        """Those among the attributes, as they are now."""
        return [reading.numbers for reading in self._present()]

    def buffers(self) -> list[Tensor]:
        """With the tensors that are plain attributes."""
        modules = (module for reading in self._readings for module in reading.modules)
        values = (v for m in modules for v in (*m.buffers(recurse=False), *vars(m).values()))
        return [value for value in values if isinstance(value, Tensor)]

    def _present(self) -> list[_Reading]:
        return list(map(_read, {id(root): root for root in self._roots}.values()))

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

    def _summarize(self, readings: list[_Reading]) -> tuple[object, list[int]]:
        cells = [_token(_content(cell)) for cell in self._cells]
        tensors = [tensor for reading in readings for tensor in reading.tensors]
        return ([reading.tokens for reading in readings], cells), impls_under(tensors)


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
