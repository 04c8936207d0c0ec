"""The one set of options behind every strategy, validated when it is built."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import PositiveInt, TypeAdapter

from teraio_lightning.errors import ConfigError
from teraio_lightning.units import MIB, parse_size

Size = int | float | str
Directories = str | Path | Sequence[str | Path]
Backend = Literal["auto", "gds", "posix"]

ENV_PREFIX = "TERAIO_"


@dataclass(frozen=True)
class Share:
    """A fraction of the memory that is free when training starts."""

    fraction: float


@dataclass(frozen=True)
class TeraIOConfig:
    """Options in their parsed form. Build one with `from_options`; the strategies document each field."""

    memory_budget: int | Share = Share(0.9)
    offload_dirs: tuple[Path, ...] | dict[int, tuple[Path, ...]] = (Path("/var/tmp"),)
    host_memory: int | Share | None = None
    ssd_bandwidth: int | None = None
    min_tensor_size: int = MIB
    profile_steps: int | None = None
    profile_epochs: int | None = None
    backend: Backend = "auto"
    checksums: bool = False
    plan_file: Path | None = None
    recompute: bool = True
    defer_update: bool = False

    @classmethod
    def from_options(cls, **options: Any) -> TeraIOConfig:
        """Parses options as users type them. One that is None comes from the environment, or its default."""
        reject_unknown(options, OPTIONS)
        variables = {ENV_PREFIX + name.upper(): name for name in OPTIONS}
        reject_unknown((name for name in os.environ if name.startswith(ENV_PREFIX)), variables)
        parsed = {}
        for variable, name in variables.items():
            if options.get(name) is not None:
                parsed[name] = parse_option(name, options[name])
            elif text := os.environ.get(variable, "").strip():
                parsed[name] = parse_option(name, text, source=variable)
        if "profile_steps" in parsed and "profile_epochs" in parsed:
            raise ConfigError("Both profile_steps and profile_epochs are set. Keep one of them.")
        return cls(**parsed)

    def directories(self, local_rank: int) -> tuple[Path, ...]:
        if not isinstance(self.offload_dirs, dict):
            return self.offload_dirs
        if local_rank not in self.offload_dirs:
            raise ConfigError(
                f"offload_dirs names local ranks {sorted(self.offload_dirs)} but not {local_rank}. "
                "Add an entry for it, or give one list for all ranks."
            )
        return self.offload_dirs[local_rank]


OPTIONS = tuple(field.name for field in fields(TeraIOConfig))


def reject_unknown(names: Iterable[str], known: Iterable[str], what: str = "option") -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise ConfigError(f"Unknown {what} {name!r}. {advice_for(name, known)}")


def advice_for(unknown: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(unknown, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(known)}."


def parse_option(name: str, value: object, source: str | None = None) -> Any:
    return _parse(source or name, value, *_PARSERS[name])


def parse_count(name: str, value: object) -> int:
    count: int = _parse(name, value, *_COUNT)
    return count


def _parse(name: str, value: object, parse: Callable[[Any], Any], expected: str) -> Any:
    try:
        return parse(value.strip() if isinstance(value, str) else value)
    except (ValueError, TypeError, yaml.YAMLError):
        raise ConfigError(f"{name}={value!r} is not valid. Give {expected}.") from None


def resolve(amount: int | Share, free: int) -> int:
    return int(free * amount.fraction) if isinstance(amount, Share) else amount


def _memory(value: object) -> int | Share:
    if not (isinstance(value, str) and value.endswith("%")):
        return parse_size(value)
    percent = float(value[:-1])
    if not 0 <= percent <= 100:
        raise ValueError(value)
    return Share(percent / 100)


def _budget(value: object) -> int | Share:
    budget = _memory(value)
    # A bare 20 was meant as gigabytes or percent, never as bytes.
    if budget == Share(0) or (isinstance(budget, int) and budget < 1024):
        raise ValueError(value)
    return budget


def _host_memory(value: object) -> int | Share:
    return 0 if str(value).lower() == "none" or _memory(value) in (0, Share(0)) else _budget(value)


def _bandwidth(value: object) -> int:
    if isinstance(value, str):
        value = value.lower().removesuffix("/s")
    rate = parse_size(round(value) if isinstance(value, float) and value < float("inf") else value)
    if rate < 1024:
        raise ValueError(value)
    return rate


def _path(value: Any) -> Path:
    text = os.fspath(value).strip()
    if not text:
        raise ValueError(value)
    return Path(os.path.expanduser(os.path.expandvars(text))).absolute()


def _paths(value: Any) -> tuple[Path, ...]:
    if isinstance(value, str):
        value = [part for part in value.replace(",", os.pathsep).split(os.pathsep) if part.strip()]
    paths = [value] if isinstance(value, os.PathLike) else list(value)
    if not paths:
        raise ValueError(value)
    return tuple(dict.fromkeys(map(_path, paths)))


def _directories(value: Any) -> tuple[Path, ...] | dict[int, tuple[Path, ...]]:
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = yaml.safe_load(value)
    if isinstance(value, Mapping):
        return {int(rank): _paths(paths) for rank, paths in value.items()}
    return _paths(value)


_COUNT = TypeAdapter(PositiveInt).validate_python, "a whole number, 1 or more"
_flag = TypeAdapter(bool).validate_python
_backend: TypeAdapter[Backend] = TypeAdapter(Backend)

_PARSERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "memory_budget": (_budget, 'a size such as "20GiB", a number of bytes, or a share such as "80%"'),
    "offload_dirs": (_directories, "a directory, a list of them, or a mapping from local rank to either"),
    "host_memory": (_host_memory, 'a size such as "100GiB", a share such as "50%", or 0 for no host tier'),
    "ssd_bandwidth": (_bandwidth, 'bytes a second, such as "3GB/s" or 3e9'),
    "min_tensor_size": (parse_size, 'a size such as "1MiB", or a number of bytes'),
    "profile_steps": _COUNT,
    "profile_epochs": _COUNT,
    "backend": (lambda value: _backend.validate_python(str(value).lower()), '"auto", "gds" or "posix"'),
    "checksums": (_flag, "true or false"),
    "plan_file": (_path, "the path of a JSON file"),
    "recompute": (_flag, "true or false"),
    "defer_update": (_flag, "true or false"),
}
