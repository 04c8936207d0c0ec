"""`teraio run`: runs a script, a module or a command, with offloading in each Python process of it.

A process offloads from its import of PyTorch until it exits. Launchers such as `accelerate launch` train in
processes of their own, so the options travel in the environment, and startup/sitecustomize.py joins those in.
"""

from __future__ import annotations

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from wrapt import when_imported

from teraio_lightning.errors import ConfigError

_RUN = "_TERAIO_RUN"  # the variable that describes the run; TERAIO_* would be an option
# In the command lines of DataLoader's and torch.compile's workers, which train nothing.
_WORKERS = ("from multiprocessing.", "compile_worker")
_joined: list[bool] = []


def run(target: str, arguments: list[str], *, is_module: bool, report: str | None, **options: Any) -> int:
    import_module("teraio_lightning.config").TeraIOConfig.from_options(**options)
    is_command = not (is_module or target.endswith(".py")) and _is_command(target)
    if not is_command:
        prepare(target, arguments, is_module=is_module)
    unused = tempfile.NamedTemporaryFile(prefix="teraio-run-", delete=False)  # noqa: SIM115
    unused.close()  # the first process to call a model removes it
    os.environ[_RUN] = json.dumps([options, report, os.getcwd(), unused.name])
    paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    status = 1
    try:
        if is_command:
            status = _run_command([target, *arguments])
        else:
            join_run()
            status = _run_script(target, is_module=is_module)
    except SystemExit as exit:
        status = bool(exit.code)
        raise
    finally:
        if _remove(unused.name) and not status:
            print(
                "teraio: no training or inference was seen, so nothing was offloaded. Processes of "
                "`multiprocessing` and of other Python environments are left alone, so start ranks "
                "with torchrun.",
                file=sys.stderr,
            )
    return status


def join_run() -> None:
    if _joined or _RUN not in os.environ or any(mark in " ".join(sys.orig_argv) for mark in _WORKERS):
        return
    _joined.append(True)

    @when_imported("torch")  # not earlier: the script may first set variables that PyTorch reads on import
    def start(_: Any) -> None:
        options, report, directory, unused = json.loads(os.environ[_RUN])
        with chdir(directory):  # to which the paths among the options are relative
            config = import_module("teraio_lightning.config").TeraIOConfig.from_options(**options)
            offloading = import_module("teraio_lightning.frontends.offloading")
            offloading.Offloading(config, report, on_first_use=lambda: _remove(unused))


def prepare(target: str, arguments: list[str], *, is_module: bool) -> None:
    """Sets `sys.path` and `sys.argv` as `python` would."""
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else str(Path(target).resolve().parent)
    if not (find_spec(target.partition(".")[0] or "?") if is_module else os.path.exists(target)):
        raise ConfigError(f"There is no {'module' if is_module else 'script'} {target!r} to run.")
    sys.argv[:] = [target, *arguments]


def _is_command(target: str) -> bool:
    return bool(shutil.which(target, path=_search_path())) and ("/" in target or not os.path.exists(target))


def _search_path() -> str:
    """`teraio` may have been started by its path, without its environment being active."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])


def _run_command(command: list[str]) -> int:
    with subprocess.Popen(command, executable=shutil.which(command[0], path=_search_path())) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command as well
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda number, _: process.send_signal(number))
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _remove(path: str) -> bool:
    with suppress(FileNotFoundError):
        os.unlink(path)
        return True
    return False


def _run_script(target: str, *, is_module: bool) -> int:
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        elif os.path.isfile(target) and target.endswith(".py"):
            run_as_main(os.path.abspath(target))
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def run_as_main(path: str) -> None:
    """Unlike `runpy`, this keeps `sys.argv[0]` as typed, and `__main__` for exit handlers and threads."""
    main = sys.modules["__main__"] = type(sys)("__main__")
    main.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
