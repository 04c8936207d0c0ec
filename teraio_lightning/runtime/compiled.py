"""Shows the gate what Inductor has compiled, which allocates and launches kernels without the dispatcher.

A graph usually runs as one operator, whose effects are read off its nodes. All its tensors must then be in
memory at once. If they do not fit, as with a whole model, the graph is opened: its generated code runs as it
is, with each of its kernels and allocations as an operator. Either way, the bits are those of stock.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from operator import add, floordiv, getitem, mod, mul, sub
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.gate.library import is_watching, locked, native
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.registry import storages_in
from teraio_lightning.patching import replaced
from teraio_lightning.runtime.generated import ALLOCATORS, GeneratedCode
from teraio_lightning.runtime.operators import INDUCTOR, Operator
from teraio_lightning.torch_private import (
    define_for_good,
    generated_modules,
    graph_of,
    is_backward_graph,
    never_compile,
    schema_of,
    storage_of,
    triton_inputs,
)

# Besides those that can be replayed alone. Inductor computes none of them with atomic additions.
_DETERMINISTIC = frozenset(
    """convert_element_type reshape var_mean amax amin full iota sym_size fma prepare_softmax_online
    inductor_seeds inductor_lookup_seed inductor_random _unsafe_view""".split()  # noqa: SIM905
)
_ON_SIZES_AND_TUPLES = (getitem, add, sub, mul, floordiv, mod)
_ARGUMENTS = "(int key, Device device, Tensor(a!)[] written, Tensor[] read, int[] numbers) -> Tensor[]"
_FULL = 7 / 8  # of the limit: the most that a closed graph may need, since its inputs fragment the rest

_thread = threading.local()  # `run` is what the operator that is about to be called stands for
_replayable: dict[int, Callable[[list[Tensor], list[int]], list[Tensor]]] = {}  # by their keys


def _kernel(key: int, _: Any, written: list[Tensor], read: list[Tensor], numbers: list[int]) -> list[Tensor]:
    return _replayable[key](read, numbers) if key else _thread.run()


@cache
def _operator(name: str) -> Callable[..., list[Tensor]]:
    """`Operator.named` has the facts about each."""
    call = define_for_good(INDUCTOR, name, _ARGUMENTS, _kernel)
    locked(native.add_new_operators)
    return call


def _run_as(
    name: str,
    device: torch.device,
    written: list[Tensor],
    read: list[Tensor],
    run: Callable[[], list[Tensor]],
) -> list[Tensor]:
    """Calls `run` as the kernel of an operator that has these operands, and is never replayed."""
    _thread.run = run
    try:
        return _operator(name)(0, device, written, read, [])
    finally:
        _thread.run = None


class CompiledGraphs:
    """Owns the regions of one session, and the changes to their generated modules."""

    def __init__(self, memory: MemoryManager) -> None:
        self._memory, self._undo = memory, ExitStack()
        self._regions: dict[int, _Region] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        with self._undo:
            self._undo.callback(_replayable.clear)
            yield

    def run(self, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        if (region := self._regions.get(id(graph))) is None:  # the entry keeps the graph alive, and so its id
            region = self._regions[id(graph)] = _Region(
                self._memory, partial(original, graph), graph, self._undo
            )
        return region(inputs)


class _Region:
    """One compiled graph."""

    def __init__(
        self, memory: MemoryManager, run: Callable[[list[Any]], Any], graph: Any, undo: ExitStack
    ) -> None:
        self._memory, self._run, self._graph, self._undo = memory, run, graph, undo
        self._device, self._code = memory.registry.device, GeneratedCode.read(graph.source_code)
        calls = _operators_in(graph_of(graph))
        self._is_pure = calls is not None
        self._is_deterministic = calls is not None and all(map(_is_deterministic, calls))
        self._constants = [value for value in (graph.constants or {}).values() if isinstance(value, Tensor)]

    def __call__(self, inputs: list[Any]) -> Any:
        if self._code:
            given = sum(storage.nbytes() for storage in set(storages_in(inputs)))
            if (
                given + self._code.most_allocated(inputs) > self._memory.budget.limit * _FULL
                and self._is_open
            ):
                return self._run(inputs)
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        numbers = [value for value in inputs if type(value) is int]
        written, read = self._memory.exclusively(self._by_effect, tensors)
        read += self._constants
        if self._is_deterministic and not written and len(tensors) + len(numbers) == len(inputs):
            _replayable[id(self)] = partial(self._run_on, [type(value) is int for value in inputs])
            made = _operator("replayable_region")(id(self), self._device, [], read, numbers)
        else:
            made = _run_as("region", self._device, written, read, lambda: self._flatten(self._run(inputs)))
        inputs.clear()  # as the generated code does
        kind, results = _thread.outline
        made.reverse()
        return kind([made.pop() if result is Tensor else result for result in results])

    def _by_effect(self, tensors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Those that the graph may write, and the others."""
        if not self._is_pure:
            return tensors, []
        if not is_backward_graph(self._graph):
            return [], tensors
        # A backward pass may put its results in what the forward pass saved.
        written: list[Tensor] = []
        read: list[Tensor] = []
        for tensor in tensors:
            record = self._memory.registry.find(storage_of(tensor))
            (read if record and record.is_weight else written).append(tensor)
        return written, read

    def _run_on(self, are_numbers: list[bool], tensors: list[Tensor], numbers: list[int]) -> list[Tensor]:
        values = iter(tensors), iter(numbers)
        return self._flatten(self._run([next(values[is_number]) for is_number in are_numbers]))

    def _flatten(self, results: Any) -> list[Tensor]:
        """An operator returns only the tensors. The rest is left for the caller."""
        _thread.outline = type(results), [Tensor if isinstance(value, Tensor) else value for value in results]
        return [value for value in results if isinstance(value, Tensor)]

    @cached_property
    def _is_open(self) -> bool:
        """Replaces the global names through which the generated code allocates and launches."""
        assert self._code is not None
        modules = generated_modules(self._graph)
        for module in modules:
            for name, read_only in self._code.kernels.items():
                if not isinstance(kernel := getattr(module, name), _Launcher):  # graphs may share a module
                    self._undo.enter_context(
                        replaced(module, name, _Launcher(kernel, read_only, self._device))
                    )
            for name, device in ALLOCATORS.items():
                if hasattr(module, name):
                    self._undo.enter_context(
                        replaced(module, name, partial(_empty, getattr(module, name), device))
                    )
        return bool(modules)


