"""Makes a sharded parameter, gradient or optimizer state act as the whole tensor.

Inside its module's forward, FSDP2 puts an ordinary gathered tensor in a parameter's place. Everywhere else
it is a DTensor, with which `float(p.norm())` is silently one rank's part, `p[3].zero_()` is silently lost,
and `x @ p` raises. The subclass here leaves DTensor the calls that it gets right, and gathers for the others.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.order import WAY_OUT, order
from teraio_lightning.frontends.sharding.overlap import reductions
from teraio_lightning.torch_private import base_of, storage_of, tree_leaves, tree_map

Function = Callable[..., Any]

_IN_PLACE = re.compile(r"(?!requires_grad_|detach_).*[^_]_|__(setitem|i(?!nt|ndex|ter|nvert)[a-z]+)__")
_NEEDS_WHOLE = re.compile(
    r"item|tolist|numpy|__(array|float|int|bool|index|reduce_ex|setitem)__"
    # Ranks with the same seed would all draw the same numbers for their shards.
    r"|.*(normal|uniform|bernoulli|random|exponential|geometric|cauchy)_|rand.*_like|dropout"
)
_ONLY_READS_METADATA = re.compile(r"to|.*_as|_has_compatible_shallow_copy_type")  # of its other operand
_COLLECTIVES = "torch.distributed.distributed_c10d"
_HAS_LISTS = re.compile(r".*_(foreach|fused)_.*")


class ShardedTensor(DTensor):
    """What a call returns is another one, or an ordinary tensor that holds the whole result."""

    __slots__ = ()
    # Of a view that DTensor could only make as a copy: what it is a view of, and how to take it again.
    source: tuple[DTensor, Callable[[Tensor], Tensor]] | None = None

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.without_overrides():
            return _call(func, args, kwargs or {})

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


private.allow_foreach(ShardedTensor)


def laid_out_like(value: Any, like: Tensor | None) -> Any:
    """A tensor with the placements of `like`, if it has its shape. Otherwise a whole one."""
    if not isinstance(value, Tensor):
        return value
    fits = isinstance(like, DTensor) and like.shape == value.shape
    if isinstance(value, DTensor):
        if fits and private.layout_of(value) == private.layout_of(like):
            return value
        value = _whole(value)
    return distribute_tensor(value.detach(), *private.layout_of(like), src_data_rank=None) if fits else value


def averaged_like(gradient: Tensor, parameter: DTensor) -> Tensor:
    """A gradient that reaches a sharded parameter directly, laid out as the one that FSDP2 adds to it."""
    reductions.wait()  # since autograd will add this to the parameter's gradient
    mesh, placements = private.layout_of(parameter)
    with private.without_overrides():
        if not isinstance(gradient, DTensor):  # from a custom function, and of this rank's batch alone
            return cast(Tensor, laid_out_like(_averaged(mesh, gradient), parameter))
        return gradient.redistribute(mesh, placements)


def _call(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = func.__name__
    if name == "__set__":
        return _set(func, *args)
    if name != "__get__":  # by which FSDP2 itself looks at parameters
        reductions.wait()
    if name in ("data_ptr", "storage"):
        raise ConfigError(
            "A sharded tensor has no address outside its module's forward. Use one of PyTorch's optimizers, "
            f"and teraio_lightning.export to save the model. {WAY_OUT}"
        )
    if (has_lists := _HAS_LISTS.fullmatch(name)) and len(parts := _rows_by_kind(args)) > 1:
        return _call_in_parts(func, args, kwargs, parts)
    operands = _tensors((args, kwargs))
    writes = _IN_PLACE.fullmatch(name) or getattr(func, "__module__", "") == _COLLECTIVES
    written = _tensors(kwargs.get("out", [*args, *kwargs.values()][:1] if writes else ()))
    plain = [t for t in operands if not isinstance(t, DTensor) and not _ONLY_READS_METADATA.fullmatch(name)]
    # DTensor takes a plain scalar to be the same on all ranks, which a loss is not.
    is_mixed = any(t.dim() or t.requires_grad or not any(o.dim() for o in operands) for t in plain)
    has_copies = any(getattr(t, "source", None) or not isinstance(t, DTensor) for t in written)
    if not (is_mixed or has_copies or _NEEDS_WHOLE.fullmatch(name)):
        with suppress(NotImplementedError), private.outside_inference_mode():
            result = func(*args, **kwargs)
            return _adopt(result, func, args, kwargs, lazily=bool(has_lists) or name == "stack")
    shards = list(dict.fromkeys(t for t in operands if isinstance(t, DTensor)))
    if name == "stack" and len(set(map(private.layout_of, shards))) == 1:  # clipping, with one collective
        wholes = dict(zip(shards, _whole(cast(DTensor, torch.stack(list(shards)))), strict=True))
    else:
        wholes = {shard: _whole(shard) for shard in shards}
    args, kwargs = tree_map(lambda x: wholes[x] if isinstance(x, DTensor) else x, (tuple(args), kwargs))
    result = func(*args, **kwargs)
    for target in written:
        if isinstance(target, DTensor):
            _write(target, wholes[target])
            result = target if result is wholes[target] else result
    return result


def _adopt(result: Any, func: Function, args: Any, kwargs: Any, *, lazily: bool, index: int = 0) -> Any:
    """Makes DTensor's results ShardedTensors. Partial sums are completed, unless clipping is to join them."""
    if type(result) in (list, tuple):
        items = (_adopt(r, func, args, kwargs, lazily=lazily, index=i) for i, r in enumerate(result))
        return type(result)(items)
    if type(result) is not DTensor:
        return result
    if not lazily and any(placement.is_partial() for placement in result.placements):
        return _whole(result)
    adopted: Any = result
    adopted.__class__ = ShardedTensor
    if args and isinstance(base := args[0], DTensor):
        is_view = base_of(result) is (base if base_of(base) is None else base_of(base))
        if getattr(base, "source", None) if _is_alias(result, base) else is_view:
            adopted.source = base, partial(_view_again, func, args[1:], kwargs, index)
    return adopted


