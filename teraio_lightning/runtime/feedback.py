"""Compares planned steps with their prediction, and works out what the next plan should assume."""

from __future__ import annotations

from collections import deque
from math import inf

from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import Plan

_STEPS = 3  # running, all of which must be slow
_TOLERANCE = 1.1
_PATIENCE = 10.0  # seconds lost to stalls before planning again, which takes about as long; doubles each time


class Feedback:
    """Owns the last steps under the present plan, and the time that they have lost against it."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._steps: deque[Measurement] = deque(maxlen=_STEPS)
        self._lost, self._patience = 0.0, _PATIENCE
        self._told: set[bool] = set()  # of steps that were slow, or were not
        self._seconds_kept: float | None = None  # of a step that kept regions, once that has been given up
        self._is_settled = False  # both ways have been measured

    def note(self, plan: Plan, step: Measurement) -> Measurement | None:
        """Returns a typical step once a few have run, and again if they turn slow."""
        if plan is not self._plan:  # the first step under a plan starts from another state
            self._plan, self._lost, self._told = plan, 0.0, set()
            self._steps.clear()
            return None
        self._steps.append(step)
        self._lost += max(step.stall_seconds - plan.prediction.stall_seconds, 0)
        if len(self._steps) < _STEPS or self._told & {True, slow := self._all_slow()}:
            return None
        self._told.add(slow)
        return self._typical()

    def may_tell_of_the_next(self, plan: Plan) -> bool:
        """Whether the step that is about to run under that plan may be the one that `note` returns."""
        has_been_slow = bool(self._steps) and _is_slow(plan, self._steps[-1])
        return plan is self._plan and (not self._told or (has_been_slow and True not in self._told))

    @property
    def steps(self) -> int:
        """Under the present plan, without its first, and up to a few."""
        return len(self._steps)

    def untold(self) -> Measurement | None:
        """For a run that ends before that."""
        return self._typical() if self._steps and not self._told else None

    def take_rates(self) -> dict[str, float] | None:
        """What slow links reach, if any are. None until planning again is worth its time."""
        if len(self._steps) < _STEPS or self._lost < self._patience:
            return None
        assert self._plan is not None
        self._lost, self._patience = 0.0, 2 * self._patience
        return _slow_links(self._plan, self._typical()) if self._all_slow() else {}

    def compares(self, plan: Plan) -> bool:
        """Whether the plan's steps are to be compared with those of the other way to treat checkpoints."""
        return bool(plan.kept or self._seconds_kept) and not self._is_settled

    def is_other_way_faster(self, growth: float, *, lengths_vary: bool) -> bool:
        """Keeping regions is given up once steps are slower than the script's own way is predicted to be.

        If that way then measures slower still, the prediction was at fault, and regions are kept for good.
        `growth` is that of the activations since the trace. Attention's time grows with its square.
        """
        if not (plan := self._plan) or len(self._steps) < _STEPS or not self.compares(plan):
            return False
        if self._seconds_kept:
            self._is_settled = True
            return all(step.seconds > self._seconds_kept * _TOLERANCE for step in self._steps)
        own, expected = plan.checkpointed_seconds or inf, plan.prediction

        def scale(step: Measurement) -> float:
            """The time that a step was busy tells how its length compares with the trace's."""
            busy = (step.seconds - step.stall_seconds) / (expected.seconds - expected.stall_seconds)
            return min(busy, growth**2) if lengths_vary else growth**2

        if all(step.seconds > own * scale(step) for step in self._steps):
            self._seconds_kept = self._typical().seconds
        return bool(self._seconds_kept)

    def _all_slow(self) -> bool:
        return all(self._plan and _is_slow(self._plan, step) for step in self._steps)

    def _typical(self) -> Measurement:
        return sorted(self._steps, key=lambda step: step.seconds)[len(self._steps) // 2]


def _is_slow(plan: Plan, step: Measurement) -> bool:
    return step.seconds > plan.prediction.seconds * _TOLERANCE


def _slow_links(plan: Plan, step: Measurement) -> dict[str, float]:
    """Only where stalls explain most of the delay."""
    expected = plan.prediction
    stalls_more = step.stall_seconds - expected.stall_seconds > (step.seconds - expected.seconds) / 2
    return step.slow_links(plan.machine) if stalls_more else {}
