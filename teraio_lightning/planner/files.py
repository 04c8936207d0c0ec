"""Stores a trace and its plan as JSON. docs/formats.md describes the format.

Only the trace, the machine and the measurement are read back. Planning again is quick, and spares the
runtime from checking that a stored plan suits today's machine and planner.
"""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError, field_validator

from teraio_lightning.errors import ConfigError
from teraio_lightning.planner.measurement import Measurement
from teraio_lightning.planner.plan import Machine, Plan
from teraio_lightning.planner.planner import make_plan
from teraio_lightning.planner.regions import plan_with_regions
from teraio_lightning.planner.trace import Op, TensorRecord, Trace
from teraio_lightning.planner.variations import with_regions_kept
from teraio_lightning.units import MIB, format_size

VERSION = 1
_LARGEST_FILE = 512 * MIB
_SMALLEST_NUMBER, _LARGEST_NUMBER = 1e-12, 1 << 48


@dataclass(frozen=True)
class StoredPlan:
    """What a plan file holds, and what a report is made from."""

    fingerprint: str  # of the run that was traced
    budget: int
    trace: Trace
    plan: Plan
    measured: Measurement | None = None  # a step under that plan
    format: Literal["teraio-plan"] = "teraio-plan"
    version: int = VERSION

    @cached_property
    def followed(self) -> Trace:
        """The trace that the plan's moves and recipes are for."""
        return with_regions_kept(self.trace, self.plan.kept)


class _Header(BaseModel):
    """The keys that every version of the file has."""

    format: Literal["teraio-plan"]
    version: int


class _PlannedFor(BaseModel):
    """The keys of a stored plan that say how to plan its trace again."""

    machine: Machine
    recipes: list[Any]  # of this and the next, only whether there are any
    kept: list[Any] = []


class StoredTrace(BaseModel):
    """The part of a plan file that is read back."""

    fingerprint: str
    budget: int
    trace: Trace
    plan: _PlannedFor
    measured: Measurement | None = None

    @field_validator("trace", mode="before")
    @classmethod
    def _without_extra_columns(cls, trace: Any) -> Any:
        """The format lets the rows of operators and tensors have further columns, which are ignored."""
        for key, row_type in (("ops", Op), ("tensors", TensorRecord)):
            if isinstance(trace, dict) and isinstance(rows := trace.get(key), list):
                trace[key] = [row[: len(row_type._fields)] if isinstance(row, list) else row for row in rows]
        return trace

    def planned(self) -> StoredPlan:
        """With a plan for the machine that the file was made on."""
        plan = (plan_with_regions if self.plan.kept else make_plan)(
            self.trace, self.plan.machine, recompute=bool(self.plan.recipes)
        )
        return StoredPlan(self.fingerprint, self.budget, self.trace, plan, self.measured)


def _refuse_special_file(path: Path) -> None:
    """Reading a pipe or a device may never end, and saving would put a file in its place."""
    if os.path.exists(path) and not path.is_file():
        raise ConfigError(f"{path} is not a regular file, so it cannot hold a plan. Name another file.")


def save_plan(path: Path, stored: StoredPlan) -> None:
    _refuse_special_file(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(TypeAdapter(StoredPlan).dump_json(stored))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def is_plan_file(path: Path) -> bool:
    """As opposed to a model's config. What is neither a file nor a directory is left to `load_trace`."""
    with suppress(OSError):
        if not path.is_file():
            return path.exists() and not path.is_dir()
        with path.open("rb") as file:
            return b'"fingerprint"' in file.read(4096)
    return False


def load_trace(path: Path) -> StoredTrace:
    _refuse_special_file(path)
    try:
        if (size := path.stat().st_size) > _LARGEST_FILE:
            raise ValueError(
                f"it has {format_size(size)}, and plans have at most {format_size(_LARGEST_FILE)}"
            )
        text = path.read_text(encoding="utf-8-sig")
        if (version := _Header.model_validate_json(text).version) != VERSION:
            raise ValueError(f"it has format version {version}, and this release reads version {VERSION}")
        stored = StoredTrace.model_validate_json(text)
        _check_numbers(stored)
        _check_trace(stored.trace)
        _check_regions(stored.trace)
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


def _plausible(*numbers: float) -> bool:
    return all(_SMALLEST_NUMBER <= number < _LARGEST_NUMBER for number in numbers)


def _check_numbers(stored: StoredTrace) -> None:
    machine = stored.plan.machine
    # A machine without a drive has a host tier.
    tier = (machine.ssd_read, machine.ssd_write) if machine.ssd_read else (machine.host_memory,)
    factors = machine.ssd_duplex, machine.host_duplex, machine.sparing
    numbers = machine.memory, machine.host_memory or 1, machine.host_link, machine.write_cap or 1, *tier
    if not (_plausible(*numbers) and all(1 <= factor <= 2 for factor in factors)):
        raise ValueError("its machine has an impossible memory or bandwidth")
    times = stored.trace.host_seconds or 1, stored.trace.launch_seconds or 1
    if not _plausible(stored.budget, stored.measured.seconds if stored.measured else 1, *times):
        raise ValueError("it has an impossible budget or measurement")


def _check_trace(trace: Trace) -> None:
    length, starts = len(trace.ops), trace.batch_starts
    if not starts or starts[0] != 0 or list(starts) != sorted(starts) or starts[-1] >= length:
        raise ValueError("its batches lie outside its operators")
    if len(trace.host_shares) not in (0, length) or not _plausible(*trace.host_shares):
        raise ValueError("it has impossible times for its host")
    for size, _, name, _, born, dies in trace.tensors:
        lasting = born is None and dies is None
        mortal = born is not None and dies is not None and 0 <= born < length and born <= dies < born + length
        if not (_plausible(size or 1) and (lasting or mortal)):
            raise ValueError(f"tensor {name!r} has an impossible size or lifetime")

    def exists(slot: int, position: int) -> bool:
        if not 0 <= slot < len(trace.tensors):
            return False
        born, dies = trace.tensors[slot][4:6]
        return born is None or dies is None or (position - born) % length <= dies - born

    for position, op in enumerate(trace.ops):
        named = op.inputs + op.outputs + op.writes
        if not _plausible(op.seconds) or not all(exists(slot, position) for slot in named):
            raise ValueError(f"operator {op.name!r} has an impossible time or tensor")


def _check_regions(trace: Trace) -> None:
    edges = [1, *(edge for region in trace.regions for edge in (region.start, region.stop)), len(trace.ops)]
    slots = (slot for region in trace.regions for pair in region.twins for slot in pair)
    if edges != sorted(edges) or not all(0 <= slot < len(trace.tensors) for slot in slots):
        raise ValueError("its checkpointed regions lie outside its operators or tensors")
    if trace.regions:
        _check_trace(with_regions_kept(trace, {region.number for region in trace.regions}))
