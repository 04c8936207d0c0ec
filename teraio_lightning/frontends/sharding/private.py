"""Private PyTorch API that only sharding uses. test_sharding_private_api.py fails when it changes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import wrapt
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

_F = TypeVar("_F", bound=Callable[..., Any])

# In this context a subclass's `__torch_function__` is not called.
without_overrides: Callable[[], AbstractContextManager[Any]] = torch._C.DisableTorchFunctionSubclass


def not_compiled(function: _F) -> _F:
    """`torch.compiler.disable`, without importing the compiler yet."""
    return cast(_F, torch._disable_dynamo(function))  # type: ignore[attr-defined]


def _groups_of(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()  # which has at most one group before torch 2.12
    return getattr(state, "_fsdp_param_groups", None) or list(filter(None, [state._fsdp_param_group]))


def gathered_by_shard(unit: Any) -> dict[Any, torch.Tensor | None]:
    """The unit's own parameters, each with the tensor that it is gathered into, once there is one."""
    parameters = (parameter for group in _groups_of(unit) for parameter in group.fsdp_params)
    return {p.sharded_param: getattr(p, "_unsharded_param", None) for p in parameters}


def start_as_root(unit: Any) -> None:
    unit._get_fsdp_state()._lazy_init()


class _Wrapped(wrapt.CallableObjectProxy):  # type: ignore[type-arg]
    """One of FSDP2's callables, with its attributes. A call goes to `around`, which is given that first."""

    def __init__(self, function: Any, around: Callable[..., Any]) -> None:
        super().__init__(function)
        self._self_around = around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._self_around(self.__wrapped__, *args, **kwargs)


def _between(function: Any, before: Callable[[], object] = tuple, after: Callable[[], object] = tuple) -> Any:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before()
        try:
            return original(*args, **kwargs)
        finally:
            after()

    return _Wrapped(function, around)


def announce_collectives(unit: Any, announce: Callable[[str], object]) -> None:
    """`announce` is told of each before it starts. A gradient that this rank lacks is reduced as zeros."""
    for group in _groups_of(unit):
        if type(group._all_gather_comm) is not _Wrapped:  # `fully_shard([a, b])` gives both the same group
            group._all_gather_comm = _between(group._all_gather_comm, lambda: announce("gather"))
            group._reduce_scatter_comm = _between(group._reduce_scatter_comm, lambda: announce("reduction"))
            group.post_backward = _between(group.post_backward, partial(_fill_gradients, group))


def replace_reductions(
    unit: Any, reduce: Callable[..., Any], after_unit: Callable[[], object], at_end: Callable[[], object]
) -> None:
    """`reduce` is given FSDP2's collective and its arguments. `at_end` is called as a backward pass ends."""
    for group in _groups_of(unit):
        if type(group.finalize_backward) is not _Wrapped:
            group._reduce_scatter_comm = _Wrapped(group._reduce_scatter_comm, reduce)
            group.post_backward = _between(group.post_backward, after=after_unit)
            group.finalize_backward = _between(group.finalize_backward, at_end)


def before_any_kernel(call: Callable[[], object]) -> AbstractContextManager[Any]:
    """On this thread, and while in this context, calls that before each operator that is not a view."""
    return _BeforeAnyKernel(call)


