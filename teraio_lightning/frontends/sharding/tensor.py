"""A DTensor that behaves as the whole tensor would."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.collectives import Collectives, Shard, rows_of
from teraio_lightning.frontends.sharding.coordinator import Barrier, Reason
from teraio_lightning.frontends.sharding.gathering import Call, Copy, Geometry, attach
from teraio_lightning.torch_private import Storage, storage_of, tree_leaves

# These need no values. Of the properties, only `_VIEW_PROPERTIES`, `data` and `grad` do.
_METADATA = frozenset(
    """__dir__ __hash__ __len__ _has_compatible_shallow_copy_type _is_view backward data_ptr detach_ dim
    element_size get_device grad has_names is_complex is_conj is_contiguous is_floating_point is_inference
    is_neg is_pinned is_shared is_signed ndimension nelement numel register_hook
    register_post_accumulate_grad_hook requires_grad_ retain_grad size storage storage_offset stride
    untyped_storage""".split()  # noqa: SIM905
)
_VIEW_PROPERTIES = frozenset(("T", "mT", "H", "mH", "real", "imag"))
# These give the same bits on some rows as on all, so nothing is gathered for them.
_ROW_WISE = frozenset(("clamp_", "copy_", "div_", "fill_", "mul_", "zero_"))

_on_shards = _left_alone = False
_assigned: WeakSet[Storage] = WeakSet()  # to a parameter's `data`, since the last backward pass


@contextmanager
def on_shards(enabled: bool = True) -> Iterator[None]:
    """Sharded tensors are plain DTensors meanwhile. For code that all ranks run alike, behind a barrier."""
    global _on_shards
    outer, _on_shards = _on_shards, enabled
    try:
        yield
    finally:
        _on_shards = outer


@contextmanager
def left_alone() -> Iterator[None]:
    """`Module.to` and `Module.cpu` skip sharded tensors meanwhile, instead of gathering each."""
    global _left_alone
    _left_alone = True
    try:
        yield
    finally:
        _left_alone = False


def open_collectives(device: torch.device, timeout: timedelta | None) -> Collectives:
    current = Collectives.current
    if current and current.is_open and current.device == device:
        current.failed = False
        return current
    private.allow_foreach(ShardedTensor)
    private.keep_out_of_graphs(ShardedTensor, _View, ReplacedParameter)
    return Collectives(device, timeout, _accumulate)


def placement_for(shape: torch.Size) -> dtensor.Placement:
    return dtensor.Shard(0) if shape else dtensor.Replicate()


def split(whole: torch.Tensor, mesh: DeviceMesh, device: torch.device) -> torch.Tensor:
    """A copy of this rank's rows."""
    with private.outside_autograd():
        return rows_of(whole.detach(), mesh).to(device, memory_format=torch.contiguous_format, copy=True)


class ShardedTensor(DTensor):
    """A parameter, its `data` or its gradient, of which this rank owns one `Shard`.

    A function of it gathers it first and returns ordinary tensors. What it wrote goes back to the shard.
    """

    shard: Shard

    @classmethod
    def wrap(cls, shard: Shard) -> ShardedTensor:
        mesh = shard.collectives.mesh
        tensor = private.wrap_local(cls, shard.local, mesh, placement_for(shard.shape), shard.shape)
        tensor.shard = shard
        return tensor

    @classmethod
    def from_whole(cls, whole: torch.Tensor, collectives: Collectives) -> ShardedTensor:
        local = split(whole, collectives.mesh, whole.device)
        strides = torch.empty_like(whole, device="meta").stride()
        return cls.wrap(collectives.register(local, whole.shape, strides))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})

    def as_dtensor(self) -> DTensor:
        shard = self.shard
        return private.wrap_local(DTensor, shard.local, self.device_mesh, self.placements[0], shard.shape)

    def full_tensor(self, **_: Any) -> torch.Tensor:
        return self.clone()

    def write(self, whole: torch.Tensor) -> None:
        _barrier(self.shard, whole)
        with private.outside_autograd():
            self.shard.local.copy_(rows_of(whole, self.device_mesh))

    def rebind(self, other: ShardedTensor) -> None:
        """Takes the other's shard. Earlier aliases keep the old one, as they would keep the old memory."""
        if self.shard.parameter is self:
            self.shard.parameter, other.shard.parameter = None, self
        private.set_data(self, other)
        self.shard = other.shard

    def move(self, device: torch.device) -> None:
        """Needs no other rank, unlike `to`."""
        if self.shard.local.device != device:
            self.shard.local = self.shard.local.to(device)
            private.set_data(self, ShardedTensor.wrap(self.shard))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={tuple(self.shape)}, local={self.shard.local})"

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _whole_copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _whole_copy(self).__reduce_ex__(protocol)


