"""Prepares a kernel for a capped allocator: room for its workspace, and a way to repeat it if it is refused.

A workspace is what a kernel allocates and frees again, such as cuDNN's or a compiled region's intermediates.
The gate does not see it, so it is read off the allocator's counters when an operator first has its sizes.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.backends.cuda_allocator import LARGEST_SMALL_BLOCK
from teraio_lightning.gate.library import unseen
from teraio_lightning.gate.shared import shared
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.call import Call
from teraio_lightning.torch_private import tree_leaves

_UNKNOWN_WORKSPACE = 4  # times an operator's tensors: what is cleared for one that must not run out
_MOST_SIGNATURES = 1 << 16

_Signature = tuple[str, int, int]


class Workspaces:
    """Owns what is known of each operator's workspace."""

    def __init__(self, memory: MemoryManager) -> None:
        assert memory.device.allocator is not None
        self._memory, self._device, self._allocator = memory, memory.device, memory.device.allocator
        self._known: dict[_Signature, int] = {}
        self._largest: dict[str, int] = {}
        self._settled: set[_Signature] = set()  # the convolutions that have been refused their workspace

    def prepare(self, call: Call, *, planned: bool) -> None:
        """The inputs are resident, and the results have room. A `planned` call knows its workspace."""
        memory, op, growth = self._memory, call.op, call.growth
        if op.library:  # the operators inside it get room for themselves
            return
        known = self._known.get(_signature(call))
        is_new = known is None and (op.needs_headroom or not planned)
        workspace = call.workspace = call.workspace if known is None else known
        if is_new:
            workspace = self._largest.get(op.name, 0)
            if op.needs_headroom:
                workspace = max(workspace, min(_UNKNOWN_WORKSPACE * (call.given + growth), shared.limit // 2))
        if workspace:
            workspace = memory.try_to_make_room(growth + workspace) - growth
        if growth + workspace > LARGEST_SMALL_BLOCK:
            memory.before_allocation(growth + max(workspace, 0))
        if op.hides_oom:
            call.arguments  # noqa: B018 (`measure` may need them, and by then the gate has only the results)
            if is_new and not (op.written or torch.backends.cudnn.benchmark):
                self._run_unrefused(call)
        if op.builtin and (op.random or not op.repeatable):
            call.undo = self._undoing(call, is_new)
        if is_new or op.hides_oom:
            self.start_measuring(call)

    def _run_unrefused(self, call: Call, results: Any = ()) -> None:
        """Frees memory until a convolution runs without being refused any, and overwrites its `results`.

        Refused its workspace, cuDNN settles for an algorithm that rounds otherwise, and PyTorch remembers
        that choice for the thread. So each attempt has a thread of its own. Without `results`, this is a
        rehearsal, which leaves room for the caller's thread to choose the usual algorithm.
        """
        (args, kwargs), stream = call.arguments, torch.cuda.current_stream(self._device.torch_device)

        def attempt() -> None:
            with torch.cuda.stream(stream), torch.inference_mode(), suppress(torch.OutOfMemoryError):
                made = call.op.kernel(*args, **kwargs)
                for result, right in zip(tree_leaves(results), tree_leaves(made), strict=False):
                    if result is not None:
                        result.copy_(right)

        ways = self._memory.refusals.ways_to_free(
            f"cuDNN's usual algorithm for {call.op.name} (torch.backends.cudnn.benchmark allows others)"
        )
        while True:
            refusals = self._allocator.stats().ooms
            with ThreadPoolExecutor(1) as thread:
                thread.submit(unseen, attempt).result()
            if self._allocator.stats().ooms == refusals:
                return
            next(ways)

    def start_measuring(self, call: Call) -> None:
        call.counters = self._allocator.stats()

    def measure(self, call: Call, outputs: list[StorageRecord], results: Callable[[], Any]) -> None:
        """Learns the workspace, and deals with a kernel that did without it."""
        op, before, after = call.op, call.counters, self._allocator.stats()
        signature = _signature(call)
        # Resetting the peak would tell more, but the user may be reading it.
        workspace = min(
            after.ever_freed - before.ever_freed,
            after.ever_allocated - before.ever_allocated,
            after.peak - after.active,
        )
        searching = op.hides_oom and torch.backends.cudnn.benchmark  # which takes all memory, once
        if workspace <= LARGEST_SMALL_BLOCK or (searching and signature not in self._known):
            workspace = 0
        if len(self._known) == _MOST_SIGNATURES:
            self._known.clear()
        call.workspace = self._known[signature] = max(workspace, self._known.get(signature, 0))
        self._largest[op.name] = max(call.workspace, self._largest.get(op.name, 0))
        if searching or not (after.ooms > before.ooms or signature in self._settled):
            return
        if op.hides_oom:
            self._correct(call, outputs, results())
        else:
            warnings.warn(
                f"{op.name} was refused memory and went on without it. If it contains a convolution, cuDNN "
                "has picked another algorithm, whose last bits may differ from stock's. Raise memory_budget.",
                stacklevel=2,
            )

    def _correct(self, call: Call, outputs: list[StorageRecord], results: Any) -> None:
        """Gives a convolution that cuDNN ran with its second choice the results of the first."""
        self._settled.add(_signature(call))  # PyTorch has no way to make the thread forget its choice
        for record in outputs:
            record.last_use = shared.clock
        self._run_unrefused(call, results)

    def _undoing(self, call: Call, is_new: bool) -> Callable[[], object] | None:
        """Returns what takes back an attempt that was refused halfway, or None if nothing can."""
        op, steps = call.op, list[Callable[[], object]]()
        if op.per_tensor:
            return None
        args, kwargs = call.arguments
        if not op.repeatable:
            values = (*args, *map(kwargs.get, op.keywords))
            written = [
                leaf for leaf in tree_leaves([values[at] for at in op.written]) if isinstance(leaf, Tensor)
            ]
            if any(tensor.layout != torch.strided for tensor in written):
                return None
            # Large tensors are copied only until the workspace is known, since there is then room for it.
            if not is_new and sum(tensor.nbytes for tensor in written) > LARGEST_SMALL_BLOCK:
                return None
            try:
                steps += [partial(_put_back, tensor, tensor.clone()) for tensor in written]
            except torch.OutOfMemoryError:
                return None
        if op.random:
            steps.append(partial(self._device.set_rng_state, self._device.rng_state()))
            for generator in (
                value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)
            ):
                steps.append(partial(generator.set_state, generator.get_state()))
        return lambda: [step() for step in steps]


def _signature(call: Call) -> _Signature:
    """Its name, and the bytes of its inputs and results. A guess at the latter changes with each call."""
    return call.op.name, call.given, 0 if call.guessed else call.growth


def _put_back(tensor: Tensor, copy: Tensor) -> None:
    if tensor.shape == copy.shape:  # otherwise it is an `out` argument, and was resized
        tensor.copy_(copy)