class _Launcher:
    """Takes the place of a C++ kernel, which is called, or of a Triton kernel, whose `run` is."""

    def __init__(self, kernel: Any, read_only: set[int] | None, device: torch.device) -> None:
        self._kernel, self._device = kernel, device
        self._read_only = triton_inputs(kernel) if read_only is None else read_only

    def __call__(self, *args: Any) -> None:
        self._launch(self._kernel, args, {})

    def run(self, *args: Any, **kwargs: Any) -> None:
        self._launch(self._kernel.run, args, kwargs)

    def _launch(self, launch: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_watching():  # the graph is closed this time, since its tensors are smaller
            launch(*args, **kwargs)
            return
        written: list[Tensor] = []
        read: list[Tensor] = []
        for position, value in enumerate((*args, *kwargs.values())):
            if isinstance(value, Tensor):
                (read if position in self._read_only else written).append(value)

        def run() -> list[Tensor]:
            launch(*args, **kwargs)
            return []

        _run_as("kernel", self._device, written, read, run)


def _empty(
    original: Callable[..., Tensor], device: str, size: Any, stride: Any, dtype: torch.dtype
) -> Tensor:
    if not is_watching():
        return original(size, stride, dtype)
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


def _operators_in(graph: torch.fx.Graph | None) -> list[Operator] | None:
    """Apart from views. None if anything in the graph may write to a tensor that it did not make."""
    if graph is None:
        return None
    calls = []
    for node in graph.nodes:
        if node.op == "call_function" and (schema := schema_of(node.target)):
            if schema.is_mutable or not any(result.alias_info for result in schema.returns):
                calls.append(Operator.named(f"{schema.name}.{schema.overload_name}".rstrip(".")))
        elif node.op.startswith("call_") and node.target not in _ON_SIZES_AND_TUPLES:
            return None
    known = all(call.name.startswith(("aten.", "prims.")) and not call.written for call in calls)
    return calls if known else None


def _is_deterministic(call: Operator) -> bool:
    return call.replayable or call.name.split(".")[1] in _DETERMINISTIC


never_compile(_kernel, CompiledGraphs.run)
