"""Wraps, while training, the few ways to reach a tensor's memory without an operator."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from teraio_lightning.errors import ConfigError
from teraio_lightning.patching import replaced
from teraio_lightning.runtime.blocks import DROPPED, Block
from teraio_lightning.runtime.engine import Engine
from teraio_lightning.runtime.operators import PLAIN_TENSORS
from teraio_lightning.torch_private import (
    APPLY_IS_PYTHON,
    STORAGE_REPLACERS,
    STORAGE_WRITER,
    BackwardCFunction,
    FunctionBase,
    Storage,
    forward_class,
    never_compile,
    parts_of,
    raw_kernels,
    saved_tensors_of,
    storage_of,
    tree_leaves,
    unobserved,
)

# A raw pointer is for a kernel that is about to be launched, perhaps after a few allocations.
_POINTER_LIFETIME = 16  # operators
_OPERATORS_ONLY = ("torch.", "teraio_lightning.")  # their custom functions launch no kernels of their own

# Tensor's methods that go to its memory, by what they do there. tests/test_public_api.py looks for more.
_POINTERS = ("data_ptr", "const_data_ptr")
_EXPORTS = ("numpy", "__dlpack__")
_LOOPS = ("apply_", "map_", "map2_")
# Whatever turns tensors into numbers ends in one of these, `torch.tensor` included, which switches modes off.
_READS = ("__repr__", "tolist", "item", "__float__", "__int__", "__index__", "__bool__", "__complex__")


@contextmanager
def guarded(engine: Engine) -> Iterator[None]:
    guards = _Guards(engine)
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        *((torch.Tensor, name, guards.pointer) for name in _POINTERS if hasattr(torch.Tensor, name)),
        *((torch.Tensor, name, guards.export) for name in _EXPORTS),
        *((torch.Tensor, name, guards.glance) for name in _READS),
        *((torch.Tensor, name, guards.loop) for name in _LOOPS),
        (Storage, "data_ptr", guards.storage_pointer),
        (Storage, "_byteswap", guards.storage_pointer),
        (torch.utils.dlpack, "to_dlpack", guards.export),
        (torch, "to_dlpack", guards.export),
        (torch.Tensor, "untyped_storage", guards.storage),
        (torch.cuda.CUDAGraph, "capture_begin", _refuse_cuda_graph),
        (Storage, STORAGE_WRITER, guards.write_storage),
        *((Storage, name, guards.surrender) for name in STORAGE_REPLACERS),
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
        if not engine.device.reads_host:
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


def _with_guarded_forward(kind: type, guards: _Guards, name: str) -> Any:
    found = type.__getattribute__(kind, name)
    if name != "forward" or kind.__module__.startswith(_OPERATORS_ONLY) or torch.compiler.is_compiling():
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


class _Guards:
    """Each guard receives the original, then its arguments."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._table, self._holds = engine, engine.table, engine.room.holds

    def pointer(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        if self._block_of(tensor):
            until = self._engine.operators_run + _POINTER_LIFETIME
            self._hold([tensor], lambda: self._engine.operators_run > until)
        return original(tensor)

    def storage_pointer(self, original: Callable[..., Any], storage: Storage, *args: Any) -> Any:
        """Libraries compare these addresses over a whole model to find ties, so this fetches nothing."""
        if block := self._table.find(storage):
            self._engine.note_unseen_write(block)
        return original(storage, *args)

    def loop(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._holding((args, kwargs)):
            return original(*args, **kwargs)

    def export(self, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The array is built on a storage of its own over the same bytes, whose death ends the hold."""
        if not self._block_of(tensor) or (
            tensor.requires_grad and not kwargs.get("force") and original.__name__ == "numpy"
        ):
            return original(tensor, *args, **kwargs)
        windows: list[Callable[[], object]] = [lambda: tensor]
        self._hold([tensor], lambda: windows[0]() is None)
        window = storage_of(tensor)[:]
        try:
            with raw_kernels():
                alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                alias.set_(window, tensor.storage_offset(), tensor.shape, tensor.stride())
                alias = alias.conj() if tensor.is_conj() else alias
                alias = alias._neg_view() if tensor.is_neg() else alias
                return original(alias.requires_grad_(tensor.requires_grad), *args, **kwargs)
        finally:
            windows[0] = weakref.ref(window)

    def glance(self, original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """For calls that only read, and keep nothing."""
        block = self._block_of(tensor)
        composed = block is None and (type(tensor) not in PLAIN_TENSORS or tensor.layout != torch.strided)
        if composed or (block and (block.state or block.queued_until > self._engine.deferred.done)):
            self._engine.load(_tensors_in(tensor))
        return original(tensor, *args, **kwargs)

    def storage(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        # A storage that is away can be saved and copied as it is. One that was dropped or awaits its
        # update cannot, and whoever holds this one may read it at any time.
        block = self._block_of(tensor)
        if block and (
            block.origin or block.state == DROPPED or block.queued_until > self._engine.deferred.done
        ):
            self._engine.load([tensor])
            block.origin = None
        return original(tensor)

    def new_storage(self, original: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
        """`deepcopy` and `torch.load` allocate storages without an operator, which would make room."""
        device = kwargs.get("device")
        sized = kind is Storage and len(args) == len(kwargs) == 1 and isinstance(args[0], int)
        if not sized or device is None or torch.device(device).type != "cuda" or self._engine.busy:
            return original(kind, *args, **kwargs)
        return torch.empty(args[0], dtype=torch.uint8, device=device).untyped_storage()

    def write_storage(self, original: Callable[..., Any], storage: Storage, *args: Any) -> Any:
        if self._table.find(storage):
            with raw_kernels():
                tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            self._engine.load([tensor])
        return original(storage, *args)

    def cuda_interface(self, original: Callable[..., Any], tensor: torch.Tensor) -> Any:
        if tensor.is_cuda and self._block_of(tensor):  # consumers keep the tensor for as long as the pointer
            alive = weakref.ref(tensor)
            self._hold([tensor], lambda: alive() is None)
        return original(tensor)

    def surrender(self, original: Callable[..., Any], storage: Storage, *args: Any, **kwargs: Any) -> Any:
        """Whoever resizes or shares a storage manages its memory from then on. It still counts."""
        size = args[0] if original.__name__ == "resize_" and args else 0
        return self._engine.surrender(storage, size, lambda: original(storage, *args, **kwargs))

    def forward(self, kind: Any, *args: Any, **kwargs: Any) -> Any:
        with self.custom_function(kind, lambda: (args, kwargs)):
            inherited: Any = super(FunctionBase, kind)
            return inherited.apply(*args, **kwargs)

    def backward(self, original: Callable[..., Any], context: Any, *args: Any) -> Any:
        with self.custom_function(
            forward_class(context), lambda: (args, saved_tensors_of(context), vars(context))
        ):
            return original(context, *args)

    @contextmanager
    def custom_function(self, kind: type, received: Callable[[], Any]) -> Iterator[None]:
        """Its kernels may be invisible, so what it receives, saved or allocates stays until it returns."""
        engine = self._engine
        if kind.__module__.startswith(_OPERATORS_ONLY) or engine.busy or engine.passive:
            yield
            return
        with self._holding(received()), engine.holding_results():
            yield

    @contextmanager
    def _holding(self, tree: Any) -> Iterator[None]:
        running = [True]
        self._hold(_tensors_in(tree), lambda: not running)
        try:
            yield
        finally:
            running.clear()

    def _hold(self, tensors: list[torch.Tensor], is_over: Callable[[], bool]) -> None:
        self._engine.expose(tensors, lambda blocks: self._holds.add(blocks, is_over))

    def _block_of(self, tensor: torch.Tensor) -> Block | None:
        try:
            return self._table.find(storage_of(tensor))
        except (RuntimeError, TypeError):  # no storage of its own
            return None


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    with unobserved():
        return [
            part for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) for part in parts_of(leaf)
        ]
