"""Sees forward passes, backward passes and updates anywhere in the process, and tells a `Loop` of them."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd.profiler import record_function
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from teraio_lightning.automatic.loop import Loop
from teraio_lightning.dispatch.buckets import fitting_buckets
from teraio_lightning.offloader import Offloader
from teraio_lightning.patching import replaced
from teraio_lightning.torch_private import (
    MODULE_CALL,
    OPTIMIZER_STEP_LABEL,
    RUN_BACKWARD,
    is_faking,
    never_compile,
    tree_leaves,
)

Call = Callable[..., Any]


class Hooks:
    """Owns the patches, and whether a call is an outermost one on the training thread."""

    def __init__(self, on_cpu_training: Callable[[], None]) -> None:
        """`on_cpu_training` is called if a backward pass runs before there is a loop."""
        self._on_cpu_training, self._thread = on_cpu_training, threading.get_ident()
        self._offloader: Offloader | None = None
        self.loop: Loop | None = None
        self._inside = self._warned = False
        self._update: tuple[record_function, ExitStack] | None = None
        self._updating = False

    def connect(self, offloader: Offloader) -> None:
        self._offloader, self.loop = offloader, Loop(offloader)

    @contextmanager
    def installed(self) -> Iterator[None]:
        # Global module hooks would be traced by `torch.compile`, and hooks on a module would be pickled.
        patches: list[tuple[Any, str, Call]] = [
            (Module, MODULE_CALL, self._forward),
            (torch.autograd, RUN_BACKWARD, self._backward),
            (record_function, "__enter__", self._enter_label),
            (record_function, "__exit__", self._exit_label),
            (torch.amp.GradScaler, "update", self._update_scale),
            (DistributedDataParallel, "__init__", self._build_ddp),
        ]
        with ExitStack() as stack:
            for owner, name, hook in patches:
                stack.enter_context(replaced(owner, name, self._wrap(getattr(owner, name), hook)))
            stack.enter_context(register_optimizer_step_pre_hook(self._wrap(_nothing, self._before_step)))
            yield

    def _wrap(self, original: Call, hook: Call) -> Call:
        """A hook receives the original first. It is a context around that."""
        start = functools.partial(self._start, contextmanager(hook))

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._inside:
                return original(*args, **kwargs)
            context = start(args, kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                _stop(context)

        never_compile(wrapper, nor_callees=False)
        return wrapper

    def _start(self, hook: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        in_child = self._offloader and self._offloader.memory.lock.disabled
        ours = threading.get_ident() == self._thread and not (in_child or is_faking())
        context = hook(args, kwargs) if ours else nullcontext()
        context.__enter__()
        return context

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        # Losses and metrics have no weights, and say nothing about batches.
        if self.loop and next(args[0].parameters(), None) is not None:
            self.loop.before_forward(args[0], (args[1:], kwargs))
            with replaced(self, "_inside", True):
                yield
        else:
            yield

    def _backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        roots, _, _, creates_graph, *_ = args
        self._check_device([leaf.device for leaf in tree_leaves(roots) if isinstance(leaf, torch.Tensor)])
        is_last = self.loop and not (creates_graph and not kwargs.get("accumulate_grad"))
        with (
            self.loop.backward() if self.loop and is_last else nullcontext(),
            replaced(self, "_inside", True),
        ):
            yield

    def _check_device(self, devices: list[torch.device]) -> None:
        if self._offloader is None:
            if torch.device("cpu") in devices:
                self._on_cpu_training()
        elif devices and (ours := self._offloader.memory.registry.device) not in devices and not self._warned:
            self._warned = True
            warnings.warn(
                f"teraio offloads {ours}, the first device that was used, but this loss is on {devices[0]}. "
                "Choose the device with CUDA_VISIBLE_DEVICES.",
                stacklevel=2,
            )

    def _enter_label(self, args: tuple[Any, ...], _: Any) -> Iterator[None]:
        """Hooks on `step` are not told of an exception. The profiler's label around it is."""
        yield
        if self._update is None and args[0].name.startswith(OPTIMIZER_STEP_LABEL):
            self._update = args[0], ExitStack()

    def _before_step(self, args: tuple[Optimizer, ...], _: Any) -> Iterator[None]:
        if self.loop and self._update and not self._updating:
            self._update[1].enter_context(self.loop.update(args[0]))
            self._update[1].enter_context(replaced(self, "_updating", True))
        yield

    def _exit_label(self, args: tuple[Any, ...], _: Any) -> Iterator[None]:
        if self._update and self._update[0] is args[0]:
            (_, contexts), self._update = self._update, None
            contexts.close()
        yield

    def _update_scale(self, args: tuple[Any, ...], _: Any) -> Iterator[None]:
        if self.loop and args[0].is_enabled():
            self.loop.after_scaler_update()
        yield

    def _build_ddp(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
        module = args[1] if len(args) > 1 else kwargs.get("module")
        if (
            self.loop
            and self._offloader
            and isinstance(module, Module)
            and torch.distributed.is_initialized()
        ):
            self.loop.register(module)
            ranks = torch.distributed.get_world_size(kwargs.get("process_group"))
            with fitting_buckets(self._offloader.memory.budget, module, ranks, kwargs, warnings.warn):
                yield
        else:
            yield


def _nothing(*_: Any) -> None:
    return


def _stop(context: Any) -> None:
    context.__exit__(None, None, None)


never_compile(Hooks._start)
never_compile(_stop)
