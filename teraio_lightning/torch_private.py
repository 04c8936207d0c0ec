"""Every use of private PyTorch API. tests/test_private_api.py fails when one of them changes."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
import torch._inductor.config
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

__all__ = [
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeTensor",
    "FakeTensorMode",
    "tree_leaves",
    "tree_map",
]

Storage = torch.UntypedStorage

storage_of: Callable[[torch.Tensor], Storage] = torch._C.TensorBase.untyped_storage
# The storage whose StorageImpl is at that address, or None if it has died. The caller holds a weak reference.
storage_if_alive: Callable[[int], Storage | None] = Storage._new_with_weak_ptr


def impl_of(storage: Storage) -> int:
    """The address of its StorageImpl."""
    return int(storage._cdata)


def address_of(storage: Storage) -> int:
    """Of its bytes. Unlike `data_ptr`, this wakes no guard and no hook."""
    return _POINTER.from_address(storage._cdata + _DATA_OFFSET).value or 0


_POINTER, _DATA_OFFSET = ctypes.c_void_p, 16  # a StorageImpl's data follows its vtable and reference counts


def bytes_of(storage: Storage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


# From torch 2.14 `Function.apply` is C code throughout.
APPLY_IS_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)


def new_storage(size: int, device: torch.device) -> Storage:
    """Allocates unseen: guards.py wraps the usual constructor."""
    return torch._C.StorageBase.__new__(Storage, size, device=device)  # type: ignore[call-arg]


def storage_at(address: int, device: torch.device, size: int) -> Storage:
    """A storage that claims an address without owning or touching it."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


def tensor_count(storage: Storage) -> int:
    """How many tensors use the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage


def parts_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The dense tensors that hold its bytes: itself, a sparse or wrapper tensor's parts, or none if lazy."""
    if torch.nn.parameter.is_lazy(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for item in inner if isinstance(item, torch.Tensor) for part in parts_of(item)]
    if has_storage(tensor):
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is a subclass whose own storage is only a size."""
    return has_storage(tensor) and storage_of(tensor).nbytes() > 0 and not address_of(storage_of(tensor))


def wrapper_like(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """An empty wrapper subclass of the same type and layout, on another device."""
    return torch.Tensor._make_wrapper_subclass(
        type(tensor),
        tensor.shape,
        tensor.stride(),
        tensor.storage_offset(),
        dtype=tensor.dtype,
        device=device,
    )


def tensor_on(storage: Storage, like: torch.Tensor) -> torch.Tensor:
    """A tensor that shows the storage as `like` shows its own."""
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def is_held_by_cpp(tensor: torch.Tensor) -> bool:
    """Whether anything besides its Python object refers to it."""
    return bool(tensor._use_count() > 1)  # type: ignore[attr-defined]


def base_of(view: torch.Tensor) -> torch.Tensor | None:
    return view._base


def schema_named(name: str) -> Any:
    """`name` is as in "aten::add.Tensor"."""
    base, _, overload = name.partition(".")
    return torch._C._get_schema(base, overload)


def is_composite(name: str) -> bool:
    """Whether the operator can be computed from others."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")


def implement_for_good(namespace: str, name: str, kernel: Callable[..., Any]) -> None:
    """`torch.library` would take the kernel away at exit, while exit handlers still need it."""
    library = torch._C._dispatch_library("IMPL", namespace, "")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    library.impl(name, "CompositeExplicitAutograd", kernel, False)  # type: ignore[call-arg]


def schema_of(func: Any) -> Any:
    """The operator's schema; None for higher-order operators such as compiled regions."""
    return getattr(func, "_schema", None)


def kernel_of(func: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper, which costs a frame for each call."""
    kernel: Callable[..., Any] = func._op if type(func) is torch._ops.OpOverload else func
    return kernel


# Like `torch.profiler.record_function`, but not an operator, and nearly free while nothing is profiled.
profiler_label: Callable[[str], AbstractContextManager[None]] = torch._C._profiler._RecordFunctionFast


def flops_of(func: Any, args: Any, kwargs: Any, result: Any) -> float:
    """Of matrix products and convolutions; 0 for other operators."""
    formula = flop_registry.get(getattr(func, "_overloadpacket", None))
    return float(formula(*args, **kwargs, out_val=result)) if formula else 0.0


def current_cuda_stream_id(index: int) -> int:
    """Many times faster than `torch.cuda.current_stream`."""
    return torch._C._cuda_getCurrentRawStream(index)


def spin(cycles: int) -> None:
    """Keeps the current CUDA stream busy."""
    torch.cuda._sleep(cycles)


def allocator_settings() -> tuple[str, bool]:
    """The CUDA allocator's options as they were last given, and whether its segments are expandable."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings["PYTORCH_CUDA_ALLOC_CONF"], settings["expandable_segments"]


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def work_of(leaf: object) -> Any:
    """The handle of the collective behind one of a `c10d` operator's results, if that is one."""
    if isinstance(leaf, torch.ScriptObject):
        return torch.distributed.Work.unbox(leaf)
    return None


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def forward_class(context: Any) -> type:
    """The custom autograd function that a backward node belongs to."""
    kind: type = context._forward_cls
    return kind


def saved_tensors_of(context: Any) -> list[Any]:
    """What a custom function saved, without unpacking it: checkpointing allows that only once."""
    return [saved.data for saved in context._raw_saved_tensors if saved is not None]


def never_compile(*functions: Callable[..., Any], nor_callees: bool = True) -> None:
    """Called from compiled code, they run as they are."""
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if nor_callees else action.DEFAULT)
    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, strategy)


def graph_of(region: Any) -> torch.fx.Graph | None:
    """What Inductor compiled into this `CompiledFxGraph`, if it has kept that."""
    return getattr(getattr(region, "_original_gm", None), "graph", None)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_faking() -> bool:
    """Whether operators now work on fake tensors, and so allocate nothing."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def keeping_compiled_graphs() -> Iterator[None]:
    """With this setting, Inductor keeps what `graph_of` returns."""
    config: Any = torch._inductor.config
    previous, config.wrap_inductor_compiled_regions = config.wrap_inductor_compiled_regions, True
    try:
        yield
    finally:
        config.wrap_inductor_compiled_regions = previous


def is_loading_with_mmap(loader: FrameType) -> bool:
    """`loader` is the frame of the function in `torch.serialization` that asked where to restore storages."""
    return loader.f_locals.get("overall_storage") is not None


without_torch_function: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
