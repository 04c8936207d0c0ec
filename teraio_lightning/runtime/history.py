"""The last measured steps of one kind, and how they compare with their plan's prediction."""

from __future__ import annotations

from collections import deque
from math import inf

from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import Plan

_STEPS = 3  # running, all of which must be slow
_TOLERANCE = 1.1
_PATIENCE = 10.0  # seconds lost to stalls before planning again, which takes about as long; doubles each time


class History:
    """Owns the last steps under the present plan, and the time that they have lost against it."""

    _plan: Plan  # after `start`

    def __init__(self) -> None:
        self.last: Measurement | None = None  # also one that was recorded, or is not worth comparing
        self._steps: deque[Measurement] = deque(maxlen=_STEPS)
        self._lost, self._patience = 0.0, _PATIENCE
        self._has_begun = False  # the first step under a plan starts from another state, and is left out
        self._told: set[bool] = set()  # of steps that were slow, or were not
        self._seconds_kept: float | None = None  # of a step that kept regions, once that has been given up
        self._is_settled = False  # both ways have been measured

    def start(self, plan: Plan) -> None:
        self._plan, self._lost, self._told, self._has_begun, self.last = plan, 0.0, set(), False, None
        self._steps.clear()

    def add(self, step: Measurement) -> None:
        if self._has_begun:
            self._steps.append(step)
            self._lost += max(step.stall_seconds - self._plan.prediction.stall_seconds, 0)
        self._has_begun = True

    @property
    def steps(self) -> int:
        """Under the present plan, without its first, and up to a few."""
        return len(self._steps)

    @property
    def typical(self) -> Measurement | None:
        return self._median() if self._steps else self.last

    @property
    def may_tell_of_the_next(self) -> bool:
        """Whether the step that is about to run may be the one that `take_news` returns."""
        has_been_slow = bool(self._steps) and self._is_slow(self._steps[-1])
        return self._has_begun and (not self._told or (has_been_slow and True not in self._told))

    def take_news(self, *, is_last: bool) -> Measurement | None:
        """A typical step once a few have run or the run ends, and again if they turn slow."""
        is_due = len(self._steps) == _STEPS or (is_last and self._has_begun and not self._told)
        if not is_due or self._told & {True, slow := self._all_slow()}:
            return None
        self._told.add(slow)
        return self.typical

    def take_rates(self) -> dict[str, float] | None:
        """What slow links reach, if any are. None until planning again is worth its time."""
        if len(self._steps) < _STEPS or self._lost < self._patience:
            return None
        self._lost, self._patience = 0.0, 2 * self._patience
        step, expected = self._median(), self._plan.prediction
        stalls_explain_it = (
            step.stall_seconds - expected.stall_seconds > (step.seconds - expected.seconds) / 2
        )
        return step.slow_links(self._plan.machine) if self._all_slow() and stalls_explain_it else {}

    @property
    def compares(self) -> bool:
        """Whether the plan's steps are to be compared with those of the other way to treat checkpoints."""
        return bool(self._plan.kept or self._seconds_kept) and not self._is_settled

    def is_other_way_faster(self, growth: float, *, lengths_vary: bool) -> bool:
        """Keeping regions is given up once steps are slower than the script's own way is predicted to be.

        If that way then measures slower still, the prediction was at fault, and regions are kept for good.
        `growth` is that of the activations since the trace. Attention's time grows with its square.
        """
        if len(self._steps) < _STEPS or not self.compares:
            return False
        if self._seconds_kept:
            self._is_settled = True
            return all(step.seconds > self._seconds_kept * _TOLERANCE for step in self._steps)
        own, expected = self._plan.checkpointed_seconds or inf, self._plan.prediction

        def scale(step: Measurement) -> float:
            """The time that a step was busy tells how its length compares with the trace's."""
            busy = (step.seconds - step.stall_seconds) / (expected.seconds - expected.stall_seconds)
            return min(busy, growth**2) if lengths_vary else growth**2

        if all(step.seconds > own * scale(step) for step in self._steps):
            self._seconds_kept = self._median().seconds
        return bool(self._seconds_kept)

    def _is_slow(self, step: Measurement) -> bool:
        return step.seconds > self._plan.prediction.seconds * _TOLERANCE

    def _all_slow(self) -> bool:
        return all(map(self._is_slow, self._steps))

    def _median(self) -> Measurement:
        return sorted(self._steps, key=lambda step: step.seconds)[len(self._steps) // 2]
