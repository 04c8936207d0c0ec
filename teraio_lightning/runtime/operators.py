"""What the runtime needs to know about each operator, worked out when it is first called."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from teraio_lightning.gate.shared import Facts
from teraio_lightning.torch_private import is_composite, kernel_of, schema_named


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_SHAPE_ONLY = _names(
    """empty_like zeros_like ones_like full_like rand_like randn_like new_empty new_empty_strided
    new_zeros new_ones new_full"""
)
# Deterministic for given inputs and random state, like the pointwise operators. Convolutions are not:
# cuDNN picks its algorithm by the memory that happens to be free.
_REPLAYABLE = _names(
    """mm addmm bmm baddbmm _to_copy clone cat stack mean sum embedding _softmax _log_softmax _safe_softmax
    native_layer_norm native_group_norm _fused_rms_norm native_dropout gelu silu
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""
)
_UNINITIALIZED = _names("empty empty_strided empty_like new_empty new_empty_strided")
_OVERWRITING = _names("copy_ fill_ zero_ set_ resize_ normal_ uniform_ bernoulli_")
_PER_TENSOR_PREFIXES = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_COLLECTIVES = _names("c10d _c10d_functional _c10d_functional_autograd _dtensor")
# Arguments that are changed in place although the schema does not say so.
_STATISTICS = _names("running_mean running_var reserve reserveSpace workspace found_inf dropout_state")

INDUCTOR = "teraio_inductor"  # the namespace of the operators that stand for compiled code

# The gate compares these in place of names. They start at 1, since 0 means "not described yet".
NUMBERS: dict[str, int] = defaultdict(itertools.count(1).__next__)


class Operator:
    """The facts about one overload. The defaults suit what is no operator."""

    func: Any = None  # in `torch.ops`, if it is PyTorch's own
    kernel: Callable[..., Any]  # calls it again
    keywords: Sequence[str] = ()  # of its last arguments, which cannot be given by position
    builtin = False  # its schema can be trusted, and its kernel uses nothing but its arguments
    library = False  # an extension's, so the gate goes on watching inside its kernel
    collective = False
    async_flag = 0  # the position of a collective's `async_op`
    written: Sequence[int] = ()  # the positions of the arguments that it changes
    unscales = False  # given a `grad_scale`, it also changes its second argument, the gradients
    in_place = False  # and returns nothing new
    shape_only = False  # it reads no element of its tensors
    uninitialized = False
    per_tensor = False  # it treats the tensors in its lists one by one, so it can be split
    random = False
    replayable = False  # running it again gives the same bits and has no other effect
    repeatable = False  # refused memory, it has done nothing that a second attempt would do twice

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def named(cls, qualified: str) -> Operator:
        """`qualified` is as in "aten::add.Tensor"."""
        schema = schema_named(qualified)
        namespace, _, base = schema.name.partition("::")
        overload = schema.overload_name or "default"
        op = cls(f"{namespace}.{base}.{overload}")
        names = [argument.name for argument in schema.arguments]
        op.keywords = [argument.name for argument in schema.arguments if argument.kwarg_only]
        op.builtin, op.collective = namespace == "aten", namespace in _COLLECTIVES
        op.library = not (op.builtin or op.collective)
        op.async_flag = [*names, "async_op"].index("async_op")
        op.unscales = op.builtin and base in ("_fused_adam_", "_fused_adamw_")
        op.written = [
            position
            for position, argument in enumerate(schema.arguments)
            if (argument.alias_info and argument.alias_info.is_write)
            or argument.name in _STATISTICS
            or namespace == "c10d"  # whose schemas declare no writes
            if not (op.unscales and argument.name == "grads") and base != "record_stream"
        ]
        if op.builtin:
            op.func = getattr(getattr(torch.ops.aten, base), overload)
            op._describe_builtin(base, is_composite(qualified), schema.returns)
        elif namespace == INDUCTOR:  # see compiled.py
            op.name, op.library = "inductor_kernel" if base == "kernel" else "inductor_compiled_code", False
            op.replayable = op.repeatable = op.random = base == "replayable_region"
        return op

    def _describe_builtin(self, base: str, composite: bool, results: list[Any]) -> None:
        self.kernel, pointwise = kernel_of(self.func), torch.Tag.pointwise in self.func.tags
        self.in_place = bool(self.written) and all(result.alias_info for result in results)
        self.shape_only = base in _SHAPE_ONLY
        self.uninitialized = base in _UNINITIALIZED and not self.written
        self.per_tensor = base.startswith(_PER_TENSOR_PREFIXES)
        self.random = torch.Tag.nondeterministic_seeded in self.func.tags
        self.replayable = not self.written and (
            base in _REPLAYABLE or (pointwise and not self.random and not composite)
        )
        self.repeatable = not self.written or pointwise or base in _OVERWRITING

    def tell(self, facts: Facts, *, has_hook: bool) -> None:
        """Fills in the gate's facts."""
        base = self.name.removeprefix("aten.").partition(".")[0]
        facts.written = sum({1 << min(position, 63) for position in self.written})
        facts.builtin, facts.library, facts.collective = self.builtin, self.library, self.collective
        facts.shape_only, facts.per_tensor = self.shape_only, self.per_tensor
        facts.random, facts.replayable = self.random, self.replayable
        facts.is_cast = self.builtin and base == "_to_copy"
        facts.copies = self.builtin and base in ("_to_copy", "copy_", "_foreach_copy_")
        facts.wakes = (
            self.collective
            or self.unscales
            or self.name in (SET_STORAGE, RECORD_STREAM)
            or (self.library and not has_hook)
        )
        facts.number = NUMBERS[self.name]


SET_STORAGE, RECORD_STREAM = "aten.set_.source_Storage_storage_offset", "aten.record_stream.default"
DIRECT_ACCESS = Operator("direct_access")  # stands in the trace for code that uses memory without an operator


def grows_storage(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, size: list[int], stride: Sequence[int]
) -> bool:
    """Takes the arguments of `set_`."""
    extent = 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=False)) if stride else prod(size)
    return all(size) and (offset + extent) * tensor.itemsize > storage.nbytes()
