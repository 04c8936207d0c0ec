"""`export` without any job. sharded_checkpoint_cases.py exports what training wrote."""

import argparse
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import MIB, assert_same_bits
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM

from teraio_lightning import ConfigError, export
from teraio_lightning.tools import cli

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_like_model_parallel(state, **rest):
    dcp.save({"state_dict": state}, checkpoint_id="sharded", no_dist=True)
    torch.save({"epoch": 3} | rest, "sharded/meta.pt")


def llama(width=16):
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 128}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes))


def test_the_model_is_never_in_ram(monkeypatch):
    def private_memory():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def measuring_save(*arguments):
        sizes.append(private_memory())
        save(*arguments)

    weight = torch.randn(MIB)
    save_like_model_parallel({f"layer{index}": weight for index in range(32)})
    save, sizes = torch.save, [private_memory()]
    monkeypatch.setattr(torch, "save", measuring_save)
    export("sharded", "out/model.ckpt")
    assert sizes[1] - sizes[0] < 32 * weight.nbytes / 4
    saved = torch.load("out/model.ckpt", mmap=True)
    assert (
        saved["epoch"] == 3 and [value.equal(weight) for value in saved["state_dict"].values()] == [True] * 32
    )
    assert [path.name for path in Path("out").iterdir()] == ["model.ckpt"]


def test_the_command_writes_a_hugging_face_folder(monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr("sys.argv", ["teraio", "export", "sharded", "out", "--model", "base", *arguments])
        return cli.main()

    teacher, student = llama(), llama().bfloat16()
    teacher.generation_config = GenerationConfig(max_length=7)
    teacher.save_pretrained("base")
    save_like_model_parallel(
        teacher.state_dict(prefix="teacher.") | student.state_dict(prefix="student._orig_mod.")
    )
    assert command() == 1 and "one of: teacher, student" in capsys.readouterr().err
    assert command("--attribute", "student") == 0
    loaded = LlamaForCausalLM.from_pretrained("out")
    assert_same_bits(loaded.state_dict(), student.state_dict())
    assert loaded.generation_config.max_length == 7


def test_bad_input_is_refused():
    save_like_model_parallel(llama().state_dict(prefix="net."), options=argparse.Namespace())
    Path("empty").mkdir()
    trusted = {"weights_only": False}
    for message, arguments, options in (
        ("no checkpoint at", ("missing", "out"), {}),
        ("not a complete", ("empty", "out"), {}),
        ("is a directory", ("sharded", "sharded"), {}),
        ("is a URL", ("sharded", "memory://out"), {}),
        ("weights_only=False", ("sharded", "out"), {}),
        ("every weight", ("sharded", "out"), {"model": llama(32)} | trusted),
        ("not a Transformers model", ("sharded", "out"), {"model": torch.nn.Linear(1, 1)}),
        ("no config.json", ("sharded", "out"), {"model": "empty"}),
    ):
        with pytest.raises(ConfigError, match=message):
            export(*arguments, **options)
    assert not Path("out").exists()
    export("sharded", "out", **trusted)
    assert torch.load("out", **trusted)["options"] == argparse.Namespace()
