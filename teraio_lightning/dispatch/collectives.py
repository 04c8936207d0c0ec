"""Collectives outlast the operator that starts them, so their tensors are pinned until they end."""

from __future__ import annotations

from typing import Any

from teraio_lightning.memory.pins import Pins
from teraio_lightning.operators.facts import Operator
from teraio_lightning.torch_private import tree_leaves, work_of
from teraio_lightning.tracking.record import StorageRecord

# Gloo finishes some others only inside their `wait`, and never reports them as complete.
_SELF_COMPLETING = ("c10d.allreduce_", "c10d.broadcast_")


class Collectives:
    """Owns the results of functional collectives that nobody has waited for yet."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._unawaited: set[StorageRecord] = set()

    def started(
        self,
        op: Operator,
        args: tuple[Any, ...],
        inputs: list[StorageRecord],
        outputs: list[StorageRecord],
        result: Any,
    ) -> None:
        if "wait_tensor" in op.name:
            self._unawaited.difference_update(inputs)
        elif op.name.startswith("c10d."):
            # There is no handle when the work is ordered on the current stream, like any kernel.
            for work in filter(None, map(work_of, tree_leaves(result))):
                if op.async_flag < len(args) and not args[op.async_flag]:
                    work.wait()  # as its caller is about to
                else:
                    self._pins.add(
                        inputs + outputs,
                        work.is_completed,
                        ends_by_itself=op.name.startswith(_SELF_COMPLETING)
                        or any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(args)),
                    )
        elif op.name.startswith("_c10d_functional") and "wrap_tensor" not in op.name:
            results = outputs or inputs
            self._unawaited = {record for record in self._unawaited if record() is not None}.union(results)
            self._pins.add(
                inputs + outputs, lambda: not any(r in self._unawaited and r() is not None for r in results)
            )