def _view_again(func: Function, args: Any, kwargs: Any, index: int, whole: Tensor) -> Tensor:
    return _tensors(func(whole, *args, **kwargs))[index]


def _set(setter: Any, tensor: Tensor, value: Any) -> Any:
    attribute = setter.__self__.__name__
    if attribute != "data":
        return setter(tensor, laid_out_like(value, tensor) if attribute == "grad" else value)
    if not (isinstance(tensor, DTensor) and isinstance(value, DTensor) and _is_alias(value, tensor)):
        raise ConfigError(
            "FSDP2 would ignore `p.data = x` for a sharded parameter, and `x.data = p` would give one rank's "
            f"part. Write `p.data.copy_(x)`. {WAY_OUT}"
        )
    return None  # the end of `p.data -= x`


def _whole(tensor: DTensor) -> Tensor:
    """Its gradient is averaged over the ranks, as DDP would do."""
    mesh = tensor.device_mesh
    if not all(placement.is_replicate() for placement in tensor.placements):
        order().check(f"the use of a sharded tensor of shape {tuple(tensor.shape)}")
    with private.outside_inference_mode():  # in which Lightning validates, and DTensor cannot take a view
        moved: Any = tensor.to(mesh.device_type)  # a model beyond the budget is on the CPU after training
        whole: Tensor = moved.full_tensor().to(tensor.device)
        if not whole.requires_grad:
            return whole.detach()
        whole.register_hook(partial(_averaged, mesh))
        return whole.clone()  # since an in-place operator would drop that hook


def _averaged(mesh: DeviceMesh, gradient: Tensor) -> Tensor:
    order().check(f"the gradient of a sharded tensor of shape {tuple(gradient.shape)}")
    return DTensor.from_local(gradient / mesh.size(), mesh, [Partial()] * mesh.ndim).full_tensor()


def _write(target: DTensor, whole: Tensor) -> None:
    if source := getattr(target, "source", None):
        base, view = source
        view(contents := _whole(base)).copy_(whole)
        _write(base, contents)
    mesh = target.device_mesh
    with (
        torch.set_grad_enabled(torch.is_grad_enabled() and not target.is_leaf),
        private.outside_inference_mode(),
    ):
        target.copy_(DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim))


def _rows_by_kind(args: Sequence[Any]) -> list[list[int]]:
    """The positions in a foreach operator's lists, grouped by which of their tensors are sharded."""
    groups: dict[tuple[bool, ...], list[int]] = {}
    for index, row in enumerate(zip(*(a for a in args if type(a) in (list, tuple) and a), strict=False)):
        groups.setdefault(tuple(isinstance(item, DTensor) for item in row), []).append(index)
    return list(groups.values())


def _call_in_parts(func: Function, args: Sequence[Any], kwargs: Any, parts: list[list[int]]) -> Any:
    results: dict[int, Tensor] = {}
    for rows in parts:
        some = [[a[row] for row in rows] if type(a) in (list, tuple) and a else a for a in args]
        is_sharded = any(isinstance(tensor, DTensor) for tensor in _tensors(some))
        result = _call(func, some, kwargs) if is_sharded else func(*some, **kwargs)
        results.update(zip(rows, result or (), strict=False))
    return [results[row] for row in sorted(results)] or None


def _is_alias(first: DTensor, second: DTensor) -> bool:
    return storage_of(private.local_of(first)) is storage_of(private.local_of(second))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
