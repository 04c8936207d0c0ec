"""Finds the parts of a model that are sharded one by one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost siblings of one class that have parameters."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    kinds = Counter(map(type, children))
    for child in children:
        listed = isinstance(module, (*_CONTAINERS, nn.Sequential))
        if listed and kinds[type(child)] > 1 and not isinstance(child, _CONTAINERS):
            yield child
        else:
            yield from repeated_blocks(child)


def callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from callable_children(child) if isinstance(child, _CONTAINERS) else (child,)
