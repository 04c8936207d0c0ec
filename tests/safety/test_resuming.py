"""What could train and save on a machine can be loaded on it."""

from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, cpu_offload
from accelerate.state import AcceleratorState
from safetensors.torch import load_model, save_model
from support import ACCELERATOR, MIB, TIGHT, Net, adamw, assert_same_bits, batches, compare_loop, loss_of
from transformers import AutoModelForCausalLM, LlamaConfig

from teraio_lightning import ConfigError, offload

pytestmark = pytest.mark.any_device


def step(net, optimizer):
    tokens = next(iter(batches())).to(ACCELERATOR)
    loss_of(net(tokens), tokens).backward()
    optimizer.step()
    optimizer.zero_grad()


def anonymous_memory():
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10


def test_accelerate_and_safetensors_save_and_load_a_model_with_ties():
    def loop(_):
        AcceleratorState._reset_state(True)
        accelerator, net = Accelerator(cpu=ACCELERATOR == "cpu"), Net(tied=True).to(ACCELERATOR)
        net, optimizer = accelerator.prepare(net, adamw(net.parameters()))
        step(net, optimizer)
        accelerator.save_state("state")
        save_model(net, "model.safetensors")
        step(net, optimizer)
        load_model(net, "model.safetensors")
        accelerator.load_state("state")
        step(net, optimizer)
        return net.state_dict()

    # On the CPU, safetensors takes the addresses of all of a file's tensors before it writes any.
    compare_loop(loop, within=1.35 if ACCELERATOR == "cpu" else 1)
    AcceleratorState._reset_state(True)


@pytest.mark.parametrize("location", ["cpu", lambda storage, _: storage], ids=["name", "function"])
def test_a_checkpoint_is_not_held_in_ram_and_may_be_overwritten(location):
    torch.save([torch.full((2 * MIB,), float(value)) for value in range(40)], "large.pt")
    with offload(memory_budget="64MiB", offload_dirs="ssd"):
        torch.ones(1, device=ACCELERATOR)
        before = anonymous_memory()
        loaded = torch.load("large.pt", map_location=location)
        assert anonymous_memory() - before < 64 * MIB
        torch.save([], "large.pt")
        assert [(tensor.min().item(), tensor.max().item()) for tensor in loaded] == [
            (n, n) for n in range(40)
        ]


def small_llama(folder):
    sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 3}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=256, **sizes)).save_pretrained(folder)


def test_an_automatic_device_map_trains_the_whole_model():
    def loop(run):
        # Given this little memory, Accelerate would take most layers for its inference offload.
        placement = (
            {"device_map": "auto", "max_memory": {0 if ACCELERATOR == "cuda" else "cpu": MIB}} if run else {}
        )
        model = AutoModelForCausalLM.from_pretrained("model", **placement).to(ACCELERATOR)
        optimizer = adamw(model.parameters())
        for tokens in batches(2):
            model(tokens := tokens.to(ACCELERATOR), labels=tokens).loss.backward()
            optimizer.step()
        return model.state_dict()

    small_llama("model")
    # Transformers loads on several threads, whose results may arrive together.
    compare_loop(loop, within=1.05)


def test_weights_in_accelerates_inference_offload_are_refused_before_the_first_update():
    with pytest.raises(ConfigError, match="would never train"), offload(offload_dirs="ssd", **TIGHT):
        net = Net(depth=1).to(ACCELERATOR)
        cpu_offload(net.blocks[0], ACCELERATOR)
        before = net.head.weight.clone()
        step(net, adamw(net.parameters()))
    assert_same_bits(net.head.weight, before)
