"""Every use of private PyTorch API. tests/test_private_api.py fails when one of them changes."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, update_wrapper
from operator import attrgetter
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import torch
import torch._inductor.config
import torch.utils.checkpoint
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


_impl_under: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def impls_under(tensors: list[torch.Tensor]) -> list[int]:
    """`impl_of` for the storages of all their parts. It makes no Python object for an ordinary tensor's."""
    found: list[int] = []
    for tensor in tensors:
        is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and has_storage(tensor)
        found += map(_impl_under, (tensor,) if is_ordinary else parts_of(tensor))
    return found


# A module's children, parameters and buffers, by their names. Any of them may be None.
members_of: Callable[[torch.nn.Module], tuple[dict[str, Any], ...]] = attrgetter(
    "_modules", "_parameters", "_buffers"
)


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


def define_for_good(namespace: str, name: str, schema: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Returns what calls the new operator through the gate alone: past autograd, autocast and modes."""
    library = torch._C._dispatch_library("FRAGMENT", namespace, "")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    library.define(name + schema)
    implement_for_good(namespace, name, kernel)
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    return partial(getattr(getattr(torch.ops, namespace), name).default.redispatch, keys)


@contextmanager
def overriding_kernel(name: str, key: str, guard: Callable[..., Any]) -> Iterator[None]:
    """`guard` receives the `aten` operator's present kernel for that dispatch key, and then its arguments."""
    original = torch.library.get_kernel(f"aten::{name}", key)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return guard(partial(original.call_boxed, keys), *args, **kwargs)

    never_compile(kernel)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(name, kernel, key, with_keyset=True, allow_override=True)
        yield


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


def is_backward_graph(region: Any) -> bool:
    """Of a `CompiledFxGraph`. A forward graph runs during backward too, as a checkpoint's second pass."""
    return bool(region.fx_kwargs["is_backward"])


def generated_modules(region: Any) -> list[ModuleType]:
    """Those that Inductor has loaded from this `CompiledFxGraph`'s code."""
    from torch._inductor.codecache import PyCodeCache

    return [module for module in PyCodeCache.modules if module.key == region.cache_key]


def triton_inputs(kernel: Any) -> set[int]:
    """The positions of the arguments that one of Inductor's own Triton kernels only reads."""
    facts = kernel.inductor_meta
    if "mutated_arg_names" not in facts or "declared_constexpr_names" in facts:  # it is the user's own
        return set()
    names = enumerate(kernel.triton_meta["signature"])
    return {at for at, name in names if name.startswith("in_ptr") and name not in facts["mutated_arg_names"]}


Pool = tuple[int, tuple[int, int]]  # the index of its device, and its id


def leave_pool(pool: Pool) -> None:
    """Its memory stays, since `torch.cuda.use_mem_pool` has not released it."""
    torch._C._cuda_endAllocateToPool(*pool)


def enter_pool_again(pool: Pool) -> None:
    torch._C._cuda_beginAllocateCurrentThreadToPool(*pool)
    torch._C._cuda_releasePool(*pool)  # which takes back the use that entering has counted


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_pass_id() -> int | None:
    """None outside a backward pass, and in one that shares its checkpoints' second passes with others."""
    number = torch._C._current_graph_task_id()
    return None if number == -1 or torch._C._get_graph_exec_group() else number


def saved_tensors_hooks_on_top() -> Any:
    """The pack hook and the unpack hook that are in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


CHECKPOINT_HAS_IMPL = hasattr(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator_impl")


@contextmanager
def quick_pack_hook(frame: Generator[None, None, None]) -> Iterator[Callable[[torch.Tensor], object]]:
    """A checkpoint's own, without the `no_grad` that takes most of its time. `frame` is as for the next."""
    state, (pack, _) = frame.gi_frame.f_locals["new_frame"], saved_tensors_hooks_on_top()  # type: ignore[attr-defined]
    describe, state.metadata_fn = state.metadata_fn, None

    def quick(tensor: torch.Tensor) -> object:
        state.x_metadatas.append(describe(tensor))
        return pack(tensor)

    try:
        yield update_wrapper(quick, pack) if describe else pack
    finally:
        state.metadata_fn = describe


class CheckpointCall(NamedTuple):
    """How `torch.utils.checkpoint` was called."""

    function: Any
    arguments: Sequence[Any]
    is_plain: bool  # no context surrounds either pass
    restores_cpu: bool  # the state of its default generator, for the second pass
    restored_devices: Sequence[int]

    @classmethod
    def of(cls, frame: Generator[None, None, None]) -> CheckpointCall:
        """`frame` is the generator that PyTorch makes for the call, once that has reached its `yield`."""
        names = frame.gi_frame.f_locals  # type: ignore[attr-defined]
        return cls(
            names["fn"],
            (*names["args"], *names["kwargs"].values()),
            names["context_fn"] is torch.utils.checkpoint.noop_context_fn,
            names["preserve_rng_state"],
            names.get("fwd_devices", ()),
        )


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


Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # reads it, and writes it
# Each has `torch._C._get_NAME` and `_set_NAME`, if this PyTorch knows it. The public properties are several
# times slower, and some do not give back all that they take.
KERNEL_SETTINGS = (
    *("blas_preferred_backend", "cublas_allow_fp16_accumulation", "sm_carveout_experimental"),
    *("cublas_allow_bf16_reduced_precision_reduction", "cublas_allow_fp16_reduced_precision_reduction"),
    *("cpu_allow_fp16_reduced_precision_reduction", "mkldnn_enabled", "mkldnn_deterministic"),
    *("cudnn_enabled", "cudnn_deterministic", "rocm_fa_preferred_backend"),
    *("deterministic_fill_uninitialized_memory",),
)
_CUDA_SETTINGS = (
    ("_cuda_getCublasWorkspaceSize", "_cuda_setCublasWorkspaceSize"),
    ("_cuda_getCublasLtWorkspaceSize", "_cuda_setCublasLtWorkspaceSize"),
    ("_cuda_tunableop_is_enabled", "_cuda_tunableop_enable"),
)


def kernel_settings(*, cuda: bool) -> list[Setting]:
    """The process-wide settings by which the kernels that a recipe may run again choose how to compute."""
    c: Any = torch._C

    def unpacking(write: Callable[..., object]) -> Callable[[Any], object]:
        return lambda value: write(*value) if isinstance(value, tuple) else write(value)

    names = [*((f"_get_{name}", f"_set_{name}") for name in KERNEL_SETTINGS), *_CUDA_SETTINGS * cuda]
    precision = ("cuda" if cuda else "mkldnn", "matmul")
    return [
        *((getattr(c, read), unpacking(getattr(c, write))) for read, write in names if hasattr(c, read)),
        (
            partial(c._get_fp32_precision_getter, *precision),
            partial(c._set_fp32_precision_setter, *precision),
        ),
        (
            lambda: (c._get_deterministic_algorithms(), c._get_deterministic_algorithms_warn_only()),
            lambda mode: c._set_deterministic_algorithms(mode[0], warn_only=mode[1]),
        ),
    ]


NEWEST_TESTED = "2.16"


def changed_layouts() -> list[str]:
    """What teraio reads by offset, or by a local variable's name, and this PyTorch no longer has there.

    A missing function raises by itself, but these would give wrong tensors, or fail only hours into a run.
    """
    storage = storage_of(_tensor := torch.ones(4, device="cpu"))
    name = "_checkpoint_without_reentrant_generator" + "_impl" * CHECKPOINT_HAS_IMPL
    codes = (
        getattr(getattr(torch.utils.checkpoint, name, None), "__code__", None),
        torch.serialization._load.__code__,
    )
    frame, loader = ({*code.co_varnames, *code.co_cellvars} if code else set() for code in codes)
    holds = {
        "a storage's address": address_of(storage) == storage.data_ptr(),
        "a storage's count of users": tensor_count(storage) == 1,
        "the variables of torch.utils.checkpoint": frame
        >= {"fn", "args", "kwargs", "context_fn", "preserve_rng_state", "fwd_devices", "new_frame"},
        "the variables of torch.load": "overall_storage" in loader,
    }
    return [what for what, is_there in holds.items() if not is_there]
