"""Calls the planner with what this machine offers."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

from teraio_lightning.backends.host import measure_host_link
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.memory.budget import SLICE
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Machine, Plan
from teraio_lightning.planner.planner import make_plan
from teraio_lightning.planner.trace import Trace
from teraio_lightning.units import MIB, round_up

_PLANNED_HOST_SHARE = 0.95  # the arena fragments
_PLANNER_MEMORY = 256 * MIB


class PlanMaker:
    """Owns the measurement of the host link, and the room that planning needs."""

    def __init__(self, memory: MemoryManager, log: Callable[[str], object], config: TeraIOConfig) -> None:
        self._memory, self._budget, self._log = memory, memory.budget, log
        self._recompute, self._write_cap = config.recompute, config.write_cap
        # What training has shown links to reach, by their fields in `Machine`.
        self.rates: dict[str, float] = {}

    def plan(self, trace: Trace, reason: str, *, training: bool = True) -> Plan:
        """`reason` follows "planning" in the log."""
        memory, limit = self._memory, self._budget.limit
        demand = Lifetimes(trace).plain.peak_demand
        if demand <= limit:
            # A model that fits must cause no traffic, not even to measure a drive.
            return make_plan(trace, Machine(limit, 1.0, 1.0))
        machine = self._machine(demand)
        self._log(f"planning {reason} ({len(trace.ops):,} operators)")
        if memory.device.reads_host:  # the planner works in the memory that the budget is for
            memory.try_to_make_room(min(self._budget.total // 4, _PLANNER_MEMORY))
            self._budget.limit_cache(0)
            memory.device.trim()
        memory.defragment()
        start, plan = time.perf_counter(), make_plan(trace, machine, recompute=self._recompute and training)
        share = plan.prediction.share_of_ideal
        self._log(f"planned in {time.perf_counter() - start:.1f} s, for {share:.0%} of ideal speed")
        return plan

    def _machine(self, demand: int) -> Machine:
        store = self._memory.store
        host = int(store.host.capacity * _PLANNED_HOST_SHARE)
        link = self._host_link if host else 1.0
        read, write = store.share_of_speed(volume=demand - self._budget.limit - host)
        machine = Machine(self._budget.limit, read, write, host, link, self._write_cap)
        return replace(machine, **self.rates)  # type: ignore[arg-type]

    @cached_property
    def _host_link(self) -> float:
        memory = self._memory
        size = min(memory.device.chunk_size, round_up(int(self._budget.total * SLICE) + 1, MIB))
        memory.try_to_make_room(size)
        memory.before_allocation(size)
        return memory.retrying(partial(measure_host_link, memory.device, size), "Measuring the link")
