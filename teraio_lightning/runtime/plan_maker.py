"""Calls the planner with what this machine offers."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from math import inf

import numpy as np

from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.host import measure_host_link
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.gate.library import allocating, run_postponed
from teraio_lightning.memory.budget import SLICE
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.parallel import describe_choice, exchange_seconds, seconds_the_other_way
from teraio_lightning.planner.plan import UNMEASURED, Machine, Plan
from teraio_lightning.planner.planner import make_plan, predicted_on
from teraio_lightning.planner.regions import plan_with_regions
from teraio_lightning.planner.trace import Trace
from teraio_lightning.planner.variations import counterparts, with_regions_kept
from teraio_lightning.units import MIB, round_up

_PLANNER_MEMORY = 256 * MIB
# Where lengths vary, a plan counts on this much of the host link. A longer batch moves more than the plan
# does, and a shorter one has less time for the same weights.
_SHARE_OF_LINK = 0.85
# Of the limit, which a plan leaves unused on a GPU, since recipes make the pool of small blocks grow.
_SMALL_BLOCKS = 0.01


class PlanMaker:
    """Owns the measurement of the host link, and the room that planning needs."""

    def __init__(
        self, memory: MemoryManager, log: Callable[[str], object], config: TeraIOConfig, sparing: float
    ) -> None:
        self._memory, self._budget, self._log, self._sparing = memory, memory.budget, log, sparing
        self._recompute, self._write_cap = config.recompute, config.write_cap
        self._overrides = config.override_checkpointing
        # What training has shown links to reach, by their fields in `Machine`.
        self.rates: dict[str, float] = {}
        self.lengths_vary = False

    def plan(self, trace: Trace, reason: str, *, training: bool = True, keeps: bool = False) -> Plan:
        """`reason` follows "planning" in the log. A plan that `keeps` may leave out second passes."""
        memory, limit = self._memory, self._budget.limit
        keeps = keeps and self._overrides and bool(trace.regions)
        planner = partial(
            plan_with_regions if keeps else make_plan, trace, recompute=self._recompute and training
        )
        most = with_regions_kept(trace, [region.number for region in trace.regions] * keeps)
        if Lifetimes(most).plain.peak_demand <= limit:
            # A model that fits must cause no traffic, not even to measure a link.
            return planner(Machine(limit, UNMEASURED, UNMEASURED, memory.store.host.usable))
        if training:
            sizes = np.sort([0, *(tensor.size for tensor in trace.tensors if tensor.movable)])
            self._budget.typical_size = int(sizes[np.searchsorted(sizes.cumsum(), sizes.sum() / 2)])
            memory.check_device()
        machine = self._machine(Lifetimes(trace).plain.peak_demand)
        # Steps with the other weights are likely to come, and get up to half of the tier.
        if memory.store.files:
            others = sum(trace.tensors[slot].size for slot in counterparts(trace))
            machine = replace(
                machine, host_memory=machine.host_memory - min(others, machine.host_memory // 2)
            )
        self._log(f"planning {reason} ({len(trace.ops):,} operators)")
        run_postponed()
        if memory.device.reads_host:  # the planner works in the memory that the budget is for
            memory.try_to_make_room(min(self._budget.total // 4, _PLANNER_MEMORY))
            self._budget.limit_cache(0)
            memory.device.trim()
        memory.defragment()
        start = time.perf_counter()
        if self.lengths_vary and machine.host_memory:
            plan = planner(replace(machine, host_link=machine.host_link * _SHARE_OF_LINK))
            plan = predicted_on(machine, with_regions_kept(trace, plan.kept), plan)
        else:
            plan = planner(machine)
        share = plan.prediction.share_of_ideal
        self._log(f"planned in {time.perf_counter() - start:.1f} s, for {share:.0%} of ideal speed")
        return plan

    def compare_with_sharding(self, trace: Trace, plan: Plan, ranks: int) -> str:
        """Or with DDP, if the trace is a sharded rank's."""
        sharded = any(op.name.startswith("fsdp.") for op in trace.ops)
        machine = replace(plan.machine, host_link=self._host_link.read)
        other = seconds_the_other_way(trace, machine, ranks, sharded=sharded, recompute=self._recompute)
        exchange = exchange_seconds(trace, ranks, machine.host_link, sharded=sharded)
        return describe_choice(ranks, plan.prediction.seconds + exchange, other, sharded=sharded)

    def _machine(self, demand: float = inf) -> Machine:
        """A job whose `demand` fits as it is written leaves the drive unmeasured, and unused."""
        store = self._memory.store
        memory = int(self._budget.limit * (1 - _SMALL_BLOCKS * bool(self._memory.device.allocator)))
        machine = Machine(memory, 0, 0, store.host.usable, UNMEASURED, self._write_cap, sparing=self._sparing)
        if store.files and demand <= memory:
            machine = replace(machine, ssd_read=UNMEASURED, ssd_write=UNMEASURED)
        elif store.files:
            drive = store.share_of_speed()
            machine = replace(machine, ssd_read=drive.read, ssd_write=drive.write, ssd_duplex=drive.duplex)
        if machine.host_memory:
            machine = replace(machine, host_link=self._host_link.read, host_duplex=self._host_link.duplex)
        return replace(machine, **self.rates)  # type: ignore[arg-type]

    @cached_property
    def _host_link(self) -> Speed:
        memory = self._memory
        size = min(memory.device.chunk_size, round_up(int(self._budget.total * SLICE) + 1, MIB))
        pinned = not memory.store.host.is_partly_unpinned
        return allocating(partial(measure_host_link, memory.device, size, pinned=pinned))
