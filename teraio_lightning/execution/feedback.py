"""Compares planned steps with their prediction, and works out what the next plan should assume."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Plan
from teraio_lightning.units import format_size

_STEPS = 3  # running, all of which must be slow
_TOLERANCE = 1.1
_PATIENCE = 10.0  # seconds lost to stalls before planning again, which takes about as long; doubles each time
_RATES = {
    "SSD read": "ssd_read",
    "SSD write": "ssd_write",
    "host read": "host_link",
    "host write": "host_link",
}


class Finding(NamedTuple):
    """Why steps take longer than predicted."""

    text: str
    rates: dict[str, float]  # what the slow links reach, by their fields in `Machine`


class Feedback:
    """Owns the last steps under the present plan, and the time that they have lost against it."""

    def __init__(self) -> None:
        self._plan: Plan | None = None
        self._slow: deque[Measurement] = deque(maxlen=_STEPS)
        self._lost, self._patience = 0.0, _PATIENCE
        self.finding: Finding | None = None  # of the first slow steps under the present plan

    def note(self, plan: Plan, step: Measurement) -> Finding | None:
        """Returns a finding when it is new."""
        if plan is not self._plan:  # the first step under a plan starts from another state
            self._plan, self.finding, self._lost = plan, None, 0.0
            self._slow.clear()
        elif step.seconds <= plan.prediction.seconds * _TOLERANCE:
            self._slow.clear()
        else:
            self._slow.append(step)
            self._lost += max(step.stall_seconds - plan.prediction.stall_seconds, 0)
        if len(self._slow) < _STEPS:
            return None
        new = self.finding is None
        self.finding = _explain(plan, sorted(self._slow, key=lambda step: step.seconds)[_STEPS // 2])
        return self.finding if new else None

    def take_rates(self) -> dict[str, float]:
        """What slow links reach, once planning again with that is worth its time."""
        if len(self._slow) < _STEPS or self._lost < self._patience or self.finding is None:
            return {}
        self._lost, self._patience = 0.0, 2 * self._patience
        return self.finding.rates


def _explain(plan: Plan, step: Measurement) -> Finding:
    expected, causes, rates = plan.prediction, [], dict[str, float]()
    stalls_more = step.stall_seconds - expected.stall_seconds > (step.seconds - expected.seconds) / 2
    for link, field in _RATES.items() if stalls_more else ():
        rate, planned = step.rate(link), getattr(plan.machine, field)
        if rate and rate * _TOLERANCE < planned:
            rates[field] = min(rate, rates.get(field, rate))
            causes.append(f"{link}s run at {format_size(rate)}/s, not {format_size(planned)}/s")
    busy, planned_busy = step.seconds - step.stall_seconds, expected.seconds - expected.stall_seconds
    if busy > planned_busy * _TOLERANCE:
        causes.append(f"kernels and Python take {busy:.2f} s, not {planned_busy:.2f} s")
    if step.unplanned_fetches:
        causes.append(f"{step.unplanned_fetches} tensors were fetched outside the plan")
    if not causes:
        causes.append(f"stalls take {step.stall_seconds:.2f} s, not {expected.stall_seconds:.2f} s")
    text = f"measured {step.seconds:.2f} s a step, predicted {expected.seconds:.2f} s: {'; '.join(causes)}"
    return Finding(text, rates)
