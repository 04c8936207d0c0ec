"""`teraio estimate train.py`: unchanged scripts that expect a GPU, and that write and delete files."""

import ctypes
from pathlib import Path

import pytest
from transformers import LlamaConfig

from teraio_lightning import ConfigError, estimate

SCRIPT = """
import os, shutil, subprocess, sys, torch
from transformers import AutoConfig, AutoModelForCausalLM

shutil.rmtree("out")
os.makedirs("out/logs")
open("out/logs/settings", "w").write("2")
subprocess.run("echo > beside", shell=True)
batches = int(open("out/logs/settings").read())
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1])).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
torch.save(model.state_dict(), "out/first.pt")
try:
    for step in range(100):
        for tokens in torch.randint(4096, (batches, 1, 2048), device="cuda:0"):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(tokens.to("cuda"), labels=tokens, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item(), file=open("log.txt", "a"))
finally:
    model.save_pretrained("out")
"""


def test_a_script_gets_the_answer_of_its_model_and_writes_nothing():
    LlamaConfig(num_hidden_layers=3, vocab_size=4096).save_pretrained("model")
    Path("train.py").write_text(SCRIPT)
    Path("out").mkdir()
    Path("out/result").write_text("of a real run")
    before, machine = set(Path().rglob("*")), {"gpu": "rtx3070", "host_memory": "4GB"}
    traced = estimate("train.py", arguments=["model"], **machine)
    assert set(Path().rglob("*")) == before | (set() if has_landlock() else {Path("beside")})
    named = estimate("model", precision="bf16-mixed", accumulate_grad_batches=2, **machine)
    assert traced.demand == pytest.approx(named.demand, rel=0.03) and traced.share_of_ideal < 0.9
    ideal_rates = (result.tokens_per_second / result.share_of_ideal for result in (traced, named))
    assert next(ideal_rates) == pytest.approx(next(ideal_rates), rel=0.03)
    assert "TBW lasts" in (text := str(traced)) and "of host RAM" in text


def has_landlock():
    return ctypes.CDLL(None).syscall(444, None, 0, 1) > 0


def test_a_script_that_cannot_be_traced_has_its_line_named():
    Path("train.py").write_text("import torch\nx = torch.ones(1 << 20)\nx[x > 0].sum()")
    with pytest.raises(ConfigError, match=r"(?s)depends on data.*train.py:3: x\[x > 0\]"):
        estimate("train.py")
    with pytest.raises(ConfigError, match="no script"):
        estimate("missing.py")
    with pytest.raises(ConfigError, match="Change them there"):
        estimate("train.py", lora_rank=4)
