"""Private PyTorch API that only sharding uses. test_sharding_private_api.py fails when it changes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

_D = TypeVar("_D", bound=DTensor)
_F = TypeVar("_F", bound=Callable[..., Any])

# Renamed in torch 2.13.
all_gather_single: Callable[..., Any] = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single: Callable[..., Any] = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# How the names of `ProcessGroup`'s collectives begin, underscores aside.
_COLLECTIVES = ("all", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "scatter")

# In this context a subclass's `__torch_function__` is not called.
without_overrides: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunctionSubclass


def not_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, without importing the compiler yet."""
    return cast(_F, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def before_collectives(notify: Callable[[int], None]) -> None:
    """Tells `notify` how many ranks take part. `torch.distributed`'s functions end in a group's methods."""

    def notifying(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(owner: dist.ProcessGroup | DTensor, *args: Any, **kwargs: Any) -> Any:
            notify((owner.device_mesh if isinstance(owner, DTensor) else owner).size())
            return method(owner, *args, **kwargs)

        return wrapper

    DTensor.redistribute = notifying(DTensor.redistribute)  # type: ignore[method-assign]
    for name in list(vars(dist.ProcessGroup)):
        if name.lstrip("_").startswith(_COLLECTIVES) and not name.startswith("__"):
            setattr(dist.ProcessGroup, name, notifying(getattr(dist.ProcessGroup, name)))


def wrap_local(
    kind: type[_D], local: torch.Tensor, mesh: DeviceMesh, placement: Placement, shape: torch.Size
) -> _D:
    """`DTensor.from_local` for a subclass, and without moving `local` to the mesh's device."""
    strides = torch._prims_common.make_contiguous_strides_for(shape)
    spec = DTensorSpec(mesh, (placement,), TensorMeta(shape, strides, local.dtype))
    with torch.inference_mode(False):
        return kind(local, spec, requires_grad=False)


def local_of(tensor: DTensor) -> torch.Tensor:
    """`to_local` without autograd."""
    return tensor._local_tensor


def set_data(tensor: DTensor, source: DTensor) -> None:
    """Assigning to a DTensor's `data` changes its sizes, but leaves its values behind."""
    with without_overrides():
        tensor.data = source
    tensor._local_tensor, tensor._spec = source._local_tensor, source._spec


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true."""
    tensor._is_param = True


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's table of parameters, to write to without its registration hooks."""
    return module._parameters


def names_that_ddp_ignores(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def allow_foreach(kind: type) -> None:
    """Optimizers choose their foreach kernels by default only for the exact types on this list."""
    importlib.import_module("torch.optim.optimizer")._foreach_supported_types.append(kind)


def keep_out_of_graphs(*kinds: type) -> None:
    """`torch.compile` then breaks its graph where it meets one, instead of tracing its base class."""
    importlib.import_module("torch._dynamo.config").nontraceable_tensor_subclasses.update(kinds)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def may_hook_saved_tensors() -> bool:
    """Only the innermost hooks apply, so new ones would defeat checkpointing. `torch.func` forbids any."""
    autograd: Any = torch._C._autograd
    return autograd._saved_tensors_hooks_is_enabled() and not autograd._top_saved_tensors_default_hooks(True)


@contextmanager
def outside_autograd() -> Iterator[None]:
    """Tensors made here are ordinary ones, even under `torch.func`, autocast or inference mode."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        temporarily_clear_interpreter_stack(),
        torch._C._DisableAutocast(),
    ):
        yield


def has_plain_storage(tensor: torch.Tensor) -> bool:
    """Whether its sizes and strides alone say what it holds."""
    return torch._C._has_storage(tensor) and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def broadcast_coalesced(tensors: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    """From the group's first rank, in buckets. Unlike `broadcast`, it takes any layout."""
    with outside_autograd():
        # Through `data`, so that a graph which saved a buffer stays valid.
        torch._C._distributed_c10d._broadcast_coalesced(group, [t.data for t in tensors], 1 << 20, 0)


def checkpoint_reader(url: str) -> Any:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader  # slow to import

    return FsspecReader(url)


def nest(flat: dict[str, Any], paths: dict[str, tuple[str | int, ...]]) -> dict[str, Any]:
    """Undoes the flattening of `torch.distributed.checkpoint`."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(flat, paths)
