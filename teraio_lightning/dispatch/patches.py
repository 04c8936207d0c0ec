"""Everything that is changed in PyTorch while offloading. All of it is undone afterwards."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from teraio_lightning.devices.cpu_allocator import CpuCachingAllocator
from teraio_lightning.dispatch.guards import OPERATORS_ONLY, Guards
from teraio_lightning.dispatch.mode import OffloadMode
from teraio_lightning.dispatch.runner import OperatorRunner
from teraio_lightning.dispatch.waiting import WaitingMode
from teraio_lightning.errors import ConfigError
from teraio_lightning.operators.dispatch_state import watching_autocast
from teraio_lightning.patching import replaced
from teraio_lightning.torch_private import (
    APPLY_IS_PYTHON,
    STORAGE_REPLACERS,
    STORAGE_WRITER,
    BackwardCFunction,
    FunctionBase,
    Storage,
    before_storages_die,
    never_compile,
    visible_compiled_regions,
    visible_tensor_construction,
)

# Tensor's methods that go to its memory, by what they do there. test_public_api.py looks for more.
_POINTERS = ("data_ptr", "const_data_ptr")
_EXPORTS = ("numpy", "__dlpack__")
_LOOPS = ("apply_", "map_", "map2_")
# Whatever turns tensors into numbers ends in one of these, `torch.tensor` included, which switches modes off.
_READS = ("__repr__", "tolist", "item", "__float__", "__int__", "__index__", "__bool__", "__complex__")
_COLLECTIONS_BETWEEN_FULL_ONES = 300


@contextmanager
def intercepting(runner: OperatorRunner, mode: WaitingMode | None) -> Iterator[None]:
    memory, on_cpu = runner.memory, runner.memory.device.reads_host
    with ExitStack() as stack:

        def start_caching() -> None:
            memory.device.cache = CpuCachingAllocator()
            stack.enter_context(before_storages_die(memory.lock.before_death, memory.registry.min_size))

        memory.residency.on_offloading = start_caching if on_cpu else memory.start_compacting
        stack.enter_context(_fewer_full_collections())
        stack.enter_context(visible_compiled_regions())
        stack.enter_context(watching_autocast())
        stack.enter_context(_guarded(Guards(runner), on_cpu=on_cpu))
        if not on_cpu:
            stack.enter_context(visible_tensor_construction())
        if mode:
            mode.start(runner)
        else:
            stack.enter_context(OffloadMode(runner))
        yield


@contextmanager
def _fewer_full_collections() -> Iterator[None]:
    """Records outlive the young collections, which would set off a walk over all of PyTorch in every step."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _COLLECTIONS_BETWEEN_FULL_ONES))
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@contextmanager
def _guarded(guards: Guards, *, on_cpu: bool) -> Iterator[None]:
    """Wraps the few ways to reach a tensor's memory without an operator."""
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        *((torch.Tensor, name, guards.pointer) for name in _POINTERS if hasattr(torch.Tensor, name)),
        *((torch.Tensor, name, guards.export) for name in _EXPORTS),
        *((torch.Tensor, name, guards.read) for name in _READS),
        *((torch.Tensor, name, guards.loop) for name in _LOOPS),
        (Storage, "data_ptr", guards.storage_pointer),
        (Storage, "_byteswap", guards.storage_pointer),
        (torch.utils.dlpack, "to_dlpack", guards.export),
        (torch, "to_dlpack", guards.export),
        (torch.Tensor, "untyped_storage", guards.storage),
        (torch.cuda.CUDAGraph, "capture_begin", _refuse_cuda_graph),
        (Storage, STORAGE_WRITER, guards.write_storage),
        *((Storage, name, guards.replace_memory) for name in STORAGE_REPLACERS),
        *(
            (BackwardCFunction, name, guards.backward)
            for name in ("apply", "apply_boxed")
            if hasattr(BackwardCFunction, name)
        ),
    ]
    with ExitStack() as stack:
        for owner, name, guard in patches:
            stack.enter_context(replaced(owner, name, _wrap(getattr(owner, name), guard)))
        interface = functools.partial(
            guards.cuda_interface, vars(torch.Tensor)["__cuda_array_interface__"].fget
        )
        stack.enter_context(replaced(torch.Tensor, "__cuda_array_interface__", property(interface)))
        if not on_cpu:
            stack.enter_context(
                replaced(
                    Storage, "__new__", staticmethod(functools.partial(guards.new_storage, Storage.__new__))
                )
            )
        if APPLY_IS_PYTHON:
            stack.enter_context(replaced(FunctionBase, "apply", classmethod(guards.forward)))
        else:
            lookup = functools.partialmethod(_with_guarded_forward, guards)
            stack.enter_context(replaced(type(FunctionBase), "__getattribute__", lookup))
        yield


def _wrap(original: Callable[..., Any], guard: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return guard(original, *args, **kwargs)

    never_compile(wrapper)  # or, after a graph break, it would take itself to be compiling
    return wrapper


def _with_guarded_forward(kind: type, guards: Guards, name: str) -> Any:
    found = type.__getattribute__(kind, name)
    if name != "forward" or kind.__module__.startswith(OPERATORS_ONLY) or torch.compiler.is_compiling():
        return found

    def guard(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with guards.custom_function(kind, lambda: (args, kwargs)):
            return original(*args, **kwargs)

    return _wrap(found, guard)


def _refuse_cuda_graph(*_: Any, **__: Any) -> None:
    raise ConfigError(
        "CUDA graphs fix tensors' addresses, which offloading changes. Remove torch.cuda.graph, "
        'and compile with mode="default" or "max-autotune-no-cudagraphs".'
    )
