"""`teraio`, LightningCLI and Hydra."""

import ctypes
import json
import sys
from importlib import metadata
from pathlib import Path

import lightning as L
import pytest
from hydra import compose, initialize_config_module
from hydra.utils import instantiate
from lightning.pytorch.cli import LightningCLI
from support import MIB, ROOT, Model, batches
from transformers import LlamaConfig

from teraio_lightning import TeraIOFSDPStrategy, TeraIOStrategy
from teraio_lightning.config import DEFAULT_HOST_SHARE
from teraio_lightning.gate.shared import orders
from teraio_lightning.memory.residency import Residency
from teraio_lightning.tools import cli, doctor


class Standalone(Model):
    def __init__(self, depth: int = 2):
        super().__init__(depth=depth)

    def train_dataloader(self):
        return batches(2)

    def on_train_end(self):
        Path("read").write_text(str(self.trainer.strategy.session.stats.traffic.ssd_read))


@pytest.fixture
def teraio(monkeypatch, capsys):
    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["teraio", *arguments])
        monkeypatch.setattr(sys, "path", list(sys.path))
        try:
            code = cli.main()
        except SystemExit as exit:
            code = exit.code
        output = "".join(capsys.readouterr())
        assert code == status, output
        return output

    return run


def test_doctor(teraio, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("LOGNAME", "ada")
    output = teraio("doctor", "--seconds=0.3", "ada/ssd", "file/ssd", "/dev/shm", status=1)
    for expected in (
        "device: ",
        "file system: ",
        "bandwidth: reads",
        "sustained writes: ",
        "transfers: ",
        "writable directory",
        "is in RAM",
        "through RAM: the same bits",
        "/ssd: the same bits",
    ):
        assert expected in output
    assert "ada" not in output and "/USER/ssd" in output


def test_doctor_notices_other_bits(teraio, monkeypatch):
    def damage(residency):
        ctypes.memset(orders.host_address, 0, 1 << 20)
        start_measuring(residency)

    start_measuring = Residency.start_measuring
    monkeypatch.setattr(Residency, "start_measuring", damage)  # as each step begins
    monkeypatch.setenv("TERAIO_OFFLOAD_DIRS", "none")
    assert "through RAM: OTHER BITS" in teraio("doctor", status=1)


def test_doctor_shows_a_drives_model_and_wear(monkeypatch):
    for folder in ("nvme0n1/device", "nvme0n1/nvme0n1p1", "bin"):
        Path(folder).mkdir(parents=True)
    Path("nvme0n1/nvme0n1p1/partition").touch()
    Path("nvme0n1/device/model").write_text("Some SSD 2TB   \n")
    log = {"nvme_smart_health_information_log": {"percentage_used": 7, "data_units_written": 10**8}}
    Path("bin/smartctl").write_text(f"#!/bin/sh\necho '{json.dumps(log)}'")
    Path("bin/smartctl").chmod(0o700)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    assert list(doctor.describe_drive(Path("nvme0n1/nvme0n1p1"))) == [
        "  drive: Some SSD 2TB",
        "  wear: 7% of its rated life, with 51.2 TB written",
    ]


def test_estimate_as_json_and_with_a_progress_bar(teraio, monkeypatch):
    LlamaConfig(num_hidden_layers=2, vocab_size=4096).save_pretrained("model")
    flags = ["model", "--gpu=RTX 3090", "--memory-budget=2GB", "--tokens=2M", "--no-advice"]
    result = json.loads(teraio("estimate", *flags, "--json"))
    assert result["training_seconds"] == pytest.approx(2e6 / 2048 * result["step_seconds"])
    assert result["drive_life_days"] == pytest.approx(1200 / result["terabytes_written_a_day"])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "tracing and planning:" in teraio("estimate", *flags)


def test_estimate_then_report(teraio):
    LlamaConfig(num_hidden_layers=2, vocab_size=4096).save_pretrained("model")
    assert "Fits" in teraio(
        "estimate", "model/config.json", "--memory-budget", "4 gib", "--batch_size=2", "--save", "plan.json"
    )
    assert "plan.html" in teraio("report", "plan.json")
    assert "a model of the GPU" in Path("plan.html").read_text()
    assert "overwrite" in teraio("report", "plan.json", "-o", "plan.json", status=1)
    assert "No such file" in teraio("report", "missing.json", status=1)
    assert "20GiB" in teraio("estimate", "model", "--memory-budget", "lots", status=1)
    assert "llama3-70b" in teraio("estimate", "--help")


CONFIG = """\
model:
  class_path: test_command_line.Standalone
trainer:
  accelerator: cpu
  max_epochs: 1
  barebones: true
  strategy:
    class_path: teraio_lightning.TeraIOStrategy
    init_args:
      memory_budget: 1.5 mib
      min_tensor_size: 4e3
      offload_dirs: {0: [ssd]}
"""


def test_fit_from_a_file_saved_on_windows_and_from_its_printed_form(teraio):
    Path("run.yaml").write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    Path("printed.yaml").write_text(printed := teraio("fit", "--config", "run.yaml", "--print_config"))
    assert (
        "recompute: null" in printed
        and teraio("fit", "--config", "printed.yaml", "--print_config") == printed
    )
    teraio("fit", "--config", "printed.yaml")
    assert int(Path("read").read_text()) > MIB


def test_fit_takes_teraios_flags_and_never_trains_without_it(teraio, monkeypatch):
    monkeypatch.setattr("teraio_lightning.config._flags", {})
    flags = ["--memory-budget", "1.5MiB", "--min-tensor-size=4000", "--offload-dirs", "ssd"]
    Path("run.yaml").write_text(CONFIG.partition("  strategy:")[0] + "  strategy: auto")
    assert "offloads nothing" in teraio("fit", "--config", "run.yaml", "--trainer.strategy=ddp", status=1)
    teraio("fit", *flags, "--config", "run.yaml")
    assert int(Path("read").read_text()) > MIB


def test_the_version(teraio):
    assert teraio("--version").split() == ["teraio", metadata.version("teraio-lightning")]
    assert f"## {metadata.version('teraio-lightning')}" in (ROOT / "CHANGELOG.md").read_text()


def test_a_misspelt_key_suggests_the_right_one(teraio):
    Path("run.yaml").write_text(CONFIG.replace("memory_budget", "memory_bugdet"))
    assert "Did you mean 'memory_budget'" in teraio("fit", "--config", "run.yaml", status=2)


def test_a_users_own_cli(monkeypatch, capsys):
    def strategy(*arguments):
        monkeypatch.setattr(sys, "argv", ["main.py", "--trainer.accelerator=cpu", *arguments])
        return LightningCLI(Standalone, run=False).trainer.strategy

    assert isinstance(strategy("--trainer.strategy=teraio"), TeraIOStrategy)
    assert (
        strategy("--trainer.strategy=TeraIOStrategy", "--trainer.strategy.start_method=spawn")._start_method
        == "spawn"
    )
    sharding = strategy("--trainer.strategy=TeraIOFSDPStrategy", "--trainer.strategy.offload_dirs=[/a,/b]")
    assert sharding.config.offload_dirs == (Path("/a"), Path("/b"))
    with pytest.raises(SystemExit):
        strategy("--trainer.strategy.help=teraio_lightning.TeraIOStrategy")
    assert "Smaller storages stay resident" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("group", "kind", "host_memory"),
    [
        ("ssd", TeraIOStrategy, 0),
        ("mixed", TeraIOStrategy, DEFAULT_HOST_SHARE),
        ("ddp", TeraIOStrategy, None),
        ("fsdp", TeraIOFSDPStrategy, None),
    ],
)
def test_hydra_groups(group, kind, host_memory):
    overrides = [
        f"+teraio/strategy@strategy={group}",
        "strategy.memory_budget=2e10",
        "strategy.offload_dirs=[/a,/b]",
    ]
    with initialize_config_module("teraio_lightning.configs", version_base="1.3"):
        strategy = instantiate(compose(overrides=overrides).strategy)
    assert isinstance(L.Trainer(strategy=strategy, accelerator="cpu", barebones=True).strategy, kind)
    assert (strategy.config.memory_budget, strategy.config.host_memory) == (2 * 10**10, host_memory)
    assert strategy.config.offload_dirs == (Path("/a"), Path("/b"))
