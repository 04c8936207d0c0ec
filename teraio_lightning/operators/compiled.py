"""What a compiled region does to its inputs, read off its graph."""

from __future__ import annotations

import copy
from operator import add, floordiv, getitem, mod, mul, sub
from typing import Any
from weakref import WeakKeyDictionary

import torch

from teraio_lightning.operators.facts import Operator, describe
from teraio_lightning.torch_private import graph_of, in_backward, schema_of

# Besides those that can be replayed alone. Inductor computes none of them with atomic additions.
_DETERMINISTIC = frozenset(
    """convert_element_type reshape var_mean amax amin full iota sym_size fma prepare_softmax_online
    inductor_seeds inductor_lookup_seed inductor_random""".split()  # noqa: SIM905
)
_ON_SIZES_AND_TUPLES = (getitem, add, sub, mul, floordiv, mod)
_KNOWN: WeakKeyDictionary[Any, tuple[Operator, Operator]] = WeakKeyDictionary()


def describe_region(op: Operator, region: Any) -> Operator:
    """`op` with the facts of this region. In backward, one may put its results in what forward saved."""
    if region not in _KNOWN:
        forward, backward = copy.copy(op), copy.copy(op)
        if (calls := _operators_in(graph_of(region))) is not None:
            forward.spares_weights = backward.spares_weights = forward.spares_inputs = True
            forward.replayable = all(map(_is_deterministic, calls))
            forward.random = any(call.random or "inductor_seed" in call.name for call in calls)
        _KNOWN[region] = forward, backward
    return _KNOWN[region][in_backward()]


def _operators_in(graph: torch.fx.Graph | None) -> list[Operator] | None:
    """None if anything in the graph may write to a tensor that it did not make."""
    if graph is None:
        return None
    calls = []
    for node in graph.nodes:
        if node.op == "call_function" and schema_of(node.target):
            calls.append(describe(node.target))
        elif node.op.startswith("call_") and node.target not in _ON_SIZES_AND_TUPLES:
            return None
    return None if any(call.written or call.opaque or call.collective for call in calls) else calls


def _is_deterministic(call: Operator) -> bool:
    namespace, name, _ = call.name.split(".")
    return call.replayable or call.is_view or (namespace in ("aten", "prims") and name in _DETERMINISTIC)
