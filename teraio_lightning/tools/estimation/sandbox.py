"""Lets a script that expects a GPU and writes files run without a GPU, and leave no file behind."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs
import torch
from torch.overrides import TorchFunctionMode

from teraio_lightning import libc
from teraio_lightning.patching import patched

Original = Callable[..., Any]


@contextmanager
def treat_cuda_as_cpu() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_OnCpu())
        stack.enter_context(patched("names_a_device", _with_cpu))
        stack.enter_context(patched("asks_for_bf16", lambda *_, **__: True))
        stack.enter_context(patched("needs_a_gpu", lambda *_, **__: 0))
        yield


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("cuda", "pin_memory"):
            return args[0]
        return _with_cpu(func, *args, **kwargs or {})


def _with_cpu(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    def cpu(value: Any) -> Any:
        if isinstance(value, (str, torch.device)) and str(value).partition(":")[0] in ("cuda", "gpu"):
            return type(value)("cpu")
        return value

    return original(*map(cpu, args), **{name: cpu(value) for name, value in kwargs.items()})


@contextmanager
def confine_writes(folder: Path) -> Iterator[None]:
    """What Python code writes goes to a mirror under `folder`, and what it removes stays. Caches are exempt.

    The kernel is asked to refuse all other writes, such as those of C code and of child processes.
    """
    cache = platformdirs.user_cache_dir(ensure_exists=True)
    hubs = [value for name, value in os.environ.items() if name.startswith("HF_") and os.path.isabs(value)]
    writable = [os.path.realpath(path) for path in (str(folder), "/dev", "/proc", cache, *hubs)]
    libc.allow_writes_only_under(writable)
    mirror = _Mirror(str(folder / "mirror"), writable)
    with ExitStack() as stack:
        for name in ("opens", "looks_up", "makes_directory", "changes_files"):
            stack.enter_context(patched(name, partial(getattr(_Mirror, name), mirror)))
        stack.enter_context(patched("saves_tensors", lambda *_, **__: None))
        yield


class _Mirror:
    """Each public method is the guard for the patch of its name, and receives the original function first."""

    def __init__(self, root: str, writable: list[str]) -> None:
        self._root, self._writable = root, tuple(f"{path}/" for path in writable)

    def opens(self, original: Original, file: Any, *args: Any, **kwargs: Any) -> Any:
        mode = [*args, kwargs.get("mode", kwargs.get("flags", "r"))][0]
        writes = mode & (os.O_WRONLY | os.O_RDWR) if isinstance(mode, int) else set(mode) & set("wax+")
        if writes and (twin := self._twin(file)):
            os.makedirs(os.path.dirname(twin), exist_ok=True)
            return original(twin, *args, **kwargs)
        return self.looks_up(original, file, *args, **kwargs)

    def looks_up(self, original: Original, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        """A directory that really exists is listed as it really is."""
        twin = None if kwargs.get("dir_fd") else self._twin(path)
        is_new = twin and os.access(twin, os.F_OK) and not (os.access(path, os.F_OK) and os.path.isdir(twin))
        return original(twin if is_new else path, *args, **kwargs)

    def makes_directory(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        if twin := self._twin(path):
            return os.makedirs(twin, exist_ok=True)
        return original(path, *args, **kwargs)

    def changes_files(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not any(map(self._twin, args)) or kwargs.get("dir_fd"):
            return original(*args, **kwargs)
        with suppress(OSError):  # the file is a real one, and stays as it is
            original(*(self._twin(value) or value for value in args), **kwargs)
        return None

    def _twin(self, path: Any) -> str | None:
        """Where the path lies in the mirror. None if it needs none."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        absolute = os.path.abspath(os.fsdecode(path))
        return None if f"{absolute}/".startswith(self._writable) else self._root + absolute
