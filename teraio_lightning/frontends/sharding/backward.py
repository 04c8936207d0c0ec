"""Tells FSDP2 when the backward pass enters and leaves each unit, by looking at the autograd graph.

FSDP2 by itself puts a hook on a unit's outputs, and a node of its own before its inputs. That misses a side
loss, which reaches the weights by no output. And to wrap the inputs it copies the lists and dictionaries that
hold them, so what a block appends is lost.

Autograd numbers its nodes as they are made, so each call of a unit is a range of numbers. Before a backward
pass, the nodes by which it can enter that range get a hook that gathers the weights. Once all the nodes by
which it leaves have run, the gradients are reduced. The graph itself stays the one that DDP would have.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

from torch.autograd.graph import GradientEdge

from teraio_lightning.frontends.sharding import private
from teraio_lightning.torch_private import in_backward

_MOST_CALLS = 1 << 16  # that are remembered for each thread. A graph may be used long after it was made


class Reachable(NamedTuple):
    """A unit, as far as this module needs it."""

    gather: Callable[[], object]
    reduce: Callable[[], object]


class _Call(NamedTuple):
    """The nodes from `start` up to `stop` were made during one call of the unit."""

    unit: Reachable
    start: int
    stop: int


_calls: dict[int, deque[_Call]] = {}  # by thread, since each numbers its own nodes; in the order of `stop`
# The units that have been entered and not yet reduced, with how many of their exits have yet to run.
_exits_left: Counter[Reachable] = Counter()


def note_call(unit: Reachable, start: int) -> None:
    """Called as a call ends. `start` is what `private.next_node_number` was when it began."""
    if (stop := private.next_node_number()) > start:
        _watch_backward_passes()
        _calls.setdefault(threading.get_ident(), deque(maxlen=_MOST_CALLS)).append(_Call(unit, start, stop))


def enter(unit: Reachable) -> None:
    """Gathers its weights. First it reduces the units that are done, which frees theirs."""
    for done in [other for other, left in _exits_left.items() if left <= 0 and other is not unit]:
        del _exits_left[done]
        done.reduce()
    unit.gather()


@cache
def _watch_backward_passes() -> None:
    private.around_backward_passes(_with_hooks)


@contextmanager
def _with_hooks(roots: Sequence[Any]) -> Iterator[None]:
    """FSDP2 itself reduces whichever units are left at the end."""
    if not in_backward():
        _exits_left.clear()
    nodes, last_user = _graph(roots)
    numbers = list(map(private.number_of, nodes))
    with ExitStack() as hooks:
        for unit, start, stop in _calls_among(numbers):
            inside = nodes[bisect_left(numbers, start) : bisect_left(numbers, stop)]
            exits = [node for node in inside if not any(start <= n < stop for n in _numbers_after(node))]
            on_entry = partial(_on_entry, unit, [len(exits)])
            for node in (node for node in inside if last_user[node] >= stop):
                hooks.enter_context(node.register_prehook(on_entry))
            for node in exits:
                hooks.enter_context(node.register_hook(partial(_on_exit, unit)))
        del nodes, last_user
        yield


def _on_entry(unit: Reachable, exits: list[int], *_: Any) -> None:
    enter(unit)
    _exits_left[unit] += exits.pop() if exits else 0  # the first entry counts them


def _on_exit(unit: Reachable, *_: Any) -> None:
    _exits_left[unit] -= 1


def _graph(roots: Sequence[Any]) -> tuple[list[Any], dict[Any, float]]:
    """The nodes in the order of their making, and for each the highest number among those that lead to it."""
    starts = (root.node if isinstance(root, GradientEdge) else root.grad_fn for root in roots)
    last_user: dict[Any, float] = {node: inf for node in starts if node is not None}
    waiting = list(last_user)
    while waiting:
        number = private.number_of(node := waiting.pop())
        for following, _ in node.next_functions:
            if following is not None and following not in last_user:
                waiting.append(following)
            if following is not None and number > last_user.get(following, -1):
                last_user[following] = number
    made = (node for node in last_user if not hasattr(node, "variable"))  # a leaf's node has no number
    return sorted(made, key=private.number_of), last_user


def _numbers_after(node: Any) -> Iterator[int]:
    return (private.number_of(following) for following, _ in node.next_functions if following is not None)


def _calls_among(numbers: list[int]) -> list[_Call]:
    """The calling thread's, or if it has made none of these nodes, those of the others."""

    def of(thread: int) -> Iterator[_Call]:
        for call in reversed(list(_calls[thread])):
            if not numbers or call.stop <= numbers[0]:
                return
            if bisect_left(numbers, call.start) < bisect_left(numbers, call.stop):
                yield call

    own = list(of(threading.get_ident())) if threading.get_ident() in _calls else []
    return own or [call for thread in list(_calls) for call in of(thread)]
