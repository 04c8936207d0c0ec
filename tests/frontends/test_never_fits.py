"""Memory as the kernel counts it, from a model's construction through saving and resuming."""

import json

import torch
from support import MIB, run_python
from transformers import LlamaConfig, LlamaForCausalLM

SCRIPT = """
import json, threading, time, lightning as L, psutil, torch
from safetensors.torch import load_file
from support import QUIET, Model, batches
from transformers import LlamaConfig, LlamaForCausalLM
from teraio_lightning import TeraIOStrategy

def held():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared

def watch():
    while True:
        peaks[stage] = max(peaks.get(stage, 0), held() - before)
        time.sleep(0.002)

def from_safetensors():
    net = LlamaForCausalLM(LlamaConfig.from_pretrained("model"))
    net.load_state_dict(load_file("model/model.safetensors"))
    return net

class Late(Model):
    def __init__(self, build):
        super().__init__(False, lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9))
        self.build = build
    def configure_model(self):
        self.net = self.net or self.build()
    def training_step(self, tokens, batch_idx):
        return self.net(input_ids=tokens, labels=tokens).loss

def fit(build, steps=1, resume=None):
    strategy = TeraIOStrategy(memory_budget="48MiB", offload_dirs="ssd")
    trainer = L.Trainer(strategy=strategy, accelerator="cpu", max_steps=steps, **QUIET)
    trainer.fit(Late(build), batches(2, rows=1, length=4), ckpt_path=resume)
    return trainer

peaks, stage, before = {}, "converted", held()
threading.Thread(target=watch, daemon=True).start()
first = fit(lambda: LlamaForCausalLM.from_pretrained("model", dtype=torch.float32))
stage = "safetensors"
second = fit(from_safetensors)
stage = "saved"
second.save_checkpoint("model.ckpt")
stage = "resumed"
resumed = fit(from_safetensors, 2, "model.ckpt")
stage = "used"
sums = [sum(p.sum().item() for p in trainer.model.parameters()) for trainer in (first, second, resumed)]
time.sleep(0.01)
print(json.dumps([peaks, sums]))
"""


def test_a_model_is_loaded_trained_saved_resumed_and_used_without_fitting():
    config = LlamaConfig(hidden_size=1024, intermediate_size=2048, num_hidden_layers=5, vocab_size=256)
    net = LlamaForCausalLM(config).bfloat16()
    net.save_pretrained("model")
    config.dtype = torch.float32
    config.save_pretrained("model")
    peaks, sums = json.loads(run_python("-c", SCRIPT).stdout.splitlines()[-1])
    assert 4 * net.num_parameters() > 200 * MIB
    assert len(peaks) == 5 and max(peaks.values()) < 130 * MIB, peaks
    assert sums[0] == sums[1] != sums[2]
