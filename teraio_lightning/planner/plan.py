"""A frozen plan, the machine it is for, and what it is expected to achieve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from teraio_lightning.planner.trace import Kind

Tier = Literal["ssd", "host"]
UNMEASURED = 1.0  # the rate of a link that the job had no use for


@dataclass(frozen=True)
class Machine:
    """Sizes are bytes, and links bytes a second while only that direction is busy.

    The SSD's bytes cross the host link too. A link's duplex is the sum of the shares of their rates that its
    two directions reach together: 2 if they are independent, and 1 if they take turns, as on most drives.
    """

    memory: int
    ssd_read: float  # 0 if there is no drive
    ssd_write: float
    host_memory: int = 0
    host_link: float = UNMEASURED
    write_cap: float | None = None  # on the SSD's mean rate of writing
    ssd_duplex: float = 2.0
    host_duplex: float = 2.0
    sparing: float = 1.0  # a plan without steady writes is chosen if it takes at most this many times as long


class Move(NamedTuple):
    """One idle period spent in a tier."""

    tensor: int
    after: int  # it may leave once this operator has run
    fetch_at: int | None  # its read is issued before this operator; None if it dies unread
    until: int  # the operator that needs it, or the first after its death
    tier: Tier


class Recipe(NamedTuple):
    """One idle period spent nowhere: the tensor is dropped, and made again from its sources."""

    tensor: int
    after: int
    until: int
    ops: tuple[int, ...]  # the operators to run again
    sources: tuple[int, ...]


@dataclass(frozen=True)
class Prediction:
    """Per steady step."""

    seconds: float
    ideal_seconds: float  # with unlimited memory
    stall_seconds: float
    demand: int  # peak memory without a plan
    peak: int
    ssd_read: dict[Kind, int]
    ssd_written: dict[Kind, int]
    host_read: dict[Kind, int]
    host_written: dict[Kind, int]
    recomputed: int
    host_seconds: float = 0.0  # that the device waits for the host to start moves and recipes

    @property
    def share_of_ideal(self) -> float:
        return self.ideal_seconds / self.seconds if self.seconds else 1.0

    @property
    def recompute_seconds(self) -> float:
        return max(self.seconds - self.stall_seconds - self.host_seconds - self.ideal_seconds, 0)


@dataclass(frozen=True)
class Plan:
    """What leaves memory when, and for where."""

    machine: Machine
    moves: tuple[Move, ...]
    recipes: tuple[Recipe, ...]
    prediction: Prediction
    bound_seconds: float  # no plan for this trace and machine is faster
    uncapped_seconds: float | None = None  # of a step, if sparing the drive made a difference
    # The numbers of the regions that run only once. Moves and recipes are for the trace with those kept.
    kept: tuple[int, ...] = ()
    checkpointed_seconds: float | None = None  # of a step, if none of them were kept

    @property
    def best_share_of_ideal(self) -> float:
        return self.prediction.ideal_seconds / min(self.bound_seconds, self.prediction.seconds)
