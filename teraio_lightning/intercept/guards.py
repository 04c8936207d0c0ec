"""What happens before code reaches a tensor's memory without an operator. patching.py gives the reasons."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch

from teraio_lightning.errors import ConfigError
from teraio_lightning.gate.library import is_watching, locked, native, scoped
from teraio_lightning.intercept.cudnn_attention import keeping_gradient_strides
from teraio_lightning.intercept.dlpack import guarding_c_exports
from teraio_lightning.intercept.pointers import Pointers
from teraio_lightning.intercept.second_pass import UnseenWrites
from teraio_lightning.memory.pins import Condition
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import storages_in
from teraio_lightning.patching import Guard, patched
from teraio_lightning.runtime.compiled import CompiledGraphs
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.torch_private import (
    APPLY_IS_PYTHON,
    Storage,
    forward_class,
    has_storage,
    keeping_compiled_graphs,
    never_compile,
    saved_tensors_of,
    storage_of,
    tensor_on,
    tree_leaves,
)

Original = Callable[..., Any]

_OPERATORS_ONLY = ("torch.", "teraio_lightning.")  # their custom functions launch no kernels of their own


class Guards:
    """Each public method is the guard for the patch of its name, and receives the original function first."""

    def __init__(self, executor: Executor, writes: UnseenWrites) -> None:
        self._executor, self._memory, self._registry = executor, executor.memory, executor.memory.registry
        self._exclusively, self.pointers = executor.memory.exclusively, Pointers(executor, writes)
        self._writes = writes
        executor.handlers["pointer"] = self.pointers.for_cpp
        self._graphs = CompiledGraphs(executor.memory)

    @contextmanager
    def installed(self) -> Iterator[None]:
        names = ["pointer", "export", "cuda_interface", "read", "write", "replace_memory", "new_storage"]
        names += ["custom_forward" if APPLY_IS_PYTHON else "custom_forward_lookup", "custom_backward"]
        names += ["compiled_region", "cuda_graph", "start_coalescing", "end_coalescing"]
        with ExitStack() as stack:
            for name in (*names, "wait_for_collective", "memory_pool", "cuda_setting"):
                guard = partial(_if_watching, getattr(self, name))
                stack.enter_context(patched(name, guard, compiles_inside=name.startswith("custom")))
            stack.enter_context(keeping_compiled_graphs())
            stack.enter_context(self._graphs.installed())
            stack.enter_context(guarding_c_exports(self._exported, self._borrowed))
            if not self._memory.device.reads_host:
                stack.enter_context(keeping_gradient_strides())
            yield

    def pointer(self, original: Original, owner: torch.Tensor | Storage) -> Any:
        """Triton calls this for every argument of every launch."""
        storage = owner if isinstance(owner, Storage) else storage_of(owner) if has_storage(owner) else None
        caller = sys._getframe(3)  # above `_if_watching` and the patch's wrapper
        if storage is None:
            return original(owner)
        address = self._exclusively(
            self.pointers.for_python, owner, storage, partial(original, owner), caller
        )
        return original(owner) if address is None else address

    def export(self, original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """The array is built on a storage of its own over the same bytes, whose death ends the pin."""
        # `numpy` copies a GPU tensor with operators, and refuses one that needs gradients.
        shares = original.__name__ != "numpy" or (
            tensor.is_cpu and (kwargs.get("force") or not tensor.requires_grad)
        )
        return original(self._exported(tensor) if shares else tensor, *args, **kwargs)

    def cuda_interface(self, original: Original, tensor: torch.Tensor) -> Any:
        if tensor.is_cuda:  # consumers keep the tensor for as long as the pointer
            alive = weakref.ref(tensor)
            self._exclusively(lambda: self._lend(self._registry.gather(tensor), lambda: alive() is None))
        return original(tensor)

    def read(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """On a GPU these copy to the host with an operator first, except for `_write_file` in torch 2.11."""
        if self._memory.device.reads_host:
            return self._holding(args, partial(original, *args, **kwargs), writes=False, traced=False)
        if original.__name__ != "_write_file":
            return original(*args, **kwargs)
        return original(args[0].cpu(), *args[1:], **kwargs)

    def write(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._writes.note([args[0]] if isinstance(args[0], Storage) else storages_in(args[0]))
        return self._holding(args, partial(original, *args, **kwargs), writes=True)

    def replace_memory(self, original: Original, storage: Storage, *args: Any, **kwargs: Any) -> Any:
        """A resized storage gets room like any other. One that is shared stays in memory from then on."""
        self._writes.note([storage])
        stays_movable = original.__name__ == "resize_" and bool(args and args[0])
        return self._exclusively(
            self._executor.replace_memory, storage, stays_movable, partial(original, storage, *args, **kwargs)
        )

    def new_storage(self, original: Original, kind: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        sized = kind is Storage and len(args) == len(kwargs) == 1 and isinstance(args[0], int)
        if not sized or device is None or torch.device(device).type != "cuda":
            return original(kind, *args, **kwargs)
        return storage_of(torch.empty(args[0], dtype=torch.uint8, device=device))

    def custom_forward(self, original: Original, kind: type, *args: Any, **kwargs: Any) -> Any:
        return self._custom_function(kind, lambda: (args, kwargs), partial(original, kind, *args, **kwargs))

    def custom_forward_lookup(self, original: Original, kind: type, name: str) -> Any:
        found = original(kind, name)
        if name != "forward" or kind.__module__.startswith(_OPERATORS_ONLY):
            return found

        @wraps(found)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not is_watching():
                return found(*args, **kwargs)
            return self._custom_function(kind, lambda: (args, kwargs), partial(found, *args, **kwargs))

        never_compile(forward, nor_callees=False)
        return forward

    def custom_backward(self, original: Original, context: Any, *args: Any) -> Any:
        def received() -> Any:
            return args, saved_tensors_of(context), vars(context)

        return self._custom_function(forward_class(context), received, partial(original, context, *args))

    def compiled_region(self, original: Original, graph: Any, inputs: list[Any]) -> Any:
        return self._graphs.run(original, graph, inputs)

    def cuda_graph(self, *_: Any, **__: Any) -> None:
        raise ConfigError(
            "CUDA graphs fix tensors' addresses, which offloading changes. Remove torch.cuda.graph, "
            'and compile with mode="default" or "max-autotune-no-cudagraphs".'
        )

    def memory_pool(self, original: Original, device: int, pool: tuple[int, int]) -> None:
        def note() -> None:
            self._memory.pools.note((device, pool), is_open="begin" in original.__name__)
            self._memory.budget.note_pools(self._memory.pools.are_in_use)

        original(device, pool)
        locked(note)

    def cuda_setting(self, original: Original, *args: Any) -> None:
        original(*args)
        locked(native.forget_settings)

    def start_coalescing(self, original: Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._exclusively(self._executor.collectives.start_coalescing)

    def end_coalescing(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        self._exclusively(self._executor.collectives.end_coalescing, work)
        return work

    def wait_for_collective(self, original: Original, work: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(work, *args, **kwargs)
        self._exclusively(self._executor.collectives.waited, work)
        return result

    def _custom_function(self, kind: type, received: Callable[[], Any], run: Callable[[], Any]) -> Any:
        """Without the gate's pointer hook, nothing would show its writes, so it is taken to make them."""
        if kind.__module__.startswith(_OPERATORS_ONLY):
            return run()
        return self._holding(received(), run, writes=not self._executor.has_hook)

    def _holding(self, tree: Any, run: Callable[[], Any], *, writes: bool, traced: bool = True) -> Any:
        """The storages under `tree`, and whatever `run` allocates, stay in memory until it returns."""

        def hold() -> None:
            storages = [
                *storages_in(tree),
                *(leaf for leaf in tree_leaves(tree) if isinstance(leaf, Storage)),
            ]
            records = [record for record in map(self._registry.find, storages) if record]
            if traced:
                self._executor.access(records, writes=writes)
            else:
                self._memory.make_resident(records)
            for record in records:
                native.pin_in_scope(record)

        def hold_and_run() -> Any:
            self._exclusively(hold)
            return run()

        never_compile(hold_and_run, nor_callees=False)
        return scoped(hold_and_run)

    def _exported(self, tensor: torch.Tensor) -> torch.Tensor:
        alias = self._exclusively(self._alias_for_export, tensor) if has_storage(tensor) else None
        return tensor if alias is None else alias.requires_grad_(tensor.requires_grad)

    def _borrowed(self, tensor: torch.Tensor) -> torch.Tensor:
        def lend() -> None:
            for record in self._registry.gather(tensor):
                self.pointers.for_cpp(record)

        self._exclusively(lend)
        return tensor

    def _alias_for_export(self, tensor: torch.Tensor) -> torch.Tensor | None:
        if (record := self._registry.find(storage := storage_of(tensor))) is None:
            return None
        windows: list[Callable[[], object]] = [lambda: storage]
        self._lend([record], lambda: windows[0]() is None)
        windows[0] = weakref.ref(window := storage[:])
        return tensor_on(window, tensor)

    def _lend(self, records: list[StorageRecord], until: Condition) -> None:
        self._executor.access(records, writes=True)
        self._memory.verify(wait=True)
        self._memory.pins.add(records, until)
        for record in records:
            self._writes.note_export(record.storage, until)


def _if_watching(guard: Guard, original: Original, *args: Any, **kwargs: Any) -> Any:
    """The runtime's own code, kernels and a forked child go straight to the original."""
    return guard(original, *args, **kwargs) if is_watching() else original(*args, **kwargs)


# torch.compile goes on working inside a custom function, but must leave our own code alone.
never_compile(_if_watching, Guards.custom_forward, Guards.custom_backward, nor_callees=False)
never_compile(Guards._custom_function, Guards._holding, nor_callees=False)
never_compile(Guards.custom_forward_lookup)
