"""Hugging Face models that exceed the budget, loaded as users load them."""

import re

import pytest
from cuda_support import DATA, compare_on_gpu
from huggingface_hub import snapshot_download
from support import MIB, ROOT, Model, run_python
from transformers import LlamaConfig, LlamaForCausalLM


def test_from_pretrained_beyond_the_budget():
    class Pretrained(Model):
        def __init__(self):
            super().__init__(net=False)

        def configure_model(self):
            self.net = LlamaForCausalLM.from_pretrained("model").train()
            self.net.model.layers[:-1].requires_grad_(False)

        def training_step(self, tokens, batch_idx):
            return self.net(tokens, labels=tokens).loss

    config = LlamaConfig(hidden_size=768, intermediate_size=2048, num_hidden_layers=8, vocab_size=256)
    LlamaForCausalLM(config).save_pretrained("model")
    options = {"memory_budget": 200 * MIB}
    # Both steps are unplanned, so neither counts as steady.
    compare_on_gpu(Pretrained, DATA(2, length=4), options=options, steady=0)


@pytest.mark.slow
def test_the_readmes_example_at_its_default_budget():
    try:
        model = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safet*"]
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    script = ROOT / "examples/finetune.py", "--model", model, "--steps", 3, "--length", 16
    ours, stock = (run_python(*script, *flags, TERAIO_OFFLOAD_DIRS="ssd") for flags in ([], ["--stock"]))
    assert "used: True" in ours.stderr and "SSD reads per step" in ours.stderr
    results = [re.findall(r"loss [\d.]+|weights \w+", done.stdout) for done in (ours, stock)]
    assert len(results[0]) == 4 and results[0] == results[1]
    peaks = [int(re.search(r"peak memory (\d+)", done.stdout)[1]) for done in (ours, stock)]
    assert peaks[0] < peaks[1] / 3