class _View(torch.Tensor):
    """A view of a sharded tensor. Its own memory is only as new as the view, so every use gathers again."""

    source: ShardedTensor
    geometry: Geometry

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})

    def data_ptr(self) -> int:
        """An element counts from its DTensor's null pointer: `save_pretrained` finds ties by their last."""
        return super().data_ptr() if self.dim() else self.geometry.offset * self.element_size()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class ReplacedParameter(nn.Parameter):
    """What a parameter becomes once it is sharded, so that references taken earlier still lead to it."""

    sharded: ShardedTensor

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = _map_arguments(lambda x: x.sharded if type(x) is cls else x, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.sharded, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.sharded.__reduce_ex__(protocol)


def attributes_of(parameter: torch.Tensor) -> dict[str, Any]:
    """What users have set on it."""
    return {name: value for name, value in vars(parameter).items() if name not in ("shard", "_is_param")}


def _whole_copy(tensor: ShardedTensor) -> torch.Tensor:
    whole = tensor.shard.collectives.gather(tensor.shard)
    if isinstance(tensor, nn.Parameter):
        whole = nn.Parameter(whole, tensor.requires_grad)
    vars(whole).update(attributes_of(tensor))
    return whole


def _accumulate(shard: Shard, rows: torch.Tensor) -> None:
    with private.without_overrides():
        if shard.parameter.grad is None:
            shard.parameter.grad = ShardedTensor.wrap(
                shard.collectives.register(rows, shard.shape, shard.strides)
            )
        else:
            private.local_of(shard.parameter.grad).add_(rows)


def _barrier(shard: Shard, *values: object) -> None:
    """Before a write: no rank may still want the old values, and all must have the same new ones."""
    total = norm = 0.0
    with private.outside_autograd():
        for value in values:
            if isinstance(value, (torch.Tensor, int, float)) and not isinstance(value, DTensor):
                real = torch.as_tensor(value).real.float()
                total, norm = total + real.sum().item(), norm + real.norm().item()
    shard.collectives.wait_for_all(Barrier(Reason.WRITE_TO_PARAMETERS, shard.key, total, norm))


@private.not_compiled
def _dispatch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "")
    if _left_alone and name in ("to", "cpu", "__set__"):
        return torch.empty(0)
    if not _on_shards and name not in _METADATA:
        if name in ("__get__", "__set__", "__delete__"):
            attribute = getattr(func.__self__, "__name__", "")
            if handler := _PROPERTIES.get((type(args[0]), attribute, name)):
                return handler(*args)
            if attribute in _VIEW_PROPERTIES or attribute == "data":
                return _call_on_whole(func, args, kwargs)
        elif name == "detach" and type(args[0]) is ShardedTensor:
            return _alias(args[0])
        elif name in _ROW_WISE and args and _fits_rows(args[0], [*args[1:], *kwargs.values()]):
            return _call_on_rows(func, args, kwargs)
        elif name == "_amp_foreach_non_finite_check_and_unscale_":  # DTensor tells all ranks what it finds
            first = next(tensor for tensor in args[0] if type(tensor) is ShardedTensor)
            _barrier(first.shard)
        else:
            return _call_on_whole(func, args, kwargs)
    with private.without_overrides():
        return func(*args, **kwargs)


def _fits_rows(target: object, operands: list[Any]) -> bool:
    return type(target) is ShardedTensor and all(
        operand.shape == target.shape and operand.placements == target.placements
        if isinstance(operand, DTensor)
        else type(operand) in (torch.Tensor, nn.Parameter) and operand.shape in (target.shape, ())
        for operand in operands
        if isinstance(operand, torch.Tensor)
    )


