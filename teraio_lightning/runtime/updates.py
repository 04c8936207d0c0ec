"""Watches every optimizer's `step`, and has PyTorch's own optimizers update slice by slice.

Their `foreach` forms run each operator over all parameters before the next, so the state would pass through
memory once for each operator. In slices it passes once.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from teraio_lightning.frames import while_running
from teraio_lightning.gate.library import has_device, is_watching, native
from teraio_lightning.memory.budget import slice_size
from teraio_lightning.runtime.splitting import runs_within
from teraio_lightning.torch_private import never_compile, parts_of

Group = dict[str, Any]

# Their update of one parameter depends on no other. Others may couple parameters, as LBFGS does.
_PER_PARAMETER = (
    *(optim.ASGD, optim.SGD, optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.AdamW),
    *(optim.Adamax, optim.Muon, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SparseAdam),
)
_LIBRARIES = ("torch", "typing_extensions", "warnings", "_py_warnings")  # the others supply `deprecated`
_TENSORS_A_PARAMETER = 5  # itself, its gradient, two moments and a temporary


class _SlicedGroups(list[Group]):
    """An optimizer's `param_groups`. Only PyTorch's `step` finds slices in it.

    Hooks, subclasses, signal handlers and other threads all see the real groups, so a checkpoint that any
    of them saves can be resumed, even if an exception has left this list in place.
    """

    def __init__(self, whole: list[Group], step: Any) -> None:
        super().__init__(whole)
        self.whole, self._code = whole, inspect.unwrap(step).__code__

    def __iter__(self) -> Iterator[Group]:
        return iter(_slices(self[:])) if sys._getframe(1).f_code is self._code else super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class Updates:
    """Knows whether an optimizer is changing its parameters now, and tells the session when one does."""

    def __init__(
        self, on_start: Callable[[optim.Optimizer], None], on_end: Callable[[optim.Optimizer], None]
    ):
        """`on_start` is called once the gradients are there, which with a closure is after that."""
        self._on_start, self._on_end = on_start, on_end
        self._in_step: Callable[[], bool] = bool
        self._outermost: int | None = None  # the id of the frame that calls the hooks of that `step`
        self._changing = False

    def is_updating(self) -> bool:
        return self._changing and self._in_step()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            yield

    def _before(self, optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not (is_watching() and has_device() and native.trains()):
            return None
        restore_groups(optimizer)
        if base := _sliceable_base(optimizer):
            optimizer.param_groups = _SlicedGroups(optimizer.param_groups, base.step)
        if self._in_step():  # a subclass that calls its base's `step`, or a wrapper around another optimizer
            return None
        # Hooks are not told of an exception, but the end of the frame that calls them shows it.
        self._outermost, self._in_step, self._changing = (
            id(sys._getframe(1)),
            while_running(sys._getframe(1)),
            False,
        )
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._start(optimizer)
            return None

        def then_start() -> Any:
            self._changing = False
            loss = closure()
            self._start(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], then_start, *args[2:]), kwargs
        return args, kwargs | {"closure": then_start}

    def _start(self, optimizer: optim.Optimizer) -> None:
        self._on_start(optimizer)
        self._changing = True

    def _after(self, optimizer: optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        restore_groups(optimizer)
        if self._outermost == id(sys._getframe(1)) and self._in_step():
            self._outermost, self._in_step, self._changing = None, bool, False
            self._on_end(optimizer)


def restore_groups(optimizer: optim.Optimizer) -> None:
    if isinstance(groups := vars(optimizer).get("param_groups"), _SlicedGroups):
        groups.whole[:] = groups[:]
        optimizer.param_groups = groups.whole


def _sliceable_base(optimizer: optim.Optimizer) -> type[optim.Optimizer] | None:
    """None if anyone else's code would receive the slices, and be called once for each."""
    base = next((kind for kind in type(optimizer).__mro__ if kind in _PER_PARAMETER), None)
    groups = vars(optimizer).get("param_groups")
    if (
        base is None
        or groups is None
        or type(groups) not in (list, _SlicedGroups)
        or any(type(group) is not dict for group in groups)
    ):
        return None
    private = (name for name in dir(base) if name.startswith("_") and not name.startswith("__"))
    names = (*private, "param_groups", "state", "__getattribute__", "__setattr__")
    members = [inspect.unwrap(base.step), *(inspect.getattr_static(optimizer, name, None) for name in names)]
    return base if all(map(_is_pytorchs, members)) else None


def _is_pytorchs(member: Any) -> bool:
    """True also of plain data. Wrappers copy a function's `__module__`, but not its globals."""
    member = getattr(member, "__func__", member)
    if not inspect.isfunction(member):
        return not isinstance(member, (property, partial, partialmethod))
    ours = member.__globals__["__name__"].partition(".")[0] in _LIBRARIES
    return ours and _is_pytorchs(getattr(member, "__wrapped__", None))


def _slices(groups: list[Group]) -> list[Group]:
    slices = []
    for group in groups:
        parameters: list[torch.Tensor] = group["params"]
        sizes = [sum(part.nbytes for part in parts_of(p)) * _TENSORS_A_PARAMETER for p in parameters]
        slices += [group | {"params": parameters[run]} for run in runs_within(sizes, slice_size())]
    return slices


never_compile(Updates._before, Updates._start, Updates._after)
