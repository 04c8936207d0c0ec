"""Whole copies of sharded tensors, which last for one call and take part in autograd."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.collectives import Shard
from teraio_lightning.torch_private import storage_of


class Geometry(NamedTuple):
    """Where a view lies in a whole tensor."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: torch.Tensor) -> Geometry:
        return cls(view.dtype, view.shape, view.stride(), int(view.storage_offset()))

    def view(self, whole: torch.Tensor) -> torch.Tensor:
        if whole.dtype != self.dtype:
            whole = whole.as_strided((whole.numel(),), (1,)).view(self.dtype)
        return whole.as_strided(self.shape, self.strides, self.offset)


class GatheredParameter(nn.Parameter):
    """What code sees in a sharded tensor's place. Writes through `data` show in its version, too."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(self)


@dataclass
class Copy:
    """One gathered tensor, and what tells whether it still equals its shards."""

    shard: Shard
    whole: torch.Tensor
    version: int

    @property
    def changed(self) -> bool:
        return private.version_of(self.whole) != self.version


class Call:
    """Owns the whole tensors of one call. Autograd saves references to them, and backward gathers again."""

    _running: ClassVar[list[Call]] = []

    def __init__(self) -> None:
        self._copies: dict[int, Copy] = {}  # by storage
        self._saved: dict[Shard, None] = {}
        self._uses_left: Counter[Shard] = Counter()
        self._hooks: saved_tensors_hooks | None = None
        self._prefetched = False

    def __enter__(self) -> Call:
        if torch.is_grad_enabled() and private.may_hook_saved_tensors():
            self._hooks = saved_tensors_hooks(_pack, _unpack)
            self._hooks.__enter__()
        Call._running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        Call._running.remove(self)
        self._copies.clear()
        if self._hooks:
            self._hooks.__exit__()

    def gather(self, shard: Shard, *, differentiable: bool) -> Copy:
        """If `differentiable`, the copy's gradient goes to the shard's parameter."""
        whole = shard.collectives.gather(shard)
        attached = None
        with private.without_overrides():
            if shard.parameter is not None and shard.parameter.requires_grad:
                # Even without gradients: this may be the forward of a custom function that has the parameter.
                attached = _attach_to_parameter(shard.parameter, whole)
        if attached is None or not (differentiable and torch.is_grad_enabled()):
            with private.outside_autograd():
                attached = GatheredParameter(whole, requires_grad=False)
        copy = self._copies[id(storage_of(whole))] = Copy(shard, attached, private.version_of(attached))
        return copy

    def copy_behind(self, tensor: torch.Tensor) -> Copy | None:
        """The gathered tensor that this one is a plain view of."""
        if type(tensor) not in (torch.Tensor, GatheredParameter) or not private.has_plain_storage(tensor):
            return None
        copy = self._copies.get(id(storage_of(tensor)))
        return copy if copy and storage_of(copy.whole) is storage_of(tensor) else None

    def refer_to(self, shard: Shard, geometry: Geometry) -> _Reference:
        self._saved[shard] = None
        self._uses_left[shard] += 1
        return _Reference(self, shard, geometry, _parameter_version(shard))

    def gather_again(self, shard: Shard) -> torch.Tensor:
        if not self._prefetched:
            shard.collectives.prefetch(list(self._saved))
        self._uses_left[shard] -= 1
        self._prefetched = self._uses_left.total() > 0
        whole = shard.collectives.gather(shard, keep=self._uses_left[shard] > 0)
        if not self._prefetched:  # a retained graph may run again
            self._uses_left.update(self._saved.keys())
        return whole


def gather_all(call: Call, shards: Sequence[Shard]) -> list[Copy]:
    shards[0].collectives.prefetch(shards)
    return [call.gather(shard, differentiable=True) for shard in shards]


@dataclass
class _Reference:
    """What autograd saves in place of a gathered parameter."""

    call: Call
    shard: Shard
    geometry: Geometry
    version: int


def _parameter_version(shard: Shard) -> int:
    with private.without_overrides():
        return 0 if shard.parameter is None else private.version_of(shard.parameter)


@private.not_compiled
def _pack(tensor: torch.Tensor) -> _Reference | tuple[torch.Tensor, int]:
    for call in reversed(Call._running):
        if (copy := call.copy_behind(tensor)) and not copy.changed:
            return call.refer_to(copy.shard, Geometry.of(tensor))
    if isinstance(shard := getattr(tensor, "shard", None), Shard):  # saved by a custom function
        return Call().refer_to(shard, Geometry(tensor.dtype, shard.shape, shard.strides, 0))
    return tensor.detach(), private.version_of(tensor)


@private.not_compiled
def _unpack(saved: _Reference | tuple[torch.Tensor, int]) -> torch.Tensor:
    if isinstance(saved, _Reference):
        if saved.shard.parameter is None or _parameter_version(saved.shard) == saved.version:
            return saved.geometry.view(saved.call.gather_again(saved.shard))
    elif private.version_of(saved[0]) == saved[1]:
        return saved[0]
    # Autograd leaves this check to whoever hooks its saved tensors.
    raise RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace operation"
    )


class _Attach(torch.autograd.Function):
    """Passes a gathered tensor's gradient on whole, so that hooks and `autograd.grad` see it as in DDP."""

    @staticmethod
    def forward(context: Any, parameter: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        context.set_materialize_grads(False)  # an unused parameter keeps no gradient
        return GatheredParameter(whole.detach(), requires_grad=False)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return gradient, None


def attach(leaf: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    """`whole`, with its gradient going to `leaf`."""
    with private.without_overrides(), private.outside_autograd(), torch.enable_grad():
        attached: torch.Tensor = _Attach.apply(leaf, whole)  # type: ignore[no-untyped-call]
    return attached


def _attach_to_parameter(parameter: Any, whole: torch.Tensor) -> torch.Tensor:
    if private.has_accumulation_hooks(parameter):
        raise ConfigError(ACCUMULATION_HOOKS)

    def divert(gradients: tuple[torch.Tensor | None, ...]) -> tuple[None]:
        if gradients[0] is not None and parameter.requires_grad:
            parameter.shard.collectives.add_gradient(parameter.shard, gradients[0].detach())
        return (None,)

    attached = attach(parameter, whole)
    accumulator: Any = attached.grad_fn.next_functions[0][0]  # type: ignore[union-attr]
    if "teraio" not in accumulator.metadata:
        accumulator.metadata["teraio"] = accumulator.register_prehook(divert)
    return attached


ACCUMULATION_HOOKS = (
    "teraio_fsdp cannot run hooks from register_post_accumulate_grad_hook: a gradient is complete only once "
    'all ranks have finished backward. Use on_after_backward, or strategy="teraio".'
)