def _call_on_rows(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    target = args[0]

    def rows(tensor: object) -> object:
        if isinstance(tensor, DTensor):
            return private.local_of(tensor)
        return rows_of(tensor, target.device_mesh) if isinstance(tensor, torch.Tensor) else tensor

    _barrier(target.shard, *args[1:], *kwargs.values())
    with private.outside_autograd():
        func(*map(rows, args), **{name: rows(value) for name, value in kwargs.items()})
    return target


def _call_on_whole(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    copies: dict[int, Copy] = {}
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by their stand-ins
    others: list[tuple[DTensor, torch.Tensor]] = []

    def gather(leaf: Any) -> Any:
        if type(leaf) is ReplacedParameter:
            leaf = leaf.sharded
        if type(leaf) is DTensor:  # as the optimizer's state is
            with private.outside_autograd() if torch.is_inference_mode_enabled() else nullcontext():
                whole = leaf.full_tensor().clone()
            others.append((leaf, whole))
            return whole
        if type(leaf) not in (ShardedTensor, _View):
            return leaf
        source = leaf.source if type(leaf) is _View else leaf
        if id(source) not in copies:
            copies[id(source)] = call.gather(source.shard, differentiable=source is source.shard.parameter)
        whole = copies[id(source)].whole
        stand_in = leaf.geometry.view(whole.detach()) if type(leaf) is _View else whole
        if leaf is not source.shard.parameter and leaf.requires_grad and torch.is_grad_enabled():
            stand_in = attach(leaf, stand_in)  # as after `detach().requires_grad_()`
        originals[id(stand_in)] = leaf, stand_in
        return stand_in

    def publish(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.base is not None:
            leaf.flags.writeable = False  # a write could not be followed
        if not isinstance(leaf, torch.Tensor) or not (behind := call.copy_behind(leaf)):
            return leaf
        if id(leaf) in originals and behind.changed:
            return originals[id(leaf)][0]
        if leaf.grad_fn is not None:  # autograd forbids writing to a view of a parameter
            return leaf
        view = leaf.as_subclass(_View)
        view.source, view.geometry = ShardedTensor.wrap(behind.shard), Geometry.of(leaf)
        return view

    with Call() as call:
        args, kwargs = _map_arguments(gather, (args, kwargs))
        result = func(*args, **kwargs)
        if _writes_unversioned(func):
            first = tree_leaves(args[0] if args else kwargs)
            ours = {*originals, *(id(whole) for _, whole in others)}
            torch.autograd.graph.increment_version([leaf for leaf in first if id(leaf) in ours])
        for gathered in copies.values():
            if gathered.changed:
                ShardedTensor.wrap(gathered.shard).write(gathered.whole)
        for other, whole in others:
            if private.version_of(whole):
                other.copy_(distribute_tensor(whole, other.device_mesh, other.placements, src_data_rank=None))
                result = other if result is whole else result
        return _map_arguments(publish, result)


def _map_arguments(function: Callable[[Any], Any], value: Any) -> Any:
    """`tree_map` is slower, and would open a `torch.Size` or any class that was registered with it."""
    if type(value) in (list, tuple):
        return type(value)(_map_arguments(function, item) for item in value)
    if type(value) is dict:
        return {name: _map_arguments(function, item) for name, item in value.items()}
    return function(value)


def _writes_unversioned(func: Callable[..., Any]) -> bool:
    """Fused and foreach operators and collectives change their first argument without counting a version."""
    name, module = getattr(func, "__name__", ""), getattr(func, "__module__", None) or ""
    if name.startswith(("_fused_", "_foreach_")):
        return name.endswith("_")
    return module.startswith("torch.distributed") and "gather" not in name


def _alias(tensor: ShardedTensor) -> ShardedTensor:
    return ShardedTensor.wrap(tensor.shard)


def _sharded_like(tensor: ShardedTensor, value: torch.Tensor) -> ShardedTensor:
    """What assigning `value` to the tensor's `data` or `grad` leaves there."""
    _barrier(tensor.shard, value)
    if type(value) is ShardedTensor and value.shard.parameter is None:
        return value if value.shard is not tensor.shard else _alias(value)
    with private.outside_autograd():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        return ShardedTensor.from_whole(
            whole.clone() if type(whole) is _View else whole, tensor.shard.collectives
        )


def _set_data(tensor: ShardedTensor, value: torch.Tensor) -> None:
    # `Module.to` and `p.data *= 2` assign what is already there.
    if type(value) is _View and value.geometry == (tensor.dtype, tensor.shape, tensor.shard.strides, 0):
        value = value.source
    if type(value) is not ShardedTensor or value.shard is not tensor.shard:
        tensor.rebind(_sharded_like(tensor, value))
        if type(value) in (torch.Tensor, nn.Parameter):
            _assigned.add(storage_of(value))


def warn_of_broken_links() -> None:
    """Called before an update, which under DDP would also change what was assigned to a `data`."""
    if _assigned:
        _assigned.clear()
        warnings.warn(
            "A tensor that was assigned to a parameter's .data is still in use. Under DDP it would change "
            "with the parameter from now on; teraio_fsdp has made a copy, so it does not. Assign a clone(), "
            "or use copy_(), to get the same result under both.",
            stacklevel=2,
        )


def _get_grad(tensor: ShardedTensor) -> torch.Tensor | None:
    tensor.shard.collectives.finish_gradients()
    with private.without_overrides():
        return tensor.grad


def _set_grad(tensor: ShardedTensor, value: torch.Tensor | None = None) -> None:
    if value is not _get_grad(tensor):
        if value is None:
            _barrier(tensor.shard)
        else:
            value = _sharded_like(tensor, value)
        with private.without_overrides():
            tensor.grad = value


_PROPERTIES: dict[tuple[type, str, str], Callable[..., Any]] = {
    (ShardedTensor, "data", "__get__"): _alias,
    (ShardedTensor, "data", "__set__"): _set_data,
    (ShardedTensor, "grad", "__get__"): _get_grad,
    (ShardedTensor, "grad", "__set__"): _set_grad,
    (ShardedTensor, "grad", "__delete__"): _set_grad,
}
