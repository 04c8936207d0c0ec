"""The scripts of docs/recipes.md at a tiny size, with and without offloading."""

import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from PIL import Image
from safetensors.torch import load_file
from support import ROOT, assert_same_bits, needs_a_real_device
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    T5Config,
    T5EncoderModel,
)

from teraio_lightning import offload

pytestmark = [pytest.mark.any_device, needs_a_real_device]


def tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(["text"], vocab_size=257, special_tokens=["<end>"], show_progress=False)
    ends = {"eos_token": "<end>", "pad_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=trained, model_max_length=16, **ends)


def compare_script(monkeypatch, script, *arguments, budget):
    adapters = []
    for side in ("stock", "ours"):
        monkeypatch.setattr(
            sys, "argv", [script, *arguments, "--model=model", "--steps=4", f"--output={side}"]
        )
        options = {"memory_budget": budget, "min_tensor_size": "8KiB", "offload_dirs": "ssd"}
        try:
            with offload(**options) if side == "ours" else nullcontext() as run:
                names = runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
        adapters.append(load_file(next(Path(side).glob("*.safetensors"))))
    assert_same_bits(*adapters)
    assert all(weight.any() for name, weight in adapters[0].items() if "lora_B" in name)
    assert run.stats.planned and run.stats.ssd_read_bytes > run.stats.budget_bytes
    return names


def save_flux():
    from diffusers import AutoencoderKL, FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel

    clip = CLIPTextConfig(vocab_size=257, hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    widths = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "attention_head_dim": 32}
    FluxPipeline(
        FlowMatchEulerDiscreteScheduler(),
        AutoencoderKL(block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1),
        CLIPTextModel(clip),
        tokenizer(),
        T5EncoderModel(T5Config(vocab_size=257, d_model=16, d_ff=16, num_layers=1, num_heads=1)),
        tokenizer(),
        FluxTransformer2DModel(
            in_channels=4,
            num_layers=2,
            num_single_layers=2,
            num_attention_heads=2,
            axes_dims_rope=(8, 12, 12),
            **widths,
        ),
    ).save_pretrained("model")
    Path("images").mkdir()
    Image.effect_noise((20, 16), 64).save("images/one.png")


def test_lora_on_a_diffusers_transformer_with_sampling(monkeypatch):
    pytest.importorskip("diffusers")
    save_flux()
    sampling = "--size=8", "--prompt-length=16", "--sample-every=3", "--sample-steps=2"
    compare_script(monkeypatch, "diffusers_lora.py", "images", "a dog", *sampling, budget="1MiB")
    assert Path("ours/step3.png").read_bytes() == Path("stock/step3.png").read_bytes()


@pytest.mark.parametrize("flags", [(), ("--load-in-4bit",)], ids=["bf16", "4-bit"])
def test_trl_with_lora(monkeypatch, flags):
    pytest.importorskip("trl")
    torch.manual_seed(0)
    tokenizer().save_pretrained("model")
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "vocab_size": 257}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **sizes)).save_pretrained("model")
    Path("text.txt").write_text("Über RAM.\n\n" * 10, "utf-8")
    names = compare_script(monkeypatch, "trl_lora.py", "text.txt", "--length=22", *flags, budget="2MiB")
    # Ten paragraphs of ten bytes, each with its end token, fill five sequences.
    assert [len(row) for row in names["trainer"].train_dataset["input_ids"]] == [22] * 5
