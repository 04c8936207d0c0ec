"""What one step does. Steps repeat, so positions of `len(ops)` and more lie in the next one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["weights", "gradients", "optimizer state", "activations"]
KINDS: tuple[Kind, ...] = ("weights", "gradients", "optimizer state", "activations")
WORKSPACE = "workspace"  # the name of a tensor that stands for what one kernel allocates and frees again
LAUNCH_QUEUE = 1024  # kernels that the host can be ahead of a GPU
# The gate slows down with the host as the user's code does, so its costs are counted in launches.
_LAUNCHES_A_MOVE, _LAUNCHES_A_REPLAY = 2, 1.5


class Op(NamedTuple):
    """One call of an operator."""

    name: str
    seconds: float
    inputs: tuple[int, ...]  # indices into `Trace.tensors`, in argument order
    outputs: tuple[int, ...]  # the tensors it allocates
    writes: tuple[int, ...] = ()  # the inputs it may change
    replayable: bool = False  # running it again gives the same bits and has no other effect
    updates: bool = False  # part of the optimizer's update


class TensorRecord(NamedTuple):
    """One storage, with all its views."""

    size: int
    kind: Kind
    name: str
    movable: bool
    born: int | None = None  # the operator that allocates it; None if it outlasts every step
    dies: int | None = None  # the last operator during which it is allocated


class Region(NamedTuple):
    """One call of a checkpointed function, whose second pass could be left out without changing a bit."""

    number: int  # which of its batch's calls it is
    start: int  # this and the next are the operators of its second pass
    stop: int
    twins: tuple[tuple[int, int], ...]  # each tensor that this gives to backward, and the first pass's like


@dataclass(frozen=True)
class Trace:
    """The operators of one step, and the storages that they use."""

    ops: tuple[Op, ...]
    tensors: tuple[TensorRecord, ...]
    batch_starts: tuple[int, ...] = (0,)
    host_seconds: float = 0.0  # that the host takes to launch the step on a GPU, which it runs ahead of
    launch_seconds: float = 0.0  # of that, for a typical operator
    regions: tuple[Region, ...] = ()  # in the order of their second passes
    host_shares: tuple[float, ...] = ()  # each operator's part in `host_seconds`, in any unit; alike if empty

    @property
    def launches(self) -> list[float]:
        """The host's seconds for each operator."""
        shares = self.host_shares or (1.0,) * len(self.ops)
        unit = self.host_seconds / sum(shares)
        return [share * unit for share in shares]

    @property
    def move_seconds(self) -> float:
        """The host's time to evict one storage and to fetch it again."""
        return self.launch_seconds * _LAUNCHES_A_MOVE

    @property
    def replay_seconds(self) -> float:
        """The host's time to note one operator of a recipe and to run it again."""
        return self.launch_seconds * _LAUNCHES_A_REPLAY

    @property
    def seconds(self) -> float:
        return sum(op.seconds for op in self.ops)

    @property
    def ideal_seconds(self) -> float:
        """Without the second passes of its regions."""
        return self.seconds - sum(map(self.second_pass_seconds, self.regions))

    def second_pass_seconds(self, region: Region) -> float:
        return sum(op.seconds for op in self.ops[region.start : region.stop])
