"""Every example and the GPU benchmark's script, run small. test_install.py runs minimal.py."""

import csv
import re
from pathlib import Path

import pytest
import torch
from launching import loopback
from support import ROOT, run_python
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

EXAMPLES = ROOT / "examples"
OFFLOADED = "SSD reads per step"


def run(script, *arguments, **variables):
    variables |= {"CUDA_VISIBLE_DEVICES": "", "TERAIO_OFFLOAD_DIRS": "ssd", "SCRATCH": "ssd"} | loopback()
    variables["TERAIO_MIN_TENSOR_SIZE"] = "16KiB"
    done = run_python(EXAMPLES / script, *arguments, **variables)
    return done.stdout + done.stderr


def losses(output):
    return re.findall(r"step \d+: loss ([\d.]+)", output)


@pytest.fixture
def pretrained():
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["text"], vocab_size=256)
    tokenizer.save("tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file="tokenizer.json").save_pretrained("model")
    config = LlamaConfig(hidden_size=256, intermediate_size=1024, num_hidden_layers=2, vocab_size=256)
    LlamaForCausalLM(config).bfloat16().save_pretrained("model")
    return ["--model", "model", "--steps", "2", "--length", "32"]


def test_finetune_on_a_users_file(pretrained):
    Path("text.txt").write_text("Ein Text über Speicher.\n" * 20, encoding="utf-8")
    ours = run(
        "finetune.py",
        "text.txt",
        *pretrained,
        "--budget",
        "16MiB",
        "--report",
        "plan.html",
        "--save",
        "tuned",
    )
    assert OFFLOADED in ours and "tokens a second" in ours and Path("plan.html").exists()
    assert LlamaForCausalLM.from_pretrained("tuned").num_parameters()
    assert len(losses(ours)) == 2 and losses(ours) == losses(
        run("finetune.py", "text.txt", *pretrained, "--stock")
    )


@pytest.mark.slow
def test_lora(pretrained):
    assert OFFLOADED in run("lora.py", *pretrained, "--budget", "7MiB")


@pytest.mark.slow
def test_the_chunked_loss_example(pretrained, monkeypatch):
    small = ["--batch-size=2", "--accumulate=2", "--host-memory=0"]
    assert OFFLOADED in run("chunked_loss.py", *pretrained, *small, TERAIO_MEMORY_BUDGET="16MiB")
    monkeypatch.syspath_prepend(EXAMPLES)
    from chunked_loss import chunked_loss

    hidden, head, labels = torch.randn(2, 5, 8), torch.nn.Linear(8, 9), torch.tensor([[3, 1, 4, 8, -100]] * 2)
    both = chunked_loss(hidden, head, labels, 3), torch.nn.functional.cross_entropy(head(hidden).mT, labels)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, head.weight)) for loss in both))


@pytest.mark.slow
def test_fsdp():
    assert OFFLOADED in run("fsdp.py")


@pytest.mark.slow
def test_never_fits():
    output = run("never_fits.py", "--width=512", "--layers=2", "--budget=48MiB", "--steps=2")
    assert OFFLOADED in output and "step 4: loss" in output and len(losses(output)) == 4


@pytest.mark.slow
def test_llama3_70b(pretrained):
    small = {"TERAIO_MEMORY_BUDGET": "24MiB"}
    assert OFFLOADED in run("llama3_70b.py", *pretrained, "--drives", "a", "b", "--host-memory=8MiB", **small)
    assert Path("llama3-70b.ckpt").is_dir()


def last_read(metrics):
    return int(
        [row for row in csv.DictReader(metrics.read_text().splitlines()) if row["teraio/peak_bytes"]][-1][
            "teraio/ssd_read_bytes"
        ]
    )


@pytest.mark.slow
def test_hydra_multirun():
    run(
        "hydra_app.py",
        "--multirun",
        "budget=32MiB,1GiB",
        "trainer.max_steps=2",
        "data.length=64",
        "hydra.sweep.dir=runs",
    )
    tight, roomy = (last_read(next(Path("runs", job).rglob("metrics.csv"))) for job in "01")
    assert tight > 0 == roomy


@pytest.mark.slow
def test_hydra_on_two_devices():
    output = run(
        "hydra_app.py",
        "teraio/strategy@strategy=ddp",
        "trainer.devices=2",
        "trainer.max_steps=3",
        "data.length=64",
    )
    assert OFFLOADED in output and "with 2 processes" in output


@pytest.mark.slow
def test_lightning_cli():
    run("cli.py", "fit", "--config", EXAMPLES / "cli.yaml", "--data.length=64")
    assert last_read(next(Path().rglob("metrics.csv"))) > 0 and Path("teraio-report.html").exists()
