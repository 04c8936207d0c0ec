"""Copies the gathered weights that would outlive their unit's forward, where FSDP2 frees them.

A table of positions, a class token or a soft prompt may be returned as it is, or as a view. It may also be
left in a list that the unit was given, in an attribute, or in an object such as a distribution.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from teraio_lightning.torch_private import has_storage, storage_of, without_torch_function

_DEEPEST = 4  # containers within containers
_LONGEST = 4096  # a longer one is data, such as a vocabulary
_MODULES_OWN = frozenset(vars(nn.Module()))
_OPAQUE = (nn.Module, type, FunctionType, MethodType, ModuleType)

Replacement = tuple[Any, Any, Any, Any]  # a container, a key, and the old and the new item there


class Escapes:
    """Owns the copies of one call. Containers are changed in place, since others may hold them too."""

    def __init__(self, gathered: Iterable[Tensor]) -> None:
        self._storages = {storage_of(weight) for weight in gathered if has_storage(weight)}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the original, which stays alive
        self._replaced: list[Replacement] = []

    def copy_from_attributes(self, module: nn.Module) -> list[Replacement]:
        """Comes first, and returns what `put_back` takes."""
        for child in module.modules():
            attributes = vars(child)
            self._copy_items(attributes, attributes.keys() - _MODULES_OWN, 1)
        return list(self._replaced)

    def copy_from(self, value: Any, depth: int = 0) -> Any:
        """Returns the value itself, unless it is such a weight, or a tuple that holds one."""
        if isinstance(value, Tensor):
            with without_torch_function():
                is_weight = has_storage(value) and storage_of(value) in self._storages
            return self._copy(value) if is_weight else value
        if depth == _DEEPEST or isinstance(value, _OPAQUE):
            return value
        if isinstance(value, (tuple, list, dict)) and len(value) > _LONGEST:
            return value
        if isinstance(value, tuple):
            items = [self.copy_from(item, depth + 1) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", type(value))(items)
        elif isinstance(value, (list, dict)):
            self._copy_items(value, range(len(value)) if isinstance(value, list) else value, depth + 1)
        elif isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._copy_items(attributes, attributes, depth + 1)
        return value

    def _copy_items(self, container: Any, keys: Iterable[Any], depth: int) -> None:
        for key in list(keys):
            if (new := self.copy_from(old := container[key], depth)) is not old:
                container[key] = new
                self._replaced.append((container, key, old, new))

    def _copy(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            # A weight needs its gradient whatever the mode was in which it was handed out.
            with torch.inference_mode(False), torch.set_grad_enabled(tensor.requires_grad):
                self._copies[id(tensor)] = tensor, tensor.clone()
        return self._copies[id(tensor)][1]


def put_back(replacements: list[Replacement]) -> None:
    """Once the weights are gathered again. A view that a module has cached must show their present values."""
    for container, key, old, new in replacements:
        with suppress(LookupError):
            if container[key] is new:
                container[key] = old
