"""The strategies for the `pytorch_lightning` and `lightning_fabric` packages.

Those are copies of `lightning.pytorch` and `lightning.fabric`, with classes of their own. So the modules that
derive from such classes run a second time, as this one's submodules, with their imports renamed.
"""

from __future__ import annotations

import builtins
import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from teraio_lightning.registration import STRATEGIES

_SOURCES = "teraio_lightning.frontends"
_MODULES = ("checkpoints", "ddp", "fabric", "fsdp", "lightning_private", "strategy")
_RENAMED = {"lightning.pytorch": "pytorch_lightning", "lightning.fabric": "lightning_fabric"}
_RENAMED |= {f"{_SOURCES}.{name}": f"{__name__}.{name}" for name in _MODULES}
_PREFIX = re.compile(rf"^({'|'.join(map(re.escape, _RENAMED))})\b")

__path__: list[str] = []


def _import_renamed(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    return builtins.__import__(_PREFIX.sub(lambda found: _RENAMED[found[0]], name), *args, **kwargs)


class _Importer(SourceFileLoader):
    """Finds and runs this module's submodules."""

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        parent, _dot, child = name.rpartition(".")
        if parent != __name__ or child not in _MODULES:
            return None
        return spec_from_loader(name, cls(name, str(Path(__file__).parent / "frontends" / f"{child}.py")))

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_renamed}
        super().exec_module(module)


def __getattr__(name: str) -> Any:
    for strategy in STRATEGIES.values():
        if name == strategy.kind:
            return getattr(import_module(f"{__name__}.{strategy.module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


sys.meta_path.append(_Importer)
