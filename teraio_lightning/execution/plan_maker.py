"""Calls the planner with what this machine offers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planning.lifetimes import Lifetimes
from teraio_lightning.planning.plan import Machine, Plan
from teraio_lightning.planning.planner import make_plan
from teraio_lightning.planning.trace import Trace
from teraio_lightning.storage.host import measure_host_link
from teraio_lightning.units import MIB, round_up

_PLANNED_HOST_SHARE = 0.95  # the arena fragments
_PLANNER_MEMORY = 256 * MIB
_SAME_MEMORY = 0.05


class PlanMaker:
    """Owns the measurement of the host link, and the room that planning needs."""

    def __init__(self, memory: MemoryManager, log: Callable[[str], object], *, recompute: bool) -> None:
        self._memory, self._budget, self._log, self._recompute = memory, memory.budget, log, recompute
        self.rates: dict[
            str, float
        ] = {}  # what training has shown links to reach, by their fields in `Machine`

    def plan(self, trace: Trace, training: bool = True) -> Plan:
        memory, limit = self._memory, self._budget.limit
        if Lifetimes(trace).plain.peak_demand <= limit:
            # A model that fits must cause no traffic, not even to measure a drive.
            return make_plan(trace, Machine(limit, 1.0, 1.0))
        machine = self._machine()
        self._log(f"planning {len(trace.ops):,} operators")
        if memory.device.reads_host:  # the planner works in the memory that the budget is for
            memory.try_to_make_room(min(self._budget.total // 4, _PLANNER_MEMORY))
            if memory.device.cache:
                memory.device.cache.shrink_to(0)
            memory.device.trim()
        memory.defragment()
        return make_plan(trace, machine, recompute=self._recompute and training)

    def still_suits(self, plan: Plan) -> bool:
        """Whether a stored plan is what planning would give now."""
        if not plan.moves and not plan.recipes:
            return plan.prediction.demand <= self._budget.limit
        now, then = self._machine(), plan.machine
        return (
            0 <= now.memory - then.memory <= now.memory * _SAME_MEMORY
            and abs(now.host_memory - then.host_memory) <= now.host_memory * _SAME_MEMORY
            and (now.ssd_read, now.ssd_write) == (then.ssd_read, then.ssd_write)
            and (self._recompute or not plan.recipes)
            and not plan.delays
        )

    def _machine(self) -> Machine:
        store = self._memory.store
        host = int(store.host.capacity * _PLANNED_HOST_SHARE)
        link = self._host_link if host else 1.0
        return replace(Machine(self._budget.limit, *store.share_of_speed(), host, link), **self.rates)  # type: ignore[arg-type]

    @cached_property
    def _host_link(self) -> float:
        memory = self._memory
        size = min(memory.device.chunk_size, round_up(self._budget.slice_size, MIB))
        memory.try_to_make_room(size)
        memory.before_allocation(size)
        return memory.retrying(partial(measure_host_link, memory.device, size), "Measuring the link")
