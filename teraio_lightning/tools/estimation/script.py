"""Traces an unchanged training script, in a process that has no GPU and keeps none of its files."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

import teraio_lightning
from teraio_lightning.config import TeraIOConfig
from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends import script
from teraio_lightning.frontends.hooks import Hooks
from teraio_lightning.frontends.offloading import OffloadStats
from teraio_lightning.gate.shared import shared
from teraio_lightning.memory.budget import SLICE
from teraio_lightning.planner.trace import Trace
from teraio_lightning.session import Rank, Session
from teraio_lightning.tools.estimation.fake import FakeExecutor
from teraio_lightning.tools.estimation.roofline import Gpu
from teraio_lightning.tools.estimation.sandbox import confine_writes, treat_cuda_as_cpu
from teraio_lightning.torch_private import tree_leaves

Traced = tuple[Trace, Any, str]  # a steady step, the shapes of its first batch, and its precision


def is_script(model: Any) -> bool:
    return isinstance(model, (str, os.PathLike)) and os.fspath(model).endswith(".py")


def trace_script(path: str, arguments: Sequence[str], gpu: Gpu, budget: int) -> Traced:
    if not os.path.isfile(path):
        raise ConfigError(f"There is no script {path!r} to estimate.")
    with tempfile.TemporaryDirectory(prefix="teraio-estimate-") as folder:
        (exchange := Path(folder, "exchange")).write_bytes(pickle.dumps((gpu, budget)))
        variables = {"CUDA_VISIBLE_DEVICES": "", "WANDB_MODE": "disabled", "TMPDIR": folder}
        done = subprocess.run(
            [sys.executable, "-m", __name__, exchange, path, *arguments],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        result: Traced | str | tuple[Gpu, int] = pickle.loads(exchange.read_bytes())
    if isinstance(result, str) or len(result) == 2:
        problem = result if isinstance(result, str) else f"It ended with status {done.returncode}."
        output = done.stdout.decode(errors="replace").strip()[-2000:]
        raise ConfigError(
            f"Cannot trace {path}. {problem}" + (f"\nIts last output:\n{output}" if output else "")
        )
    return result


class _Simulation(Session):
    """A session on fake tensors with unlimited memory, which ends the process once it has a steady step."""

    def __init__(self, gpu: Gpu, budget: int, finish: Callable[[Traced], NoReturn]) -> None:
        self._gpu, self._budget, self._finish, self._batch = gpu, budget, finish, list[torch.Tensor]()
        config = TeraIOConfig.model_construct(offload_dirs="none", profile_steps=1)
        super().__init__(config, torch.device("cpu"), Rank())

    def _make_executor(self, device: torch.device, rank: Rank) -> FakeExecutor:
        self._fakes = FakeExecutor(self._gpu)
        self._fakes.memory.residency.offloading = True  # so that autocast's copies are reused as they will be
        return self._fakes

    def start_microbatch(self, batch: Any, **options: Any) -> None:
        super().start_microbatch(batch, **options)
        shared.slice_size, shared.plentiful = int(self._budget * SLICE), 0
        tensors = (leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
        self._batch = [torch.empty_like(tensor, device="meta") for tensor in tensors]

    def end_microbatch(self, **options: Any) -> None:
        super().end_microbatch(**options)
        if trace := self.stats.trace:
            trained = (p for module in self._modules for p in module.parameters() if p.requires_grad)
            in_fp32 = any(parameter.dtype == torch.float32 for parameter in trained)
            self._finish((trace, self._batch, "32-true" if in_fp32 else "bf16-true"))

    def _adopt(self) -> None:
        for module in list(self._modules):
            self._fakes.replace_weights(module)
        super()._adopt()


def _trace_here(exchange: Path, path: str, arguments: list[str]) -> None:
    def finish(result: Traced | str) -> NoReturn:
        exchange.write_bytes(pickle.dumps(result))
        sys.stdout.flush()
        os._exit(0)  # the script's own clean-up might save or upload its model

    gpu, budget = pickle.loads(exchange.read_bytes())
    session = _Simulation(gpu, budget, finish)
    hooks, stack = Hooks(session), ExitStack()
    session.on_update = hooks.loop.after_update
    run = SimpleNamespace(mark_step=hooks.loop.mark_step, stats=OffloadStats())
    vars(teraio_lightning)["offload"] = lambda **_: nullcontext(run)
    for context in (hooks.installed(), treat_cuda_as_cpu(), confine_writes(exchange.parent)):
        stack.enter_context(context)
    try:
        script.prepare(path, arguments, is_module=False)
        script.run_as_main(os.path.abspath(path))
        hooks.loop.finish()
    except SystemExit:
        pass
    except Exception as error:
        finish(_blame(error))
    finish("It ended before two steps had shown what a step does. Let it train for at least three.")


def _blame(error: Exception) -> str:
    """Names the last line of the user's own code, and the line that raised."""
    ours = str(Path(teraio_lightning.__file__).parent)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith((ours, "<"))]
    own = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix))]
    places = (f"\n  {f.filename}:{f.lineno}: {f.line}" for f in [*own[-1:], *frames[-1:]])
    return f"{type(error).__name__}: {error}{''.join(dict.fromkeys(places))}"


if __name__ == "__main__":
    _trace_here(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
