"""The same product under Lightning's other name."""

import pickle
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
from launching import loopback
from pytorch_lightning.cli import LightningCLI
from support import ACCELERATOR, QUIET, TIGHT, Net, adamw, assert_same_bits, batches, loss_of, run_python

import teraio_lightning as teraio


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(depth=3)

    def training_step(self, tokens, batch_idx):
        return loss_of(self.net(tokens), tokens)

    def on_train_end(self):
        session = getattr(self.trainer.strategy, "session", None)
        self.read = session and session.stats.traffic.ssd_read

    def configure_optimizers(self):
        return adamw(self.parameters())


@pytest.mark.any_device
def test_by_name_and_by_class_with_callbacks_and_a_checkpoint(monkeypatch):
    def fit(strategy, epochs, path=None, callbacks=None):
        pl.seed_everything(0, verbose=False)
        settings = QUIET | {"accelerator": ACCELERATOR, "devices": 1, "max_epochs": epochs}
        trainer = pl.Trainer(strategy=strategy, callbacks=callbacks, **settings)
        trainer.fit(module := Module(), batches(3), ckpt_path=path)
        trainer.save_checkpoint("last.ckpt")
        return module

    stock, strategy = fit("auto", 2), teraio.TeraIOStrategy(offload_dirs="ssd", **TIGHT)
    callbacks = [teraio.OffloadMonitor(), teraio.PlanReport("plan.html"), teraio.LifetimeProfiler()]
    assert fit(strategy, 1, callbacks=callbacks).read and Path("plan.html").exists()
    assert isinstance(strategy, teraio.TeraIOStrategy) and isinstance(
        strategy, pl.strategies.SingleDeviceStrategy
    )
    for name, value in TIGHT.items():
        monkeypatch.setenv(f"TERAIO_{name.upper()}", str(value))
    ours = fit("teraio", 2, "last.ckpt")
    assert ours.read
    assert_same_bits(ours.state_dict(), stock.state_dict())


def test_its_lightning_cli(monkeypatch):
    def trainer(*arguments):
        monkeypatch.setattr(sys, "argv", ["main.py", "--trainer.accelerator=cpu", *arguments])
        return LightningCLI(Module, run=False).trainer

    assert isinstance(trainer("--trainer.strategy=teraio").strategy, teraio.pl.TeraIOStrategy)
    for name in ("TeraIOStrategy", "teraio_lightning.TeraIOStrategy"):
        strategy = trainer(f"--trainer.strategy={name}", "--trainer.strategy.recompute=false").strategy
        assert isinstance(strategy, teraio.pl.TeraIOStrategy) and not strategy.config.recompute
    built = trainer(
        "--trainer.strategy=teraio_lightning.TeraIOFSDPStrategy",
        "--trainer.strategy.memory_budget=1GiB",
        "--trainer.callbacks+=teraio_lightning.OffloadMonitor",
        "--trainer.callbacks+=PlanReport",
    )
    assert type(built.strategy) is pickle.loads(pickle.dumps(teraio.pl.TeraIOFSDPStrategy))
    assert built.strategy.config.memory_budget == 1 << 30
    assert {teraio.OffloadMonitor, teraio.PlanReport} < set(map(type, built.callbacks))


def test_a_subclass_is_told_its_base():
    class Mine(teraio.TeraIOStrategy):
        pass

    with pytest.raises(teraio.ConfigError, match=r"teraio_lightning\.pl\.TeraIOStrategy"):
        pl.Trainer(strategy=Mine(), accelerator="cpu", **QUIET)


SHARDED = """
import teraio_lightning, pytorch_lightning as pl
from test_pytorch_lightning import *

def fit(strategy):
    pl.seed_everything(0, verbose=False)
    trainer = pl.Trainer(strategy=strategy, accelerator="cpu", devices=2, max_epochs=1, **QUIET)
    trainer.fit(module := Module(), batches(6))
    return module, [p.clone() for p in module.parameters()]

(module, ours), (_, stock) = fit("teraio_fsdp"), fit("ddp")
assert module.read and type(module.net.head.weight) is not type(stock[0])
assert all(a.equal(b) for a, b in zip(ours, stock, strict=True))
"""


@pytest.mark.slow
def test_sharding_with_teraio_imported_first():
    Path("train.py").write_text(f"import sys; sys.path.append({str(Path(__file__).parent)!r}){SHARDED}")
    run_python("train.py", TERAIO_MEMORY_BUDGET="2MiB", TERAIO_MIN_TENSOR_SIZE="4KiB", **loopback())
