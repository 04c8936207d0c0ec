"""Byte counts, as people write and read them."""

from __future__ import annotations

import re

from pydantic import ByteSize, TypeAdapter

MIB, GIB = 1 << 20, 1 << 30
SECONDS_A_DAY = 24 * 3600
_UNITS_OF_TIME = (("years", 365 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60))

_ONE_SIZE = re.compile(r"\s*[\d._]+([eE]\+?\d+)?\s*[A-Za-z]*\s*")
_SIZE: TypeAdapter[float | ByteSize] = TypeAdapter(float | ByteSize)


def parse_size(value: object) -> int:
    """Reads 2e10, "2e10", "20GB", "20 gib" or Kubernetes' "20Gi". Raises ValueError for anything else."""
    if isinstance(value, str) and not _ONE_SIZE.fullmatch(value):  # pydantic ignores what follows the unit
        raise ValueError(value)
    size = _SIZE.validate_python(
        re.sub(r"(?i)(?<=[kmgt])i\s*$", "iB", value) if isinstance(value, str) else value
    )
    if isinstance(value, bool) or not 0 <= size < float("inf") or size != int(size):
        raise ValueError(value)
    return int(size)


def format_size(size: float) -> str:
    return ByteSize(round(size)).human_readable(separator=" ")


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def format_duration(seconds: float) -> str:
    unit, length = next((pair for pair in _UNITS_OF_TIME if seconds >= 2 * pair[1]), ("seconds", 1))
    return f"{seconds / length:,.1f} {unit}"
