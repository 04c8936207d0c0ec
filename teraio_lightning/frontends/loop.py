"""Works out where batches and steps begin and end, from forward passes, backward passes and updates.

A batch lasts from one forward pass until the first one after a backward pass, so it includes the update.
A wrong guess costs speed, never correctness.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.nn import Module
from torch.optim import Optimizer

from teraio_lightning.session import Session
from teraio_lightning.torch_private import version_of

_RETIRED = 16  # updates by others, after which a step no longer waits for an optimizer
# Calls of one module with no backward pass, without and with gradients, that show a batch to be evaluation.
_MOST_CALLS = (4, 4096)
_MOST_INNER_PASSES = 8  # that make a graph, before a loop that has had no other counts as one of torch.func
_NEVER = 1 << 30


class Loop:
    """Owns what has been seen of the training loop. It is told only of outermost calls."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.on_first_use: Callable[[], object] | None = None  # of any model
        self.on_step: Callable[[], object] = tuple  # called after each training step
        self._registered: WeakSet[Module] = WeakSet()
        self._trained: WeakSet[Module] = WeakSet()  # called with gradients on
        self._evaluated: WeakSet[Module] = WeakSet()
        self._optimizers: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()  # others' updates since
        self._stepped: WeakSet[Optimizer] = WeakSet()  # in this step
        self._calls: Counter[int] = Counter()  # of each module, in this batch
        self._training = self._evaluating = self._after_backward = self._skipped = self._marked = False
        self._graph_passes: int | None = 0  # backward passes that made a graph, until one did not
        self._weights: list[object] = []  # as the backward pass left them
        self._batches, self._window = 0, 1  # of this step so far, and of the last

    def register(self, module: Module) -> None:
        if module not in self._registered:
            self._registered.update(module.modules())
            self._session.register(module)

    def before_forward(self, module: Module, batch: Any) -> None:
        self.register(module)
        grad = torch.is_grad_enabled()
        if self._after_backward:
            self._end_training()
        if grad and next((p for p in module.parameters() if p.requires_grad), None) is not None:
            self._trained.add(module)
        if self._training and self._calls[id(module)] >= _MOST_CALLS[grad]:
            self._evaluated.add(module)
            self._end_training(ends_step=True, typical=False)
        # A teacher's pass, which has no gradients either, belongs to the training batch that it starts.
        evaluates = not grad and (self._evaluating or module in self._trained or module in self._evaluated)
        if self._training:
            pass
        elif not evaluates:
            self._start_training(batch)
        elif not self._evaluating or self._calls[id(module)]:
            self._end_evaluation()
            self._evaluating = True
            self._session.start_evaluation(batch, id(module))
        self._calls[id(module)] += 1

    def after_backward(self, *, creates_graph: bool) -> None:
        """A pass that creates a graph is as a rule followed by another, but `torch.func` makes only those."""
        self._graph_passes = (
            self._graph_passes + 1 if creates_graph and self._graph_passes is not None else None
        )
        if creates_graph:
            if (self._graph_passes or 0) > (0 if self._optimizers else _MOST_INNER_PASSES):
                self._after_backward, self._weights = self._training, []
        elif self._trained:
            self._after_backward = self._training
            self._weights = [] if self._optimizers else self._versions_of_weights()
        else:  # no module marks where a batch starts
            self._end_training()
            self._start_training(())

    def after_update(self, optimizer: Optimizer) -> None:
        waits = {other: n + 1 for other, n in self._optimizers.items() if n + 1 < _RETIRED}
        self._optimizers = WeakKeyDictionary(waits | {optimizer: 0})
        self._stepped.add(optimizer)
        self._after_backward |= self._training and bool(self._graph_passes)

    def after_scaler_update(self) -> None:
        self._skipped = self._training and not self._stepped

    def mark_step(self) -> None:
        self._marked = True
        self._end_training(ends_step=True)
        if not self._trained:
            self._start_training(())

    def finish(self) -> None:
        self._end_evaluation()
        if self._after_backward:
            self._end_training(may_freeze=False)

    def _start_training(self, batch: Any) -> None:
        if self.on_first_use:
            self.on_first_use()
            self.on_first_use = None
        self._end_evaluation()
        self._training = True
        trace = self._session.stats.trace
        if trace and not self._session.stats.steps:  # a stored one
            self._window = len(trace.batch_starts)
        self._session.start_microbatch(batch, window=self._window)

    def _end_training(
        self, *, ends_step: bool | None = None, typical: bool = True, may_freeze: bool | None = None
    ) -> None:
        if not self._training:
            return
        ends_step = self._is_step_over() if ends_step is None else ends_step
        typical = typical and not self._skipped
        shortest = self._window if typical else _NEVER  # an epoch may end on a short step
        self._training = self._after_backward = self._skipped = False
        self._calls.clear()
        self._batches += 1
        if ends_step:
            self._batches, self._window = 0, self._batches if typical else self._window
            self._stepped.clear()
        self._session.end_microbatch(ends_step=ends_step, shortest=shortest, may_freeze=may_freeze)
        if ends_step:
            self.on_step()

    def _end_evaluation(self) -> None:
        if self._evaluating:
            self._evaluating = False
            self._calls.clear()
            self._session.end_evaluation()

    def _is_step_over(self) -> bool:
        if self._marked:
            return False
        if self._optimizers or self._skipped:
            return self._skipped or all(optimizer in self._stepped for optimizer in self._optimizers)
        return not self._weights or self._weights != self._versions_of_weights()

    def _versions_of_weights(self) -> list[object]:
        """A hand-written update changes one of these, even through `.data`."""
        memory = self._session.memory
        weights = (p for module in self._trained for p in module.parameters() if p.requires_grad)
        return memory.exclusively(
            lambda: [
                (version_of(weight), [(record, record.version) for record in memory.registry.gather(weight)])
                for weight in weights
            ]
        )
