"""The core, without any framework."""

import inspect

from support import run_python

from teraio_lightning import estimate
from teraio_lightning.tools import cli

PLAIN_LOOP = """
import sys
from contextlib import closing, nullcontext

sys.modules["lightning"] = None  # importing it now raises

import torch

from teraio_lightning.config import TeraIOConfig
from teraio_lightning.session import Session


def train(session=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(m for _ in range(8) for m in (torch.nn.Linear(256, 256), torch.nn.Tanh())))
    optimizer, planned = torch.optim.AdamW(model.parameters()), []
    if session:
        session.register(model, [optimizer])
    for index, batch in enumerate(torch.randn(10, 64, 256)):
        with session.batch(batch, window=2) if session else nullcontext():
            model(batch).square().mean().backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        planned.append(session and session.stats.plan is not None)
    return list(model.parameters()), planned


config = TeraIOConfig.from_options(
    memory_budget="3MiB", min_tensor_size="16KiB", offload_dirs="ssd", plan_file="plan.json"
)
stock, _ = train()
for profiled_batches in (3, 0):
    with closing(Session(config, torch.device("cpu"))) as session:
        ours, planned = train(session)
    stats = session.stats
    assert all(map(torch.equal, ours, stock)) and planned.count(False) == profiled_batches, planned
    assert stats.steps == 5 and len(stats.trace.batch_starts) == 2
    assert stats.traffic.ssd_read > 10 * stats.budget and stats.peak <= stats.budget
"""


def test_a_plain_loop_trains_and_reuses_its_plan_with_lightning_blocked():
    run_python("-c", PLAIN_LOOP)


def test_help_imports_neither_pytorch_nor_lightning():
    done = run_python(
        "-X", "importtime", "-c", "from teraio_lightning.tools.cli import main; main()", "--help"
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "estimate" in done.stdout and "argparse" in imported and not imported & {"torch", "lightning"}


def test_help_shows_the_defaults_of_estimate():
    parameters = inspect.signature(estimate).parameters
    flags = {*cli.ESTIMATE_OPTIONS, "model", "batch", "step", "recompute", "override_checkpointing"}
    flags |= {"chunked_loss", "gradient_checkpointing", "load_in_4bit"}
    assert flags == set(parameters)
    for name, text in cli.ESTIMATE_OPTIONS.items():
        assert parameters[name].default is None or str(parameters[name].default) in text


def test_the_strategies_are_registered_when_lightning_is_imported_later():
    script = """
import teraio_lightning, lightning
for name, kind in (("teraio", "TeraIOStrategy"), ("teraio_fsdp", "TeraIOFSDPStrategy")):
    strategy = lightning.Trainer(strategy=name, accelerator="cpu", logger=False).strategy
    assert isinstance(strategy, getattr(teraio_lightning, kind))
assert teraio_lightning.callbacks.PlanReport is teraio_lightning.PlanReport"""
    run_python("-c", script)
