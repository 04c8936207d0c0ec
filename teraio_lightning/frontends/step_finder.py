"""Works out where batches and steps begin and end, in code that has no Trainer to say so.

A batch lasts from one forward pass until the first one after a backward pass, so it includes the update.
A step ends when the tensors that got gradients have been updated, wherever the script keeps them.
A wrong guess costs speed, never correctness.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from math import inf
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from teraio_lightning.session import Session
from teraio_lightning.torch_private import tree_leaves, version_of

_RETIRED = 16  # updates by others, after which a step no longer waits for an optimizer
# Calls of one module with no backward pass, without and with gradients, that show a batch to be evaluation.
_MOST_CALLS = (4, 4096)
_UNRECORDED_CALLS = 2  # of a module that is not trained, since an encoder may run only once or twice
_MOST_INNER_PASSES = 8  # that make a graph, before a loop that has had no other counts as one of torch.func
_WATCHED_WEIGHTS = 16  # of each backward pass. An update changes them all, so a few are enough to show it


class StepFinder:
    """Owns the evidence about the training loop. Of modules' calls, it is told only the outermost."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.on_first_use: Callable[[], object] | None = None  # of any model
        self._registered: WeakSet[Module] = WeakSet()
        self._trained: WeakSet[Module] = WeakSet()  # called with gradients on, before a backward pass
        self._evaluated: WeakSet[Module] = WeakSet()  # called many times in a batch that had none
        self._optimizers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # others' updates since
        self._graph_passes: int | None = 0  # backward passes that made a graph, until one did not
        self._has_trained = self._is_marked = False
        # Of the running step
        self._stepped: WeakSet[Optimizer] = WeakSet()
        # Of the running batch
        self._calls: Counter[int] = Counter()  # of each module
        self._differentiated: WeakSet[Module] = WeakSet()  # called with gradients on
        self._weights: list[tuple[weakref.ref[Tensor], object]] = []  # as they were before backward
        self._has_backward = self._is_skipped = False

    def register(self, module: Module) -> None:
        if module not in self._registered:
            self._registered.update(module.modules())
            self._session.register(module)

    def before_forward(self, module: Module, batch: Any) -> None:
        self.register(module)
        self.note_use()
        steps, grad = self._session.steps, torch.is_grad_enabled()
        if self._has_backward:
            self._end_training()
        if steps.is_training and self._calls[id(module)] >= _MOST_CALLS[grad]:
            self._evaluated.add(module)
            self._end_training(ends_step=True, typical=False)
        # Other passes without gradients, as in distillation, belong to the training batch that they start.
        is_known = module in self._trained or module in self._evaluated
        evaluates = not grad and (is_known or steps.is_evaluating or not self._has_trained)
        if steps.is_training:
            pass
        elif not evaluates:
            self._start_training(batch, module)
        elif not steps.is_evaluating or self._calls[id(module)]:
            self._end_evaluation()
            wait = 0 if is_known else _UNRECORDED_CALLS
            self._session.start_evaluation(batch, id(module), type(module).__name__, wait)
        self._calls[id(module)] += 1
        if grad:
            self._differentiated.add(module)

    def before_backward(self, roots: Any) -> None:
        """Also for a nested pass, on autograd's thread. Hooks may update weights before the pass is over."""
        if not (self._optimizers or self._is_marked) and self._session.steps.is_training:
            leaves = _leaves_under(tree_leaves(roots))
            sample = leaves[:: -(-len(leaves) // _WATCHED_WEIGHTS) or 1]
            self._weights += [(weakref.ref(leaf), self._state_of(leaf)) for leaf in sample]

    def after_backward(self, *, creates_graph: bool) -> None:
        """A pass that creates a graph is as a rule followed by another, but `torch.func` makes only those."""
        is_training = self._session.steps.is_training
        self._graph_passes = (
            self._graph_passes + 1 if creates_graph and self._graph_passes is not None else None
        )
        self._trained |= self._differentiated
        if creates_graph:
            if (self._graph_passes or 0) > (0 if self._optimizers else _MOST_INNER_PASSES):
                self._has_backward, self._weights = is_training, []
        elif self._trained:
            self._has_backward = is_training
        else:  # no module marks where a batch starts
            self._weights = []
            self._end_training()
            self._start_training(())

    def after_update(self, optimizer: Optimizer) -> None:
        waits = {other: n + 1 for other, n in self._optimizers.items() if n + 1 < _RETIRED}
        self._optimizers = WeakKeyDictionary(waits | {optimizer: 0})
        self._stepped.add(optimizer)
        self._has_backward |= self._session.steps.is_training and bool(self._graph_passes)

    def after_scaler_update(self) -> None:
        self._is_skipped = self._session.is_open and self._session.steps.is_training and not self._stepped

    def mark_step(self) -> None:
        self._is_marked = True
        self._end_training(ends_step=True)
        if not self._trained:
            self._start_training(())

    def finish(self) -> None:
        """The last batch has lasted until now, through whatever the script has done after training."""
        self._end_evaluation()
        if self._has_backward:
            self._end_training(is_last=True)

    def note_use(self) -> None:
        on_first_use, self.on_first_use = self.on_first_use, None
        if on_first_use:
            on_first_use()

    def _start_training(self, batch: Any, module: Module | None = None) -> None:
        """A stored plan is known by this module alone, since a restart may skip the encoders before it."""
        self.note_use()
        self._end_evaluation()
        self._has_trained = True
        self._session.start_batch(batch, module)

    def _end_training(
        self, *, ends_step: bool | None = None, typical: bool = True, is_last: bool = False
    ) -> None:
        if not (steps := self._session.steps).is_training:
            return
        ends_step = self._is_step_over() if ends_step is None else ends_step
        typical = typical and not self._is_skipped
        shortest = steps.window if typical else inf  # an epoch may end on a short step
        self._has_backward = self._is_skipped = False
        self._calls, self._differentiated, self._weights = Counter(), WeakSet(), []
        if ends_step:
            steps.window = steps.index + 1 if typical else steps.window
            self._stepped.clear()
        # The first step may lack a teacher's pass, and may create state that belongs to no optimizer.
        may_freeze = False if is_last or not steps.count else None
        steps.end_batch(ends_step=ends_step, shortest=shortest, may_freeze=may_freeze, is_timed=not is_last)

    def _end_evaluation(self) -> None:
        if self._session.steps.is_evaluating:
            self._calls.clear()
            self._session.end_evaluation()

    def _is_step_over(self) -> bool:
        if self._is_marked:
            return False
        if self._optimizers or self._is_skipped:
            return self._is_skipped or all(optimizer in self._stepped for optimizer in self._optimizers)
        # Inputs may get gradients too, and then die. If nothing is left, the update has made new weights.
        alive = [
            (weight, before) for reference, before in self._weights if (weight := reference()) is not None
        ]
        return not alive or any(self._state_of(weight) != before for weight, before in alive)

    def _state_of(self, weight: Tensor) -> object:
        """A hand-written update changes this, even through `.data`."""
        memory = self._session.memory
        records = memory.exclusively(memory.registry.gather, weight)
        return version_of(weight), [(record, record.version) for record in records]


def _leaves_under(roots: Iterable[object]) -> list[Tensor]:
    """The tensors for which a backward pass from these computes gradients."""
    nodes = [root.grad_fn for root in roots if isinstance(root, Tensor) and root.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return [node.variable for node in nodes if hasattr(node, "variable")]