class _BeforeAnyKernel(TorchDispatchMode):
    def __init__(self, call: Callable[[], object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func.namespace == "profiler"):
            self._call()
        return func(*args, **kwargs or {})


def is_being_gathered(unit: Any) -> bool:
    """Whether a gather has been started, and not yet waited for."""
    return any(group._all_gather_result is not None for group in _groups_of(unit))


def _fill_gradients(group: Any) -> None:
    """`set_reduce_scatter_unused_params` does this, but only from torch 2.13."""
    for whole in (getattr(p, "_unsharded_param", None) for p in group.fsdp_params):
        if whole is not None and whole.requires_grad and whole.grad is None:
            whole.grad = torch.zeros_like(whole)


def replaced_parameter(unit: Any) -> str | None:
    """The name of one of its parameters whose place in the module now holds some other tensor."""
    for p in (parameter for group in _groups_of(unit) for parameter in group.fsdp_params):
        found = getattr(p._module_info.module, name := p._module_info.param_name)
        if found is not p.sharded_param and not any(
            found is getattr(p, form, None) for form in ("_unsharded_param", "_sharded_post_forward_param")
        ):
            return str(name)
    return None


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    needs_gradients = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(needs_gradients):
        yield


def gather_outside_inference_mode(unit: Any) -> None:
    """FSDP2 keeps the tensors of its first gather for good, and autograd refuses those made in that mode."""
    for group in _groups_of(unit):
        group.unshard = outside_inference_mode()(group.unshard)
        group.wait_for_unshard = outside_inference_mode()(group.wait_for_unshard)


def leave_the_graph_alone(unit: Any) -> None:
    """FSDP2 no longer hooks its inputs and outputs, so the caller must call the next two functions."""
    unit._get_fsdp_state()._register_pre_backward_hook = lambda output: output
    for group in _groups_of(unit):
        group._register_post_backward_hook = lambda args, kwargs: (args, kwargs)


def pre_backward(unit: Any) -> None:
    """Gathers its weights, unless that has been done since the last `post_backward`."""
    unit._get_fsdp_state()._pre_backward(None)


def post_backward(unit: Any) -> None:
    """Reduces its gradients and frees its weights, unless the end of a backward pass has done that."""
    for group in reversed(_groups_of(unit)):
        if group._training_state.name == "PRE_BACKWARD":
            group.post_backward()


def next_node_number() -> int:
    """Of the next node that autograd makes on this thread."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def around_backward_passes(context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """For good, since a model stays sharded. `context` gets the tensors or edges that a pass starts from."""

    class Engine(wrapt.ObjectProxy):  # type: ignore[type-arg]
        def run_backward(self, roots: Any, *args: Any, **kwargs: Any) -> Any:
            with context(roots):
                return self.__wrapped__.run_backward(roots, *args, **kwargs)

    variable: Any = torch.autograd.Variable
    variable._execution_engine = Engine(variable._execution_engine)


def use_the_training_stream(unit: Any) -> None:
    """FSDP2 would allocate its buffers and the sharded gradients on streams of its own.

    The allocator has a pool for each stream, and only the training stream's can be kept from fragmenting.
    Collectives still overlap with kernels, since they are asynchronous; see overlap.py.
    """
    context, device = unit._get_fsdp_state()._comm_ctx, unit._get_fsdp_state()._device
    if device.type == "cuda":

        def start(device: torch.device) -> None:
            type(context).lazy_init(context, device)
            streams = [name for name in vars(context) if name.endswith("_stream")]
            vars(context).update(dict.fromkeys(streams, torch.cuda.current_stream(device)))

        context.lazy_init = start
        unit._set_unshard_async_op(True)
        if hasattr(context, "all_gather_stream"):  # the model has already run
            start(device)


@contextmanager
def keeping_hooks(module: torch.nn.Module) -> Iterator[None]:
    """Parameters keep their hooks and attributes, which `fully_shard` and a DTensor's `to` would drop."""
    before = {
        name: (dict(vars(p)), p._backward_hooks, p._post_accumulate_grad_hooks)
        for name, p in module.named_parameters()
    }
    yield
    for name, p in module.named_parameters():
        if isinstance(p, DTensor) and name in before:
            attributes, hooks, accumulation_hooks = before[name]
            vars(p).update(attributes | vars(p))
            if hooks:
                p._backward_hooks = hooks
            if accumulation_hooks:
                p._post_accumulate_grad_hooks = accumulation_hooks


def local_of(tensor: DTensor) -> torch.Tensor:
    """`to_local` without autograd."""
    return tensor._local_tensor


def layout_of(tensor: Any) -> tuple[Any, Any]:
    return tensor.device_mesh, tensor.placements


def names_that_ddp_ignores(module: torch.nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def allow_foreach(kind: type) -> None:
    """Optimizers and clipping choose foreach kernels only for the exact types that have registered here."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.append(kind)


def broadcast_coalesced(tensors: list[torch.Tensor], group: dist.ProcessGroup) -> None:
    """From the group's first rank, in buckets. Unlike `broadcast`, it takes any layout."""
    with torch.inference_mode(False), torch.no_grad():
        # Through `data`, so that a graph which saved a buffer stays valid.
        torch._C._distributed_c10d._broadcast_coalesced(group, [t.data for t in tensors], 1 << 20, 0)


def checkpoint_reader(url: str) -> Any:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader  # slow to import

    return FsspecReader(url)


def nest(flat: dict[str, Any], paths: dict[str, tuple[str | int, ...]]) -> dict[str, Any]:
    """Undoes the flattening of `torch.distributed.checkpoint`."""
    from torch.distributed.checkpoint._nested_dict import unflatten_state_dict

    return unflatten_state_dict(flat, paths)
