"""Runs a region that Inductor has compiled as one operator, whose effects are read off its graph.

Inductor's code allocates its buffers without the dispatcher, and nothing shows when a kernel that it has
launched is done with its pointers. So its tensors cannot safely come and go one by one while it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import add, floordiv, getitem, mod, mul, sub
from typing import Any

import torch

from teraio_lightning.gate.library import native, scoped, unseen
from teraio_lightning.gate.shared import TRACED, UNTRACKED, shared
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.memory.registry import storages_in
from teraio_lightning.runtime.call import Call
from teraio_lightning.runtime.executor import Executor
from teraio_lightning.runtime.operators import Operator
from teraio_lightning.torch_private import graph_of, in_backward, schema_of

# Besides those that can be replayed alone. Inductor computes none of them with atomic additions.
_DETERMINISTIC = frozenset(
    """convert_element_type reshape var_mean amax amin full iota sym_size fma prepare_softmax_online
    inductor_seeds inductor_lookup_seed inductor_random _unsafe_view""".split()  # noqa: SIM905
)
_ON_SIZES_AND_TUPLES = (getitem, add, sub, mul, floordiv, mod)


class CompiledRegion(Operator):
    """The facts about one compiled graph."""

    needs_headroom = True

    def __init__(self, executor: Executor, run: Callable[[list[Any]], Any], graph: Any) -> None:
        super().__init__("inductor_compiled_code")
        self._executor, self._run = executor, run
        calls = _operators_in(graph_of(graph))
        self._is_pure = calls is not None
        self.replayable = calls is not None and all(map(_is_deterministic, calls))
        self.random = any(call.random or "inductor_seed" in call.name for call in calls or ())
        self.kernel = lambda inputs: self(inputs, replaying=True)

    def __call__(self, inputs: list[Any], *, replaying: bool = False) -> Any:
        memory = self._executor.memory
        call = memory.exclusively(self._describe, inputs, replaying)

        def run() -> Any:
            memory.exclusively(self._acquire, call)
            try:
                results = unseen(self._run, inputs)
            except torch.OutOfMemoryError as error:
                raise memory.exclusively(self._executor.refusal, call) from error
            return results, memory.exclusively(self._commit, call, results)

        results, outputs = scoped(run)
        memory.exclusively(lambda: [native.pin_in_scope(record.key) for record in outputs])
        return results

    def _describe(self, inputs: list[Any], replaying: bool) -> Call:
        records = list(map(self._executor.memory.registry.find, storages_in(inputs)))
        tracked = written = [record for record in records if record]
        if self._is_pure:  # but a backward pass may put its results in what the forward pass saved
            written = (
                [record for record in tracked if not record.is_weight]
                if in_backward() and not replaying
                else []
            )
        call = self._executor.python_call(self, tracked, written)
        call.flags = call.flags & ~(TRACED * replaying) | UNTRACKED * (len(tracked) < len(records))
        call.arguments = (list(inputs),), {}
        return call

    def _acquire(self, call: Call) -> None:
        shared.operators += call.flags & TRACED
        self._executor.acquire(call)
        for record in call.inputs:
            native.pin_in_scope(record.key)

    def _commit(self, call: Call, results: Any) -> list[StorageRecord]:
        registry, given = self._executor.memory.registry, set(storages_in(call.arguments))
        outputs = [
            registry.track(storage)
            for storage in dict.fromkeys(storages_in(results))
            if storage.device == registry.device and storage.resizable()
            if storage not in given and not registry.find(storage)
        ]
        for record in call.inputs:
            native.arm(record.key)  # the region has taken its pointer
        self._executor.finish_python_call(call, outputs, lambda: results)
        return outputs


def run_compiled(executor: Executor, original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
    regions = executor.regions
    if id(graph) not in regions:  # the entry keeps the graph alive, and so its id
        regions[id(graph)] = CompiledRegion(executor, partial(original, graph), graph)
    return regions[id(graph)](inputs)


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
