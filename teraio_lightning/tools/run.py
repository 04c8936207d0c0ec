"""`teraio run`: runs a script, a module or a command, with offloading in each Python process of it.

A process offloads from its import of PyTorch until it exits. Launchers such as `accelerate launch` train in
processes of their own, so the options travel in the environment, and startup/sitecustomize.py joins those in.
"""

from __future__ import annotations

import errno
import json
import os
import runpy
import shutil
import signal
import sys
import tempfile
import time
from contextlib import chdir, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from wrapt import when_imported

from teraio_lightning.errors import ConfigError

_RUN = "_TERAIO_RUN"  # the variable that describes the run; TERAIO_* would be an option
# In the command lines of DataLoader's and torch.compile's workers, which train nothing.
_WORKERS = ("from multiprocessing.", "compile_worker")
_TRIAL_PLAN_FILE = "teraio-plan.json"
_POLL_SECONDS = 0.02
_NOTHING_SEEN = (
    "teraio: no training or inference was seen, so nothing was offloaded. Processes of `multiprocessing` "
    "and of other Python environments are left alone, so start ranks with torchrun."
)
_joined: list[bool] = []


def run(
    target: str,
    arguments: list[str],
    *,
    is_module: bool,
    report: str | None,
    stop_after: int | None,
    **options: Any,
) -> int:
    """A script or a module runs in this process. A command replaces it, so then this does not return."""
    config = import_module("teraio_lightning.config").TeraIOConfig.from_options(**options)
    if stop_after and not config.plan_file:
        options["plan_file"] = _TRIAL_PLAN_FILE
    is_command = not (is_module or target.endswith(".py")) and _is_command(target)
    if not is_command:
        _prepare(target, arguments, is_module=is_module)
    unused = tempfile.NamedTemporaryFile(prefix="teraio-run-", delete=False)  # noqa: SIM115
    unused.close()  # the first process to call a model removes it
    os.environ[_RUN] = json.dumps([options, report, stop_after, os.getcwd(), unused.name])
    paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    status = 1
    try:
        if is_command:
            _start_watcher(unused.name)
            _exec([target, *arguments])
        join_run()
        status = _run_script(target, is_module=is_module)
    except SystemExit as exit:
        status = bool(exit.code)
        raise
    finally:
        if _remove(unused.name) and not status:
            print(_NOTHING_SEEN, file=sys.stderr)
    return status


def join_run() -> None:
    if _joined or _RUN not in os.environ or any(mark in " ".join(sys.orig_argv) for mark in _WORKERS):
        return
    _joined.append(True)

    @when_imported("torch")  # not earlier: the script may first set variables that PyTorch reads on import
    def start(_: Any) -> None:
        options, report, stop_after, directory, unused = json.loads(os.environ[_RUN])
        with chdir(directory):  # to which the paths among the options are relative
            config = import_module("teraio_lightning.config").TeraIOConfig.from_flags(options)
            offloading = kind = import_module("teraio_lightning.frontends.offloading").Offloading
            if stop_after:
                kind = partial(import_module("teraio_lightning.tools.trial").Trial, steps=stop_after)
            offloading.of_run = kind(config, report, on_first_use=lambda: _remove(unused))


def _prepare(target: str, arguments: list[str], *, is_module: bool) -> None:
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


def _exec(command: list[str]) -> NoReturn:
    """The command gets this process's id, descriptors and signals, and its exit status is the run's."""
    path = str(shutil.which(command[0], path=_search_path()))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would too
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(path, command)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script without "#!", which a shell would run by itself
            os.execv("/bin/sh", ["sh", path, *command[1:]])
        raise ConfigError(f"Cannot run {path}: {error.strerror}. Check its first line.") from None


def _start_watcher(unused: str) -> None:
    """Leaves a process behind that says so if the command ends without having called a model.

    It is no child of the command and outside its process group, so neither `wait` nor Ctrl-C finds it. It
    ends as soon as the file `unused` is gone.
    """
    psutil = import_module("psutil")
    command = psutil.Process()
    if child := os.fork():
        with suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if os.fork():
            return
        os.closerange(0, 2)  # whoever reads the command's output must see it end when the command closes it
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        with suppress(psutil.NoSuchProcess):
            while os.path.exists(unused) and command.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_POLL_SECONDS)
        if _remove(unused):
            print(_NOTHING_SEEN, file=sys.stderr, flush=True)
    finally:
        os._exit(0)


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
