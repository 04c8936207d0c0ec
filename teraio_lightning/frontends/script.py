"""Runs a script or a module as `python` would, with offloading from its import of PyTorch until it exits."""

from __future__ import annotations

import os
import runpy
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wrapt import when_imported

from teraio_lightning.config import TeraIOConfig
from teraio_lightning.errors import ConfigError


def run(target: str, arguments: list[str], *, is_module: bool, report: str | None, **options: Any) -> int:
    config = TeraIOConfig.from_options(**options)
    report = report and os.path.abspath(os.path.expanduser(report))  # the script may change directory
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(target).resolve().parent)
    if not (find_spec(target.partition(".")[0] or "?") if is_module else os.path.exists(target)):
        raise ConfigError(f"There is no {'module' if is_module else 'script'} {target!r} to run.")
    sys.argv[:] = [target, *arguments]

    @when_imported("torch")  # not earlier: the script may first set variables that PyTorch reads on import
    def start(_: Any) -> None:
        import_module("teraio_lightning.frontends.offloading").Offloading(config, report)

    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        elif os.path.isfile(target) and target.endswith(".py"):
            _run_as_main(os.path.abspath(target))
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _run_as_main(path: str) -> None:
    """Unlike `runpy`, this keeps `sys.argv[0]` as typed, and `__main__` for exit handlers and threads."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
