"""Says which operator the budget is too small for, and what to change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any, NamedTuple

import torch

from teraio_lightning.frames import modules_at_work, running_methods_of
from teraio_lightning.memory.budget import Budget, BudgetError
from teraio_lightning.memory.registry import StorageRegistry
from teraio_lightning.torch_private import has_storage, parts_of, storage_of, tree_leaves
from teraio_lightning.units import MIB, format_size, round_up

_MARGIN = 1.1
_BACKWARD_TENSORS = 3  # of a loss or a norm: what it saved and two gradients, all in fp32
_UPDATE_TENSORS = 4  # of Adam: a weight, its gradient and two moments
_SMALLEST_VOCABULARY = 30_000
# A network halves its resolution as it doubles its channels, so its first feature map is among its largest.
# A U-Net's last concatenation is three times that, and a vision transformer's MLP four times.
_WIDEST_FEATURE_MAP = 4


class BatchSize(NamedTuple):
    """What the first tensor of a batch says about it. Zeros if it has none."""

    rows: int = 0
    positions: int = 0  # to each of which a linear layer is applied
    tokens: int = 0  # the same, if the batch is one of sequences
    shape: tuple[int, ...] = ()  # of one row

    @classmethod
    def of(cls, batch: Any) -> BatchSize:
        """A batch may be an object of the user's, so this must not be called inside the runtime."""
        for leaf in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch):
            if isinstance(leaf, torch.Tensor) and leaf.dim():
                has_sequences = not leaf.is_nested and leaf.dim() == 2 + leaf.is_floating_point()
                tokens = prod(leaf.shape[:2]) if has_sequences else 0
                shape = () if leaf.is_nested else tuple(leaf.shape[1:])
                return cls(leaf.size(0), tokens or leaf.size(0), tokens, shape)
        return cls()


class Shortage(NamedTuple):
    """One operator that needs too much. Sizes are bytes."""

    operator: str
    shapes: list[tuple[int, ...]]
    module: str  # whose weights were used last
    needed: int
    by_batch: int  # what the like of it will need by the end of backward, that grows with the batch
    weights: int  # among its operands
    trained: int  # the largest trainable weight of the modules at work, which may not be registered yet

    @classmethod
    def of(cls, name: str, arguments: Any, growth: int, needed: int, registry: StorageRegistry) -> Shortage:
        tensors = [
            leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and has_storage(leaf)
        ]
        found = [(registry.find(storage_of(tensor)), tensor) for tensor in tensors]
        sizes = {record: (record.size, tensor.itemsize) for record, tensor in found if record}
        others = [size for record, size in sizes.items() if not record.label]
        given = sum(size for size, _ in others)
        others += [(growth, itemsize) for _, itemsize in others[:1]]
        largest = max((size * max(4 // itemsize, 1) for size, itemsize in others), default=0)
        weights = [record for record in registry.all() if record.is_weight]
        label = max(weights, key=lambda record: record.last_use).label if weights else None
        at_work = {module for module in running_methods_of(torch.nn.Module) if hasattr(module, "_modules")}
        return cls(
            name.removeprefix("aten.").removesuffix(".default"),
            [tuple(tensor.shape) for tensor in tensors if not tensor.is_nested][:4],
            label[1].rpartition(".")[0] if label else "",
            needed,
            max(_BACKWARD_TENSORS * largest, given + growth if others else 0),
            sum(record.size for record in sizes if record.label),
            _largest_trained_weight([part for module in at_work for part in module.modules()]),
        )

    def error(
        self, budget: Budget, registry: StorageRegistry, batch: BatchSize, models: Iterable[torch.nn.Module]
    ) -> BudgetError:
        """The advice also allows for what has yet to run: the widest layer, and the update."""
        small = sum(record.size for record in registry.all() if not record.offloadable)
        fixed, rows = small + budget.overhead + budget.still_to_come, batch.rows
        modules = [module for model in models for module in model.modules()]
        widest = max((m.out_features for m in modules if isinstance(m, torch.nn.Linear)), default=0)
        linear, convolved = (
            _BACKWARD_TENSORS * 4 * elements
            for elements in (
                batch.positions * widest,
                _WIDEST_FEATURE_MAP * _first_feature_map(modules, batch),
            )
        )
        by_batch = max(self.by_batch, linear, convolved)
        update = _UPDATE_TENSORS * max(_largest_trained_weight(modules), self.trained)
        most = max(
            self.needed + small + budget.still_to_come,
            fixed + self.weights + by_batch,
            fixed + update,
            budget.total,
        )
        advice = [f'Set memory_budget="{round_up(int(most * _MARGIN), MIB) // MIB}MiB" or more']
        room = budget.total / _MARGIN - fixed
        fitting = int(rows * (room - self.weights) / by_batch) if by_batch else 0
        if fitting >= rows:  # the allocator has refused what should fit, so more is needed than is known
            fitting = rows // 2
        if update < room and fitting > 0:
            advice.append(f"use batches of at most {fitting}, not {rows}, and accumulate more of them")
        widths = [shape[-1] for shape in self.shapes if len(shape) > 1]
        if linear > max(self.by_batch, convolved):
            widths.append(widest)
        is_loss = "log_softmax" in self.operator or "nll_loss" in self.operator
        if is_loss or max(widths, default=0) >= _SMALLEST_VOCABULARY:
            advice.append(f"compute the loss in chunks, as logits are wide: {_how_to_chunk_the_loss()}")
        if small > budget.total / 4:
            advice.append(f"lower min_tensor_size: {format_size(small)} is in tensors too small to move")
        if "compiled" in self.operator:
            advice.append("compile the model's blocks one by one: teraio cannot look inside this graph")
        shapes = ", ".join(" x ".join(map(str, shape)) or "a scalar" for shape in self.shapes)
        where = (f" on {shapes}" if shapes else "") + (f", at or after {self.module}" if self.module else "")
        # The allocator's refusal does not tell how much would have done.
        needed = format_size(self.needed) if self.needed > budget.total else "more than that"
        return budget.error(
            f"memory_budget is {format_size(budget.total)}, but one operator needs "
            f"{needed} in memory at once: {self.operator}{where}. {'; or '.join(advice)}."
        )


def _how_to_chunk_the_loss() -> str:
    callers = modules_at_work()
    if any(name.startswith("trl.") for name in callers):
        return "TRL 1.21 does that by itself in SFTTrainer, and older releases with use_liger_kernel=True"
    if "transformers.trainer" in callers:
        return "set use_liger_kernel=True in TrainingArguments"
    return 'see "A chunked loss" in docs/sizing.md'


def _first_feature_map(modules: list[torch.nn.Module], batch: BatchSize) -> int:
    """The elements that the first convolution which could take this batch would make of it, or 0."""
    for module in (m for m in modules if isinstance(m, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d)):
        if batch.shape[: -len(module.stride)] == (module.in_channels,):
            return batch.rows * module.out_channels * prod(batch.shape[1:]) // prod(module.stride)
    return 0


def _largest_trained_weight(modules: list[torch.nn.Module]) -> int:
    weights = (p for module in modules for p in module.parameters(recurse=False) if p.requires_grad)
    return max((part.nbytes for weight in weights for part in parts_of(weight)), default=0)
