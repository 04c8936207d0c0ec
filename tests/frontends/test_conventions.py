"""The strategies look to other code as Lightning's own do."""

import copy
import pickle
import re
from pathlib import Path

import lightning as L
import lightning_fabric
import pytest
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from support import MIB, QUIET, TIGHT, Model, Net, batches, loss_of, run_python

import teraio_lightning as teraio
from teraio_lightning.session import Session


class Counting(teraio.TeraIOStrategy):
    calls = 0

    def training_step(self, *args):
        self.calls += 1
        return super().training_step(*args)


@pytest.mark.parametrize(("devices", "base"), [(1, SingleDeviceStrategy), (2, DDPStrategy)])
def test_it_is_ddp_only_on_several_devices(devices, base):
    strategy = Counting(find_unused_parameters=True)
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=devices, **QUIET)
    for each in (trainer.strategy, pickle.loads(pickle.dumps(strategy)), copy.deepcopy(strategy)):
        assert isinstance(each, Counting) and each.world_size == devices
        assert [isinstance(each, kind) for kind in (SingleDeviceStrategy, DDPStrategy)].count(True) == 1
        assert isinstance(each, base)


def test_a_subclass_keeps_its_overrides():
    strategy = Counting(offload_dirs="ssd", **TIGHT)
    L.Trainer(strategy=strategy, accelerator="cpu", max_epochs=1, **QUIET).fit(Model(depth=2), batches(3))
    assert strategy.calls == 3


@pytest.mark.parametrize("package", [L, lightning_fabric])
def test_fabrics_strategy_takes_options(package):
    kind = (teraio if package is L else teraio.pl).TeraIOFabricStrategy
    with pytest.raises(teraio.ConfigError, match="Did you mean 'memory_budget'"):
        kind(memory_bugdet=1)
    fabric = package.Fabric(accelerator="cpu", strategy=kind(offload_dirs="ssd", **TIGHT))
    net = fabric.setup(Net())
    for tokens in batches(2):
        fabric.backward(loss_of(net(tokens), tokens))
    stats = Session.current.stats
    fabric.strategy.teardown()
    assert stats.budget == TIGHT["memory_budget"] and stats.traffic.ssd_read > MIB and fabric.world_size == 1


APP = """
import sys, torch
assert not any(name.startswith(("lightning", "pytorch_lightning")) for name in sys.modules)
import lightning as L

class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))

    def training_step(self, x):
        return self.net(x).sum()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

trainer = L.Trainer(accelerator="cpu", strategy="teraio", max_epochs=1, barebones=True)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 256)))
print("finished")
"""


def test_the_name_needs_no_import():
    Path("app.py").write_text(APP)
    done = run_python(
        "app.py", TERAIO_MEMORY_BUDGET="3MiB", TERAIO_MIN_TENSOR_SIZE="4KiB", TERAIO_OFFLOAD_DIRS="ssd"
    )
    assert "SSD reads per step" in done.stderr


def test_a_trainer_takes_over_from_teraio_run_and_keeps_its_flags():
    Path("app.py").write_text(APP)
    flags = "--memory-budget=3MiB --min-tensor-size=4KiB --offload-dirs=ssd --stop-after=5 --report=plan.html"
    done = run_python("-m", "teraio_lightning", "run", *flags.split(), "app.py")
    assert re.search("the budget is 3.0 MiB.*stopping after step 5", done.stderr, re.DOTALL)
    assert "finished" not in done.stdout and "no training" not in done.stderr
    assert Path("plan.html").exists() and Path("teraio-plan.json").exists()


def test_a_broken_installation_does_not_break_the_import_of_pytorch():
    Path("wrapt.py").write_text("raise RuntimeError")
    assert run_python("-c", "import sys, torch; print('teraio_lightning' in sys.modules)").stdout == "True\n"
