"""Sees forward and backward passes anywhere in the process, and tells a `StepFinder` of them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module

from teraio_lightning.frontends.step_finder import StepFinder
from teraio_lightning.gate.library import is_watching
from teraio_lightning.intercept.buckets import fitting_buckets
from teraio_lightning.patching import patched
from teraio_lightning.session import Session
from teraio_lightning.torch_private import in_backward, is_faking, never_compile, tree_leaves

Original = Callable[..., Any]


class Hooks:
    """Passes on the outermost calls of the training thread. A guard gets the original function first."""

    def __init__(self, session: Session) -> None:
        self._session, self.finder = session, StepFinder(session)
        self._inside = self._warned = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("forward", "backward", "update_scale", "build_ddp"):
                stack.enter_context(patched(name, getattr(self, f"_{name}"), compiles_inside=True))
            yield

    def _is_outermost(self) -> bool:
        ours = threading.get_ident() == self._session.thread and Session.current is self._session
        return ours and is_watching() and not is_faking()

    def _forward(self, original: Original, module: Module, *args: Any, **kwargs: Any) -> Any:
        if self._inside or not self._starts_forward(module, (args, kwargs)):
            return original(module, *args, **kwargs)
        try:
            self._inside = True
            return original(module, *args, **kwargs)
        finally:
            self._inside = False

    def _starts_forward(self, module: Module, batch: Any) -> bool:
        # Losses and metrics have no weights, and say nothing about batches.
        if not (self._is_outermost() and self._session.is_open) or next(module.parameters(), None) is None:
            return False
        self.finder.before_forward(module, batch)
        return True

    def _backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not self._inside and self._starts_backward(args[0])
        self._before_backward(args[0])
        if not is_outermost:
            return original(*args, **kwargs)
        creates_graph = args[3] and not kwargs.get("accumulate_grad")
        try:
            self._inside = True
            result = original(*args, **kwargs)
        finally:
            self._inside = False
        if self._session.is_open:
            self.finder.after_backward(creates_graph=bool(creates_graph))
        return result

    def _before_backward(self, roots: Any) -> None:
        is_ours = threading.get_ident() == self._session.thread or in_backward()
        if is_ours and self._session.is_open and Session.current is self._session and is_watching():
            self.finder.before_backward(roots)

    def _starts_backward(self, roots: Any) -> bool:
        if not self._is_outermost():
            return False
        session = self._session
        devices = [leaf.device for leaf in tree_leaves(roots) if isinstance(leaf, torch.Tensor)]
        if not session.is_open:
            if torch.device("cpu") in devices:  # there is a GPU, but this trains on the CPU
                session.open(torch.device("cpu"))
        elif devices and (ours := session.memory.registry.device) not in devices and not self._warned:
            self._warned = True
            warnings.warn(
                f"teraio offloads {ours}, the first device that was used, but this loss is on {devices[0]}. "
                "Choose the device with CUDA_VISIBLE_DEVICES.",
                stacklevel=2,
            )
        return True

    def _update_scale(self, original: Original, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.is_enabled() and self._is_outermost():
            self.finder.after_scaler_update()
        return original(scaler, *args, **kwargs)

    def _build_ddp(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        module, session = args[1] if len(args) > 1 else kwargs.get("module"), self._session
        if not (session.is_open and isinstance(module, Module) and torch.distributed.is_initialized()):
            return original(*args, **kwargs)
        self.finder.register(module)
        ranks = torch.distributed.get_world_size(kwargs.get("process_group"))
        with fitting_buckets(session.memory.budget, module, ranks, kwargs, warnings.warn):
            return original(*args, **kwargs)


# torch.compile goes on working in the user's modules below the guards, but must leave our own code alone.
never_compile(Hooks._forward, Hooks._backward, nor_callees=False)
never_compile(Hooks._starts_forward, Hooks._starts_backward, Hooks._update_scale)
never_compile(Hooks._before_backward, StepFinder.after_backward)
