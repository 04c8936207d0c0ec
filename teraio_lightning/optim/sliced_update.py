"""Steps an optimizer slice by slice, so that its state passes through memory once, not per operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, partialmethod
from typing import Any

import torch
from torch import optim

from teraio_lightning.dispatch.runner import OperatorRunner
from teraio_lightning.operators.splitting import runs_within
from teraio_lightning.optim.early_update import EarlyUpdate
from teraio_lightning.torch_private import parts_of, run_hook_first, takes_step_hooks

# Their update of one parameter depends on no other. Others may couple parameters, as LBFGS does.
_PER_PARAMETER = (
    *(optim.ASGD, optim.SGD, optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.AdamW),
    *(optim.Adamax, optim.Muon, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SparseAdam),
)
_LIBRARIES = ("torch", "typing_extensions", "warnings", "_py_warnings")  # the others supply `deprecated`
_TENSORS_A_PARAMETER = 5  # itself, its gradient, two moments and a temporary


@contextmanager
def sliced_update(
    runner: OperatorRunner,
    early: EarlyUpdate,
    optimizer: optim.Optimizer,
    label_state: Callable[[], None],
    *,
    may_start_early: bool,
) -> Iterator[None]:
    """While `step` updates, and for nobody else's hook or closure, `param_groups` lists small slices."""
    whole: list[list[dict[str, Any]]] = []
    sliceable = _runs_only_pytorchs_code(optimizer)

    def begin() -> None:
        runner.step.updating = True
        if runner.step.recorders:
            label_state()  # names the gradients, which the step's end may no longer see
        if not whole and sliceable:
            remaining = early.finish(optimizer, _slices(runner, optimizer))
            whole.append(optimizer.param_groups)
            optimizer.param_groups = remaining

    def end(*_: Any) -> None:
        if whole:
            optimizer.param_groups = whole.pop()
        early.discard()
        runner.step.updating = False

    def before_step(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            begin()
            return None

        def then_begin() -> Any:
            end()
            with starting_early(runner, early, optimizer) if may_start_early else nullcontext():
                loss = closure()
            begin()
            return loss

        return (
            ((args[0], then_begin, *args[2:]), kwargs)
            if len(args) > 1
            else (args, kwargs | {"closure": then_begin})
        )

    if not takes_step_hooks(optimizer):  # a wrapper that is an optimizer in name only
        yield
        return
    with optimizer.register_step_pre_hook(before_step), optimizer.register_step_post_hook(end) as after_step:
        run_hook_first(after_step)
        try:
            yield
        finally:
            end()


def starting_early(
    runner: OperatorRunner, early: EarlyUpdate, optimizer: optim.Optimizer
) -> AbstractContextManager[None]:
    """Surrounds the backward pass that `optimizer.step` is expected to follow."""
    if not _runs_only_pytorchs_code(optimizer):
        return nullcontext()
    return early.during_backward(optimizer, partial(_slices, runner, optimizer))


def _runs_only_pytorchs_code(optimizer: optim.Optimizer) -> bool:
    """Anyone else's code inside `step` would see the slices, and be called once for each."""
    base = next((kind for kind in type(optimizer).__mro__ if kind in _PER_PARAMETER), None)
    if base is None or any(type(group) is not dict for group in optimizer.param_groups):
        return False
    private = (name for name in dir(base) if name.startswith("_") and not name.startswith("__"))
    names = (*private, "param_groups", "state", "__getattribute__", "__setattr__")
    members = [type(optimizer).step, *(inspect.getattr_static(optimizer, name, None) for name in names)]
    return all(map(_is_pytorchs, members))


def _is_pytorchs(member: Any) -> bool:
    """True also of plain data. Wrappers copy a function's `__module__`, but not its globals."""
    member = getattr(member, "__func__", member)
    if not inspect.isfunction(member):
        return not isinstance(member, (property, partial, partialmethod))
    ours = member.__globals__["__name__"].partition(".")[0] in _LIBRARIES
    return ours and _is_pytorchs(getattr(member, "__wrapped__", None))


def _slices(runner: OperatorRunner, optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    slices = []
    for group in optimizer.param_groups:
        parameters: list[torch.Tensor] = group["params"]
        sizes = [sum(part.nbytes for part in parts_of(p)) * _TENSORS_A_PARAMETER for p in parameters]
        runs = runs_within(sizes, runner.memory.budget.slice_size)
        slices += [group | {"params": parameters[run]} for run in runs]
    return slices
