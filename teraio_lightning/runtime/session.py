"""One run of offloading, from the first tracked tensor to the last one made whole again."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch

from teraio_lightning.config import Share, TeraIOConfig, resolve
from teraio_lightning.devices import Device
from teraio_lightning.devices.cpu import free_host_memory
from teraio_lightning.dispatch_state import watching_autocast
from teraio_lightning.errors import BudgetError, ConfigError
from teraio_lightning.planning.lifetimes import Lifetimes
from teraio_lightning.planning.plan import Machine, Plan
from teraio_lightning.planning.planner import make_plan
from teraio_lightning.planning.trace import Trace
from teraio_lightning.runtime.adoption import Named, adopt
from teraio_lightning.runtime.blocks import AWAY, Table
from teraio_lightning.runtime.engine import Engine
from teraio_lightning.runtime.guards import guarded
from teraio_lightning.runtime.meter import Meter
from teraio_lightning.runtime.optimizers import sliced_update
from teraio_lightning.runtime.parking import isolate_from_parent, park
from teraio_lightning.runtime.pilot import Pilot
from teraio_lightning.runtime.residency import Residency
from teraio_lightning.runtime.room import Room
from teraio_lightning.runtime.signals import Signals
from teraio_lightning.storage.host import measure_host_link
from teraio_lightning.storage.store import Store
from teraio_lightning.torch_private import (
    before_storages_die,
    visible_compiled_regions,
    visible_tensor_construction,
)
from teraio_lightning.units import MIB, format_size, round_up

_DEFAULT_HOST_SHARE = Share(0.5)
_PLANNED_HOST_SHARE = 0.95  # the arena fragments
_SUGGESTION_MARGIN = 1.1
_PLANNER_MEMORY = 256 * MIB


class Rank(NamedTuple):
    local: int = 0
    local_count: int = 1
    world_size: int = 1


class Session:
    """At most one is open in a process, because it patches PyTorch."""

    current: ClassVar[Session | None] = None

    def __init__(self, config: TeraIOConfig, device: Device, rank: Rank = Rank(), held: int = 0) -> None:  # noqa: B008
        """`held` is what the model already occupies, which counts as free for it."""
        self.config, self.device, self.rank = config, device, rank
        self.thread = threading.get_ident()
        self.state: Callable[[], Iterable[Named]] = tuple
        self.show_progress: Callable[[str], object] = str
        self.budget = resolve(config.memory_budget, device.free_memory(rank.local_count) + held)
        default_host = 0 if device.reads_host else _DEFAULT_HOST_SHARE
        host_memory = default_host if config.host_memory is None else config.host_memory
        free_host = free_host_memory() // rank.local_count
        self.store = Store(
            device,
            config.directories(rank.local),
            host_memory=resolve(host_memory, free_host),
            bandwidth=config.ssd_bandwidth,
            backend=config.backend,
            checksums=config.checksums,
            on_calibration=lambda directory: self.show_progress(f"measuring the drive under {directory}"),
        )
        if self.store.host.capacity > free_host:
            warnings.warn(
                f"host_memory is {format_size(self.store.host.capacity)}, but this rank has only "
                f"{format_size(free_host)} of free RAM. If the tier fills, the kernel ends the job.",
                stacklevel=2,
            )
        device.start(self.budget)
        table = Table(device.torch_device, config.min_tensor_size)
        self.room = Room(Residency(table, self.store), self.budget)
        self.engine = Engine(self.room)
        self.engine.may_defer = config.defer_update
        self.pilot = Pilot(
            self.engine,
            self.plan_for,
            self.adopt,
            recompute=config.recompute,
            distributed=rank.world_size > 1,
        )
        self.meter = Meter(self.engine)
        self.signals = Signals(self.engine)
        self._interception = ExitStack()

    def open(self) -> None:
        self.room.check_device()
        self._interception.enter_context(visible_compiled_regions())
        self._interception.enter_context(watching_autocast())
        self._interception.enter_context(guarded(self.engine))
        if self.device.caches_memory:
            self._interception.enter_context(visible_tensor_construction())
            self.room.residency.on_offloading = self.room.start_compacting
        else:
            self.room.residency.on_offloading = self._keep_spares
        self._interception.enter_context(self.engine)
        Session.current = self

    def _keep_spares(self) -> None:
        self.room.spares.wanted = True
        finalizer = before_storages_die(self.engine.before_death, self.engine.table.min_size)
        self._interception.enter_context(finalizer)

    def close(self, move_to_cpu: Callable[[bool], None] = lambda fits: None) -> None:
        try:
            park(self.engine, move_to_cpu)
        finally:
            Session.current, self.state = None, tuple
            self.engine.passive = True  # a graph built earlier may still carry the mode
            self._interception.close()
            self.signals.restore()
            self.device.stop()
            self.store.close()

    def adopt(self) -> None:
        adopt(self.engine, self.state())

    def optimizer_step(
        self, optimizer: torch.optim.Optimizer, *, automatic: bool
    ) -> AbstractContextManager[None]:
        return sliced_update(
            self.engine, optimizer, self.adopt, may_start_early=automatic and self.rank.world_size == 1
        )

    def plan_for(self, trace: Trace, recompute: bool) -> Plan:
        fits = Lifetimes(trace).plain.peak_demand <= self.room.limit
        # A model that fits must cause no traffic, not even to measure a drive.
        machine = Machine(self.room.limit, 1.0, 1.0) if fits else self.machine()
        if not fits:
            self.show_progress(f"planning {len(trace.ops):,} operators")
            if self.device.reads_host:  # the planner works in the memory that the budget is for
                self.room.clear(min(self.budget // 4, _PLANNER_MEMORY))
            self.room.defragment()
        return make_plan(trace, machine, recompute=recompute)

    def machine(self) -> Machine:
        """What this rank can count on."""
        read = write = 0.0
        for file, speed in zip(self.store.files, self.store.speeds, strict=True):
            users = self._users_of(file.drive.directory)
            read, write = read + speed.read / users, write + speed.write / users
        cap = self.config.ssd_bandwidth or float("inf")
        host_memory = int(self.store.host.capacity * _PLANNED_HOST_SHARE)
        return Machine(
            self.room.limit,
            min(read, cap),
            min(write, cap),
            host_memory,
            self._host_link if host_memory else 1.0,
        )

    def check_budget(self) -> None:
        """Raises if an operator exceeded the budget. After a whole step, the advice covers all of them."""
        if not self.room.needed:
            return
        table = self.engine.table
        small = sum(block.size for block in table.blocks.values() if not block.movable)
        enough = round_up(int((self.room.needed + small) * _SUGGESTION_MARGIN), MIB)
        advice = f'Set memory_budget="{enough // MIB}MiB" or more'
        if small > self.budget / 4:
            advice += f", or lower min_tensor_size: {format_size(small)} is in tensors too small to move"
        if self.engine.compiled_overshoot:
            advice += ", or compile the model's blocks one by one: a compiled graph is one operator"
        needed, self.room.needed = self.room.needed, 0
        raise BudgetError(
            f"memory_budget is {format_size(self.budget)}, but one operator needs {format_size(needed)} "
            f"in memory at once. {advice}."
        )

    def check_space(self, state_bytes: int) -> None:
        """Raises if the drives cannot hold what `state_bytes` of lasting tensors will put on them."""
        drives = {os.fstat(file.drive.fd).st_dev: file.drive for file in self.store.files}.values()
        free = sum(drive.free_space() / self._users_of(drive.directory) for drive in drives)
        free += sum(file.drive.size for file in self.store.files)
        needed = state_bytes - self.budget - self.store.host.capacity
        if needed > free:
            raise ConfigError(
                f"Training needs at least {format_size(needed)} in {self.store.describe()}, where "
                f"{format_size(free)} is free. Free some space, or add a drive to offload_dirs."
            )

    def verify_copies(self) -> None:
        """Mappings bypass checksums, so before a checkpoint is read through them every copy is read once."""
        with self.engine.between_operators():
            table = self.engine.table
            for block in [block for block in table.blocks.values() if block.state == AWAY and block.label]:
                table.tick = block.tick = table.tick + 1
                self.room.prepare([block], 0)

    @cached_property
    def _host_link(self) -> float:
        size = min(self.device.chunk_size, round_up(self.engine.slice_size, MIB))
        self.room.make_if_possible(size)
        self.room.expect_allocation(size)
        try:
            return measure_host_link(self.device, size)
        except torch.OutOfMemoryError:
            return self.room.retry_with_less(
                partial(measure_host_link, self.device, size), "Measuring the link"
            )

    def _users_of(self, directory: Path) -> int:
        drive = _drive_of(directory)
        ranks = range(self.rank.local_count)
        return sum(_drive_of(other) == drive for rank in ranks for other in self.config.directories(rank))


def _drive_of(directory: Path) -> int:
    return next(path for path in (directory, *directory.parents) if path.exists()).stat().st_dev


def _before_fork() -> None:
    if Session.current and Session.current.engine.deferred.queue:
        Session.current.engine.finish_update()


def _after_fork() -> None:
    if Session.current:
        isolate_from_parent(Session.current.engine)
        Session.current = None


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
