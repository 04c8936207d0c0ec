"""Every patch that teraio makes to PyTorch, Python and other libraries, each with its reason.

The gate sees operators. These are for what happens without one. Those in the table are undone when their user
is done, and the few that last are listed after it.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from wrapt import register_post_import_hook

from teraio_lightning.torch_private import never_compile

Guard = Callable[..., Any]  # receives the original function, and then its arguments


class Patch(NamedTuple):
    """Functions that are replaced for one reason. A module is patched if and when it is imported."""

    targets: str  # each is "module:attribute"; one that ends in "?" is missing from some releases
    reason: str


_TENSOR, _STORAGE = "torch:Tensor.", "torch:UntypedStorage."

PATCHES = {
    # intercept/guards.py
    "pointer": Patch(
        f"{_TENSOR}data_ptr {_TENSOR}const_data_ptr? {_STORAGE}data_ptr",
        "An address must stay valid while its caller holds it, and go on naming the same tensor afterwards.",
    ),
    "export": Patch(
        f"{_TENSOR}numpy {_TENSOR}__dlpack__ torch:to_dlpack torch.utils.dlpack:to_dlpack "
        "torch._C:_to_dlpack torch._C:_to_dlpack_versioned",
        "The array uses the tensor's memory for as long as it lives. dlpack.py does the same for C code.",
    ),
    "cuda_interface": Patch(f"{_TENSOR}__cuda_array_interface__", "Likewise, for CuPy and Numba."),
    "read": Patch(
        f"{_TENSOR}tolist {_STORAGE}_write_file torch._C:PyTorchFileWriter.write_record",
        "They read through a const pointer, which the gate's hook misses. torch.save uses the last two.",
    ),
    "write": Patch(
        f"{_TENSOR}apply_ {_TENSOR}map_ {_TENSOR}map2_ {_STORAGE}_byteswap",
        "They write through a pointer, some while Python callbacks run any number of operators.",
    ),
    "replace_memory": Patch(
        f"{_STORAGE}resize_ {_STORAGE}_set_from_file {_STORAGE}_share_fd_cpu_ {_STORAGE}_share_filename_cpu_ "
        f"{_STORAGE}_share_cuda_",
        "They replace, fill or share a storage's memory.",
    ),
    "new_storage": Patch(f"{_STORAGE}__new__", "deepcopy and torch.load allocate with it, and need room."),
    "custom_forward": Patch(
        "torch.autograd.function:_SingleLevelFunction.apply",
        "A custom function may launch kernels of its own on what it receives. For PyTorch up to 2.13.",
    ),
    "custom_forward_lookup": Patch(
        "torch.autograd.function:FunctionMeta.__getattribute__",
        "The same from PyTorch 2.14, whose `apply` does nothing in Python but look up `forward`.",
    ),
    "custom_backward": Patch(
        "torch.autograd.function:BackwardCFunction.apply "
        "torch.autograd.function:BackwardCFunction.apply_boxed?",
        "The same for its backward pass, and what it has saved.",
    ),
    "compiled_region": Patch(
        "torch._inductor.output_code:CompiledFxGraph.__call__",
        "Inductor's code allocates and launches without the dispatcher, so it is made into operators.",
    ),
    "memory_pool": Patch(
        "torch.cuda.memory:_cuda_beginAllocateCurrentThreadToPool torch.cuda.memory:_cuda_endAllocateToPool",
        "What teraio fetches must not land in the user's own pool.",
    ),
    "cuda_setting": Patch(
        "torch._C:_cuda_tunableop_enable? torch._C:_cuda_setCublasWorkspaceSize? "
        "torch._C:_cuda_setCublasLtWorkspaceSize?",
        "A recipe must run with these as they were, and the gate cannot see them change.",
    ),
    "cuda_graph": Patch("torch.cuda.graphs:CUDAGraph.capture_begin", "Refused: a graph fixes addresses."),
    "start_coalescing": Patch(
        "torch.distributed:ProcessGroup._start_coalescing", "From here on, NCCL only notes each collective."
    ),
    "end_coalescing": Patch(
        "torch.distributed:ProcessGroup._end_coalescing", "This launches them, and returns their one handle."
    ),
    "wait_for_collective": Patch("torch.distributed:Work.wait", "From here on, its tensors may leave."),
    # intercept/checkpoints.py
    "checkpoint": Patch(
        "torch.utils.checkpoint:_checkpoint_without_reentrant_generator",
        "A checkpointed function's second pass may be left out. For PyTorch up to 2.13.",
    ),
    "checkpoint_impl": Patch(
        "torch.utils.checkpoint:_checkpoint_without_reentrant_generator_impl?", "The same from PyTorch 2.14."
    ),
    # intercept/loading.py
    "restore_location": Patch(
        "torch.serialization:_get_restore_location", "torch.load would hold a whole checkpoint in RAM."
    ),
    "device_map": Patch(
        "transformers.modeling_utils:_get_device_map? diffusers.models.modeling_utils:_determine_device_map?",
        'With device_map="auto", layers beyond the card would get an inference offload, and never train.',
    ),
    # intercept/saving.py
    "save_safetensors": Patch(
        "safetensors.torch:save_file transformers.modeling_utils:safe_save_file? "
        "accelerate.utils.other:safe_save_file? peft.peft_model:safe_save_file?",
        "It would hold a whole file's tensors in RAM.",
    ),
    "write_dcp_item": Patch("torch.distributed.checkpoint.filesystem:_write_item", "Likewise."),
    # intercept/signals.py
    "set_signal": Patch("_signal:signal", "A handler must not run in the middle of the runtime."),
    "get_signal": Patch("_signal:getsignal", "The user gets their own handler back."),
    # intercept/interpreter.py
    "show_warning": Patch("warnings:_showwarnmsg", "It may log, and so must wait until the runtime is left."),
    "collector": Patch(
        "gc:enable gc:disable gc:isenabled",
        "The runtime pauses the collector, which the user must not notice.",
    ),
    # intercept/buckets.py, only while DistributedDataParallel is built
    "ddp_broadcast": Patch("torch.distributed:_broadcast_coalesced", "Its 250 MiB buckets may not fit."),
    "ddp_buckets": Patch(
        "torch.distributed:_compute_bucket_assignment_by_size",
        "The first step has all gradients in one bucket.",
    ),
    # frontends/hooks.py, only without Lightning's Trainer
    "forward": Patch("torch:nn.Module._call_impl", "Finds batches. A global hook would be compiled too."),
    "backward": Patch("torch.autograd:_engine_run_backward", "Finds the end of a batch."),
    "update_scale": Patch("torch:amp.GradScaler.update", "Finds the steps that a GradScaler skips."),
    "build_ddp": Patch("torch:nn.parallel.DistributedDataParallel.__init__", "Makes its buckets fit."),
}

# These change another library for as long as the process lasts. The key is the file that applies each.
PERMANENT = {
    "registration.py": Patch(
        "pytorch_lightning.trainer.connectors.accelerator_connector:_AcceleratorConnector.__init__",
        "Its Trainer would refuse a strategy that was made for `lightning.pytorch`.",
    ),
    "frontends/lightning_private.py": Patch(
        "lightning.pytorch.trainer.connectors.accelerator_connector:"
        "_AcceleratorConnector._validate_precision_choice",
        "It refuses two precisions for every ModelParallelStrategy. Likewise in `pytorch_lightning`.",
    ),
    "frontends/sharding/private.py": Patch(
        "torch.autograd:Variable._execution_engine torch.optim.optimizer:_foreach_supported_types "
        "torch.utils._foreach_utils:_foreach_supported_types",
        "A model stays sharded after training, so its backward passes must gather, and its optimizer batch.",
    ),
}

_ABSENT = object()


@contextmanager
def patched(name: str, guard: Guard, *, compiles_inside: bool = False) -> Iterator[None]:
    """Applies one entry of the table. With `compiles_inside`, torch.compile goes on working below it."""
    with ExitStack() as undo:
        active = [guard]  # the import hooks cannot be removed, and must not keep it alive
        undo.callback(active.clear)

        def apply(path: str, module: Any) -> None:
            *owners, attribute = path.removesuffix("?").split(".")
            owner = functools.reduce(getattr, owners, module)
            if not active or (path.endswith("?") and not hasattr(owner, attribute)):
                return
            undo.enter_context(
                replaced(owner, attribute, _wrap(owner, attribute, active[0], compiles_inside))
            )

        for target in PATCHES[name].targets.split():
            module, _, path = target.partition(":")
            register_post_import_hook(functools.partial(apply, path), module)
        yield


def _wrap(owner: Any, attribute: str, guard: Guard, compiles_inside: bool) -> Any:
    """What takes the attribute's place, of the same kind: a function, a method or a property."""
    kind: Callable[[Any], Any] = lambda function: function  # noqa: E731
    original = getattr(owner, attribute)
    if isinstance(original, property):
        kind, original = property, original.fget
    elif attribute == "__new__":
        kind = staticmethod
    elif isinstance(owner, type) and getattr(original, "__self__", None) is owner:
        kind, original = classmethod, lambda cls, *a, **k: getattr(super(owner, cls), attribute)(*a, **k)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return guard(original, *args, **kwargs)

    # Each wrapper has its own code object, since that is what carries the setting.
    wrapper.__code__ = wrapper.__code__.replace()  # type: ignore[attr-defined]
    # If Dynamo traced the wrapper, its guard would seem to be compiling after a graph break.
    never_compile(wrapper, nor_callees=not compiles_inside)
    return kind(wrapper)


@contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    own = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is _ABSENT:  # it was inherited
            delattr(owner, name)
        else:
            setattr(owner, name, own)


@contextmanager
def environment_default(name: str, value: str) -> Iterator[None]:
    absent = name not in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if absent:
            os.environ.pop(name, None)
