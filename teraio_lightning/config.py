"""The one set of options behind every strategy, validated when it is built."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, TypeAdapter
from pydantic.dataclasses import dataclass

from teraio_lightning.errors import ConfigError
from teraio_lightning.mounts import default_directory
from teraio_lightning.units import MIB, SECONDS_A_DAY, parse_size

Size = int | float | str
Directories = str | Path | Sequence[str | Path]
Backend = Literal["auto", "gds", "posix"]

ENV_PREFIX = "TERAIO_"
# A stray quote, a list or a Windows path, an unknown user's home, a URL, or a variable in another syntax.
_NOT_A_LOCAL_PATH = re.compile(r"""^["'~]|["']$|[;\\]|^\w+://|%\w+%|\$[({]""")
# A number without a unit below these was meant as megabytes.
_LEAST_BARE = {"memory_budget": MIB, "host_memory": MIB, "ssd_bandwidth": 10**6}


@dataclass(frozen=True)
class Share:
    """A fraction of the memory that is free for the job."""

    fraction: Annotated[float, Field(gt=0, le=1)]


DEFAULT_HOST_SHARE = Share(0.8)  # memory/host_pressure.py gives some back when others need it
UNLIMITED_WRITES = 1 << 62


def _share(value: Any) -> Share:
    if not str(value).endswith("%"):
        raise ValueError(value)
    return Share(float(value[:-1]) / 100)


def _nothing(value: Any) -> int:
    return 0 if str(value).lower() == "none" else parse_size(str(value).removesuffix("%"))


def _per_second(value: Any) -> Any:
    return round(value) if isinstance(value, float) else str(value).lower().removesuffix("/s")


def _per_day(value: Any) -> int:
    if str(value).lower() in ("unlimited", "none", "inf"):
        return UNLIMITED_WRITES
    return parse_size(
        re.sub(r"(/|\s(a|per)\s)\s*d(ay)?$", "", value, flags=re.I) if isinstance(value, str) else value
    )


class _Misread(Exception):
    """A value that would parse, but not as it was meant. Pydantic lets this through, with its cause."""


def _unquoted(text: str) -> str:
    """`docker --env-file` and systemd keep the quotes around a value."""
    text = text.strip()
    quoted = len(text) > 1 and text[0] == text[-1] in "\"'" and text[0] not in text[1:-1]
    return text[1:-1].strip() if quoted else text


def _path(value: Any) -> Path:
    if not (text := _unquoted(os.fspath(value))):
        raise ValueError(value)
    for name in re.findall(r"\$\{?(\w+)", text):
        if not os.environ.get(name):
            raise _Misread(f"The variable ${name} is not set")
    path = os.path.expanduser(os.path.expandvars(text))
    if _NOT_A_LOCAL_PATH.search(path):
        raise _Misread(f"{text!r} does not look like a path on this Linux machine")
    return Path(path).absolute()


def _paths(value: Any) -> tuple[Path, ...]:
    if isinstance(value, str):
        if re.match(r"\w+://|[A-Za-z]:[/\\]", _unquoted(value)):  # which the colon would split in two
            raise _Misread("A URL or a Windows drive is not a path on this Linux machine")
        value = [part for part in re.split("[,:]", _unquoted(value)) if part.strip()]
    return tuple(dict.fromkeys(map(_path, [value] if isinstance(value, os.PathLike) else value)))


def _directories(value: Any) -> Any:
    if isinstance(value, str) and value.lower() == "none":
        return "none"
    if isinstance(value, str) and value.startswith("["):
        value = yaml.safe_load(value)
    elif isinstance(value, str) and re.match(r"\{|\d+\s*[:=]", value):  # {0: /a, 1: /b} or 0:/a,1:/b
        value = yaml.safe_load("{" + re.sub(r"(^|,)\s*(\d+)\s*[:=]", r"\1\2: ", value.strip("{}")) + "}")
    return {rank: _paths(v) for rank, v in value.items()} if isinstance(value, Mapping) else _paths(value)


# A bare 20 was meant as gigabytes or percent, never as bytes.
_Amount = Annotated[int, Field(ge=1024), BeforeValidator(parse_size)]
_Memory = _Amount | Annotated[Share, BeforeValidator(_share)]
_Paths = Annotated[tuple[Path, ...], Field(min_length=1)]
_COUNT, _FLAG = "a whole number, 1 or more", "true or false"


class TeraIOConfig(BaseModel, frozen=True):
    """Options in their parsed form; `from_options` builds one. A description completes "Give ..."."""

    memory_budget: _Memory = Field(
        Share(0.9), description='a size such as "20GiB", a number of bytes, or a share such as "80%"'
    )
    offload_dirs: Annotated[_Paths | dict[int, _Paths] | Literal["none"], BeforeValidator(_directories)] = (
        Field(
            (Path("/var/tmp"),),
            description='a directory, a list of them, a mapping from local rank to either, or "none"',
        )
    )
    host_memory: _Memory | Annotated[Literal[0], BeforeValidator(_nothing)] | None = Field(
        None, description='a size such as "100GiB", a share such as "50%", or 0 for no host tier'
    )
    ssd_bandwidth: Annotated[_Amount, BeforeValidator(_per_second)] | None = Field(
        None, description='bytes a second, such as "3GB/s" or 3e9'
    )
    max_ssd_writes: Annotated[int, Field(ge=10**9), BeforeValidator(_per_day)] | None = Field(
        None, description='bytes a day, such as "10TB/day", or "unlimited"'
    )
    min_tensor_size: Annotated[int, BeforeValidator(parse_size)] = Field(
        MIB, description='a size such as "1MiB", or a number of bytes'
    )
    profile_steps: PositiveInt | None = Field(None, description=_COUNT)
    profile_epochs: PositiveInt | None = Field(None, description=_COUNT)
    backend: Annotated[Backend, BeforeValidator(str.lower)] = Field(
        "auto", description='"auto", "gds" or "posix"'
    )
    checksums: bool = Field(True, description=_FLAG)
    plan_file: Annotated[Path, BeforeValidator(_path)] | None = Field(
        None, description="the path of a JSON file"
    )
    recompute: bool = Field(True, description=_FLAG)
    override_checkpointing: bool = Field(True, description=_FLAG)

    @classmethod
    def from_options(cls, **options: Any) -> TeraIOConfig:
        """Parses options as users type them. One that is None comes from the environment, or its default."""
        reject_unknown(options, OPTIONS)
        variables = {ENV_PREFIX + name.upper(): name for name in OPTIONS}
        reject_unknown((name for name in os.environ if name.startswith(ENV_PREFIX)), variables)
        given = {}
        for variable, name in variables.items():
            if options.get(name) is not None:
                given[name] = options[name], name
            elif text := os.environ.get(variable, "").strip():
                given[name] = text, variable
        # Sizes below a mebibyte make sense only with tensors that small.
        least = (
            parse_option("min_tensor_size", *given["min_tensor_size"]) if "min_tensor_size" in given else MIB
        )
        parsed = {name: parse_option(name, *pair, least=least) for name, pair in given.items()}
        parsed |= _flags
        if "profile_steps" in parsed and "profile_epochs" in parsed:
            raise ConfigError("Both profile_steps and profile_epochs are set. Keep one of them.")
        if parsed.get("offload_dirs") == "none" and parsed.get("host_memory") == 0:
            raise ConfigError(
                'With offload_dirs="none" and host_memory=0, tensors have nowhere to go. Drop one.'
            )
        parsed["offload_dirs"] = parsed.get("offload_dirs") or (default_directory(),)
        return cls.model_construct(**parsed)

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> TeraIOConfig:
        """For the `teraio` command, whose flags then outrank the options of any strategy in this process."""
        config = cls.from_options(**flags)
        _flags.update({name: getattr(config, name) for name, value in flags.items() if value is not None})
        return config

    @property
    def write_cap(self) -> float | None:
        """In bytes a second."""
        daily = self.max_ssd_writes
        return daily / SECONDS_A_DAY if daily and daily < UNLIMITED_WRITES else None

    def directories(self, local_rank: int) -> tuple[Path, ...]:
        if self.offload_dirs == "none":
            return ()
        if not isinstance(self.offload_dirs, dict):
            return self.offload_dirs
        if local_rank not in self.offload_dirs:
            raise ConfigError(
                f"offload_dirs names local ranks {sorted(self.offload_dirs)} but not {local_rank}. "
                "Add an entry for it, or give one list for all ranks."
            )
        return self.offload_dirs[local_rank]


OPTIONS = tuple(TeraIOConfig.model_fields)
_flags: dict[str, Any] = {}  # parsed


def reject_unknown(names: Iterable[str], known: Iterable[str], what: str = "option") -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise ConfigError(f"Unknown {what} {name!r}. {advice_for(name, known)}")


def advice_for(unknown: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(unknown, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The choices are: {', '.join(known)}."


def parse_option(name: str, value: object, source: str | None = None, *, least: int = MIB) -> Any:
    """`source` is what the user called it, if that was not `name`. `least` is `min_tensor_size`."""
    field, cause = TeraIOConfig.model_fields[name], ""
    text = _unquoted(value) if isinstance(value, str) else value
    try:
        parsed = TypeAdapter(field.rebuild_annotation()).validate_python(text)
        is_bare = isinstance(parsed, int) and re.fullmatch(r"[\d._e+]+(/s)?", str(text))
        if is_bare and 0 < parsed < min(_LEAST_BARE.get(name, 0), least):
            raise _Misread(f'A number without a unit counts bytes, so for megabytes write "{parsed}MB"')
    except _Misread as error:
        parsed, cause = None, f"{error}. "
    except (ValueError, TypeError, OverflowError, yaml.YAMLError):
        parsed = None
    if parsed is None:
        raise ConfigError(f"{source or name}={value!r} is not valid. {cause}Give {field.description}.")
    return parsed


def parse_count(name: str, value: object) -> int:
    count: int = parse_option("profile_steps", value, source=name)
    return count


def resolve(amount: int | Share, free: int) -> int:
    return int(free * amount.fraction) if isinstance(amount, Share) else amount
