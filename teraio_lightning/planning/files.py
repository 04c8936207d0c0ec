"""A trace and its plan as versioned JSON. docs/formats.md describes the format."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from teraio_lightning.errors import ConfigError
from teraio_lightning.planning.early_update import movable_slices
from teraio_lightning.planning.lifetimes import Lifetimes
from teraio_lightning.planning.measurement import Measurement
from teraio_lightning.planning.plan import Plan
from teraio_lightning.planning.schedule import from_moves
from teraio_lightning.planning.trace import Trace
from teraio_lightning.units import MIB, format_size

VERSION = 1
_LARGEST_FILE = 512 * MIB
_LARGEST_NUMBER = 1 << 48


@dataclass(frozen=True)
class StoredPlan:
    """The contents of a plan file."""

    fingerprint: str  # of the run that was traced
    budget: int
    trace: Trace
    plan: Plan
    measured: Measurement | None = None  # a step under that plan
    format: Literal["teraio-plan"] = "teraio-plan"
    version: int = VERSION


class _Header(BaseModel):
    """What every version of the file has."""

    format: Literal["teraio-plan"]
    version: int


_FILE = TypeAdapter(StoredPlan)


def save_plan(path: Path, stored: StoredPlan) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    left_out: dict[str, Any] = {"measured": {"ooms", "cache_flushes"}}
    if stored.plan.machine.write_cap is None:
        left_out["plan"] = {"uncapped_seconds": True, "machine": {"write_cap"}}
    try:
        partial.write_bytes(_FILE.dump_json(stored, exclude=left_out))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_plan(path: Path) -> StoredPlan:
    try:
        if (size := path.stat().st_size) > _LARGEST_FILE:
            raise ValueError(
                f"it has {format_size(size)}, and plans have at most {format_size(_LARGEST_FILE)}"
            )
        text = path.read_text(encoding="utf-8-sig")
        if (version := _Header.model_validate_json(text).version) != VERSION:
            raise ValueError(f"it has format version {version}, and this release reads version {VERSION}")
        stored = _FILE.validate_json(text)
        if not 0 < stored.budget < _LARGEST_NUMBER or (
            stored.measured and not 0 < stored.measured.seconds < math.inf
        ):
            raise ValueError("it has an impossible budget or measurement")
        _check_trace(stored.trace)
        _check_plan(stored.trace, stored.plan)
    except ValidationError as error:
        first = error.errors()[0]
        reason = " ".join([".".join(map(str, first["loc"])), first["msg"]]).strip()
    except (OSError, ValueError) as error:
        reason = str(error)
    else:
        return stored
    raise ConfigError(
        f"{path} is not a usable teraio plan: {reason}. Delete it to profile again, or name another file."
    )


def _check_trace(trace: Trace) -> None:
    length, starts = len(trace.ops), trace.batch_starts
    if not starts or starts[0] != 0 or list(starts) != sorted(starts) or starts[-1] >= length:
        raise ValueError("its batches lie outside its operators")
    for op in trace.ops:
        named = op.inputs + op.outputs + op.writes
        if not 0 < op.seconds < _LARGEST_NUMBER or not all(0 <= slot < len(trace.tensors) for slot in named):
            raise ValueError(f"operator {op.name!r} has an impossible time or tensor")
    edges = [edge for part in trace.slices for edge in (part.start, part.stop)]
    if edges != sorted(edges) or not all(
        0 < s.ready <= edges[0] <= s.start < s.stop <= length for s in trace.slices
    ):
        raise ValueError("the slices of its update lie outside its operators")
    for size, _, name, _, born, dies, twin_of in trace.tensors:
        lasting = born is None and dies is None
        mortal = born is not None and dies is not None and 0 <= born < length and born <= dies < born + length
        if not (0 <= size < _LARGEST_NUMBER and (lasting or mortal) and twin_of is None):
            raise ValueError(f"tensor {name!r} has an impossible size or lifetime")


def _check_plan(trace: Trace, plan: Plan) -> None:
    machine = plan.machine
    if not all(
        0 < rate < math.inf
        for rate in (
            machine.memory,
            machine.ssd_read,
            machine.ssd_write,
            machine.host_link,
            machine.write_cap or 1,
        )
    ):
        raise ValueError("its machine has no memory or bandwidth")
    if not 0 < plan.prediction.seconds < _LARGEST_NUMBER or not 0 < plan.bound_seconds < _LARGEST_NUMBER:
        raise ValueError("its step takes an impossible time")
    if not set(plan.early_slices) <= set(movable_slices(trace)):
        raise ValueError("a slice of its update cannot run early")
    delayed = [delay.op for delay in plan.delays]
    in_order = delayed == sorted(set(delayed)) and not (delayed and plan.early_slices)
    if not in_order or not all(
        0 <= before <= delayed[0] <= op < len(trace.ops) for op, before in plan.delays
    ):
        raise ValueError("a delay lies outside its trace")
    trace = plan.reordered(trace)
    for recipe in plan.recipes:
        positions_exist = all(
            0 <= position <= recipe.after < recipe.until < len(trace.ops) for position in recipe.ops
        )
        tensors_exist = all(0 <= slot < len(trace.tensors) for slot in (recipe.tensor, *recipe.sources))
        if not (recipe.ops and positions_exist and tensors_exist):
            raise ValueError("a recipe lies outside its trace")
    if any(move.fetch_at is not None and not move.after < move.fetch_at <= move.until for move in plan.moves):
        raise ValueError("a move is fetched outside its idle period")
    try:
        from_moves(Lifetimes(trace).workload(plan.recipes), plan.moves)
    except (KeyError, IndexError):
        raise ValueError("a move is not an idle period of its trace") from None
