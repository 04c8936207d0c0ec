"""Collectives outlast the operator that starts them, so their tensors are pinned until they end."""

from __future__ import annotations

import threading
from typing import Any
from weakref import WeakValueDictionary

from teraio_lightning.backends import Device
from teraio_lightning.gate.library import unlocked
from teraio_lightning.memory.pins import Pins
from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.runtime.call import Call
from teraio_lightning.torch_private import tree_leaves, work_of

# Gloo finishes some others only inside their `wait`, and never reports them as complete.
_SELF_COMPLETING = ("c10d.allreduce_", "c10d.broadcast_")


class _Running:
    """Owns the handle of one collective, until that has been waited for."""

    def __init__(self, work: Any) -> None:
        self.work = work

    def has_ended(self) -> bool:
        return self.work is None or bool(self.work.is_completed())


class Collectives:
    """Owns the results of functional collectives that nobody has waited for, and the coalesced operands."""

    def __init__(self, pins: Pins, device: Device) -> None:
        self._pins, self._device = pins, device
        self._running = WeakValueDictionary[int, _Running]()  # by the ids of their handles; pins own them
        self._unawaited: set[StorageRecord] = set()
        self._coalescing: dict[int, list[list[StorageRecord]]] = {}  # by thread: the open groups' operands

    def start_coalescing(self) -> None:
        """As `batch_isend_irecv` does. Until the group ends, nothing is launched, and handles say nothing."""
        self._coalescing.setdefault(threading.get_ident(), []).append([])

    def end_coalescing(self, work: Any) -> None:
        """`work` is None if the group is ordered on the current stream. Only the outermost one launches."""
        if not (groups := self._coalescing.get(threading.get_ident())):
            return
        operands = groups.pop()
        if groups:
            groups[-1] += operands
            return
        if work is not None:
            self._pins.add(operands, work.is_completed, ends_by_itself=True)
        del self._coalescing[threading.get_ident()]

    def started(self, call: Call, outputs: list[StorageRecord], result: Any) -> None:
        op, inputs, (args, _) = call.op, call.inputs, call.arguments
        if "wait_tensor" in op.name:
            self._unawaited.difference_update(inputs)
        elif op.name.startswith("c10d.") and (groups := self._coalescing.get(threading.get_ident())):
            groups[-1] += inputs + outputs
            self._pins.add(inputs + outputs, lambda: not groups)
        elif op.name.startswith("c10d."):
            # There is no handle when the work is ordered on the current stream, like any kernel.
            for work in filter(None, map(work_of, tree_leaves(result))):
                on_gpu = any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(args))
                if op.async_flag < len(args) and not args[op.async_flag]:
                    unlocked(work.wait)  # as its caller is about to
                    continue
                running = self._running[id(work)] = _Running(work)
                self._pins.add(
                    inputs + outputs,
                    running.has_ended,
                    ends_by_itself=on_gpu or op.name.startswith(_SELF_COMPLETING),
                )
        elif op.name.startswith("_c10d_functional") and "wrap_tensor" not in op.name:
            results = outputs or inputs
            self._unawaited = {record for record in self._unawaited if record() is not None}.union(results)
            self._pins.add(
                inputs + outputs, lambda: not any(r in self._unawaited and r() is not None for r in results)
            )

    def waited(self, work: Any) -> None:
        """The training stream now runs after that collective, and so does any transfer that starts later.

        Holding the handle until the GPU had got that far would keep the collective's tensors alive.
        """
        if not self._device.is_on_side_stream() and (running := self._running.pop(id(work), None)):
            running.work = None
