"""Drops activations and makes them again by running their operators once more.

Only operators are replayed, never Python, and only while their inputs are unchanged: before anything
that a recipe relies on is written, every dropped tensor is brought back. Writes are followed only for
storages that can be offloaded, so a recipe keeps its own copy of any other.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from teraio_lightning.runtime.blocks import DROPPED, Block
from teraio_lightning.runtime.operators import Operator, describe
from teraio_lightning.runtime.room import Room
from teraio_lightning.torch_private import Storage, raw_kernels, storage_of, tree_leaves
from teraio_lightning.units import MIB

_LARGEST_COPIED_SOURCE = MIB

_Setting = tuple[Callable[[], Any], Callable[[Any], None]]  # reads it, writes it


def _attribute(owner: object, name: str) -> _Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


# Process-wide settings that change results, and that a model may set for its forward pass alone.
_SETTINGS: tuple[_Setting, ...] = (
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    _attribute(torch.backends.cuda.matmul, "fp32_precision"),
    _attribute(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(torch.backends.mkldnn, "enabled"),
    _attribute(torch.backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
)


class _View(NamedTuple):
    """A tensor argument. Its storage is kept alive, or else made again from an origin."""

    source: Storage | Origin
    dtype: torch.dtype
    offset: int
    size: torch.Size
    stride: tuple[int, ...]


class Call(NamedTuple):
    op: Operator
    args: list[Any]
    kwargs: dict[str, Any]
    random_state: torch.Tensor | None
    settings: list[Any]
    epoch: int


class Origin(NamedTuple):
    call: Call
    leaf: int  # which of the call's results


class _Uncapturable(Exception):
    pass


class Recomputer:
    def __init__(self, room: Room, run: Callable[[Operator, Any, Any], Any]) -> None:
        """`run` executes an operator under the budget, unseen by recorders and the replay."""
        self._room, self._run = room, run
        self._residency, self._table = room.residency, room.table
        self._dropped: set[Block] = set()
        self.epoch = 1
        self.recomputed_bytes = 0
        self._residency.on_death.append(self._dropped.discard)

    def capture(self, op: Operator, args: Any, kwargs: Any, kept: Container[int | None]) -> Call | None:
        """Notes a call that is about to run. Inputs whose slot is in `kept` are its sources."""
        if not op.replayable:
            return None
        try:
            templates = self._template(args, kept), {k: self._template(v, kept) for k, v in kwargs.items()}
        except _Uncapturable:
            return None
        random_state = self._residency.device.rng_state() if op.random else None
        return Call(op, *templates, random_state, [read() for read, _ in _SETTINGS], self.epoch)

    def attach(self, call: Call, result: Any, outputs: list[Block]) -> None:
        for index, leaf in enumerate(tree_leaves(result)):
            for block in self._table.gather([leaf]):
                # Composite operators such as `tensor_split` read indices and lengths without an operator.
                if block in outputs and leaf.dtype != torch.int64:
                    block.origin, block.feeds = Origin(call, index), self.epoch

    def allocate_on_first_use(self, op: Operator, args: Any, kwargs: Any) -> torch.Tensor:
        """Answers `torch.empty` or a relative with a dropped tensor, whose recipe is to allocate it."""
        like = op.kernel(*args, **kwargs | {"device": torch.device("meta")})
        options = {"dtype": like.dtype, "device": self._table.device}
        storage = self._residency.track_hollow(storage_of(like).nbytes())
        allocate = describe(torch.ops.aten.empty_strided.default)
        settings = [read() for read, _ in _SETTINGS]
        call = Call(allocate, [list(like.shape), list(like.stride())], options, None, settings, self.epoch)
        self._table.blocks[id(storage)].origin = Origin(call, 0)
        return torch.empty(0, **options).set_(storage, 0, like.shape, like.stride())

    def drop(self, block: Block) -> bool:
        if block.origin is None or block.origin.call.epoch != self.epoch:
            return False
        self._dropped.add(block)
        self._residency.discard(block)
        return True

    def restore(self, block: Block) -> None:
        assert block.origin is not None
        with raw_kernels():
            contents = self._evaluate(block.origin, {})
        self._residency.hand_over(self._table.blocks[id(contents)], block)
        block.origin = None
        self._dropped.discard(block)
        self.recomputed_bytes += block.size

    def restore_all(self) -> None:
        """Ends every recipe."""
        while self._dropped:
            block = next(iter(self._dropped))
            if (storage := block()) is not None and block.state == DROPPED:
                self.restore(block)
                del storage
            self._dropped.discard(block)
        self.epoch += 1

    def _template(self, value: Any, kept: Container[int | None]) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._template(item, kept) for item in value]
        if not isinstance(value, torch.Tensor):
            return value
        if (
            value.layout != torch.strided
            or value.is_conj()
            or value.is_neg()
            or value.is_nested
            or value.is_quantized
        ):
            raise _Uncapturable
        storage = storage_of(value)
        block = self._table.blocks.get(id(storage))
        if block is None or block.holds:  # it could change unseen
            raise _Uncapturable
        source: Storage | Origin
        if (origin := block.origin) and origin.call.epoch == self.epoch and block.slot not in kept:
            source, block.feeds = origin, self.epoch
        elif block.movable:
            source, block.feeds = storage, self.epoch
        elif block.size <= _LARGEST_COPIED_SOURCE:  # an array, a pointer or another thread may write to it
            source, _ = self._residency.copy_of(storage)
        else:
            raise _Uncapturable
        return _View(source, value.dtype, int(value.storage_offset()), value.shape, value.stride())

    def _evaluate(self, origin: Origin, made: dict[int, list[Any]]) -> Storage:
        call = origin.call
        if id(call) not in made:
            args = self._build(call.args, made)
            kwargs = {name: self._build(value, made) for name, value in call.kwargs.items()}
            for block in self._table.gather([args, list(kwargs.values())]):
                if block.state == DROPPED:
                    self.restore(block)
            with self._as_it_was(call):
                made[id(call)] = tree_leaves(self._run(call.op, args, kwargs))
        return storage_of(made[id(call)][origin.leaf])

    def _build(self, value: Any, made: dict[int, list[Any]]) -> Any:
        if isinstance(value, list):
            return [self._build(item, made) for item in value]
        if not isinstance(value, _View):
            return value
        storage = self._evaluate(value.source, made) if isinstance(value.source, Origin) else value.source
        tensor = torch.empty(0, dtype=value.dtype, device=storage.device)
        return tensor.set_(storage, value.offset, value.size, value.stride)

    @contextmanager
    def _as_it_was(self, call: Call) -> Iterator[None]:
        device = self._residency.device
        undo = [
            (write, now, then)
            for (read, write), then in zip(_SETTINGS, call.settings, strict=True)
            if (now := read()) != then
        ]
        if call.random_state is not None:
            undo.append((device.set_rng_state, device.rng_state(), call.random_state))
        try:
            for write, _, then in undo:
                write(then)
            yield
        finally:
            for write, now, _ in undo:
                write(now)
