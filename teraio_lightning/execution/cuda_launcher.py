"""Calls an operator's kernel under a capped allocator: with room for its workspace, and again if refused.

A workspace is what a kernel allocates and frees again, such as cuDNN's or a compiled region's intermediates.
No dispatch mode sees it, so it is read off the allocator's counters when an operator first has its sizes.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.devices.cuda_allocator import LARGEST_SMALL_BLOCK
from teraio_lightning.execution.launcher import Launcher
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.operators.facts import Operator
from teraio_lightning.torch_private import tree_leaves

_UNKNOWN_WORKSPACE = 4  # times an operator's tensors: what is cleared for one that must not run out
_MOST_SIGNATURES = 1 << 16

_Signature = tuple[str, int, int]


class CudaLauncher(Launcher):
    """Owns what is known of each operator's workspace."""

    def __init__(self, memory: MemoryManager) -> None:
        super().__init__(memory)
        assert memory.device.allocator is not None
        self._allocator = memory.device.allocator
        self._workspaces: dict[_Signature, int] = {}
        self._largest: dict[str, int] = {}

    def launch(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], given: int, growth: int
    ) -> Any:
        memory, signature = self._memory, (op.name, given, growth)
        workspace = self._workspaces.get(signature)
        new = workspace is None
        if workspace is None:
            workspace = self._largest.get(op.name, 0)
            if op.needs_headroom:
                workspace = max(
                    workspace, min(_UNKNOWN_WORKSPACE * (given + growth), memory.budget.limit // 2)
                )
        self.workspace = 0
        if workspace:
            workspace = memory.try_to_make_room(growth + workspace) - growth
        if growth + workspace > LARGEST_SMALL_BLOCK:
            memory.before_allocation(growth + max(workspace, 0))
        undo = self._undoing(op, args, kwargs, new) if op.random or not op.repeatable else tuple
        try:
            if new or op.hides_oom:
                return self._measure(op, args, kwargs, signature)
            self.workspace = self._workspaces[signature]
            return op.kernel(*args, **kwargs)
        except torch.OutOfMemoryError as error:
            if undo is None:
                raise memory.budget.out_of_memory(op.name) from error

        def again() -> Any:
            undo()
            return self._measure(op, args, kwargs, signature)

        return memory.retry_with_less(again, op.name)

    def _undoing(
        self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], new: bool
    ) -> Callable[[], object] | None:
        """Returns what takes back an attempt that was refused halfway, or None if nothing can."""
        steps: list[Callable[[], object]] = []
        if not op.repeatable:
            if op.opaque or op.collective or op.per_tensor:
                return None
            places = [args[at] if at < len(args) else kwargs.get(name) for at, name in op.written]
            written = [leaf for leaf in tree_leaves(places) if isinstance(leaf, Tensor)]
            if any(tensor.layout != torch.strided for tensor in written):
                return None
            # Large tensors are copied only until the workspace is known, since there is then room for it.
            if not new and sum(tensor.nbytes for tensor in written) > LARGEST_SMALL_BLOCK:
                return None
            try:
                steps += [partial(_put_back, tensor, tensor.clone()) for tensor in written]
            except torch.OutOfMemoryError:
                return None
        if op.random:
            steps.append(partial(self._device.set_rng_state, self._device.rng_state()))
            if generator := kwargs.get("generator"):
                steps.append(partial(generator.set_state, generator.get_state()))
        return lambda: [step() for step in steps]

    def _measure(self, op: Operator, args: Any, kwargs: Any, signature: _Signature) -> Any:
        before = self._allocator.stats()
        result = op.kernel(*args, **kwargs)
        after = self._allocator.stats()
        # Resetting the peak would tell more, but the user may be reading it.
        workspace = min(
            after.ever_freed - before.ever_freed,
            after.ever_allocated - before.ever_allocated,
            after.peak - after.active,
        )
        searching = op.hides_oom and torch.backends.cudnn.benchmark  # which takes all memory, once
        if workspace <= LARGEST_SMALL_BLOCK or (searching and signature not in self._workspaces):
            workspace = 0
        if len(self._workspaces) == _MOST_SIGNATURES:
            self._workspaces.clear()
        workspace = self._workspaces[signature] = max(workspace, self._workspaces.get(signature, 0))
        self._largest[op.name] = max(workspace, self._largest.get(op.name, 0))
        self.workspace = workspace
        if after.ooms > before.ooms and not searching:
            warnings.warn(
                f"{op.name} was refused memory and went on without it. cuDNN then picks another algorithm, "
                "so results may differ from stock Lightning's in their last bits. Raise memory_budget.",
                stacklevel=2,
            )
        return result


def _put_back(tensor: Tensor, copy: Tensor) -> None:
    if tensor.shape == copy.shape:  # otherwise it is an `out` argument, and was resized
        tensor.copy_(copy)
