"""Trains with libraries that we did not write, as they are, and compares the weights with stock's.

Run it by hand, in an environment that has pytest and the libraries that you name. They pin different
versions of transformers, so give each an environment of its own:

    python tests/other_libraries.py [litgpt] [llamafactory] [ms_swift] [neuralforecast]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import load_file
from support import assert_same_bits

TEXTS = [line for text in topics.values() for line in text.splitlines() if len(line) > 60][:60]
OPTIONS = {"TERAIO_MEMORY_BUDGET": "12MiB", "TERAIO_MIN_TENSOR_SIZE": "16KiB", "TERAIO_OFFLOAD_DIRS": "ssd"}
RUN = ["-m", "teraio_lightning", "run"]

LITGPT = """
import sys
from pathlib import Path
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import JSON
from litgpt.finetune.full import setup

batches = {"global_batch_size": 4, "micro_batch_size": 2}
train = TrainArgs(save_interval=4, lr_warmup_steps=2, epochs=1, max_steps=6, **batches)
data = JSON(Path("data.json"), val_split_fraction=0.1, num_workers=1)
setup(Path("base").resolve(), Path(sys.argv[1]), "32-true", data=data, train=train, eval=EvalArgs(3, 8, 2))
"""
# Both of these trainers extend Hugging Face's, and so share its flags.
TRAINER_FLAGS = """
--use_cpu true --max_steps 6 --per_device_train_batch_size 2 --gradient_accumulation_steps 2
--learning_rate 1e-3 --save_steps 3 --report_to none --disable_tqdm true --output_dir {side}
"""
LLAMAFACTORY = """
-m llamafactory.cli train --model_name_or_path base --stage sft --do_train true --finetuning_type lora
--dataset_dir . --dataset texts --template default
"""
MS_SWIFT = """
-m swift.cli.main sft --model base --model_type llama --template default --tuner_type lora
--dataset data.json --torch_dtype float32 --add_version false
"""
NEURALFORECAST = """
import sys, torch, teraio_lightning
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS
from neuralforecast.utils import AirPassengersDF

strategy = "teraio" if sys.argv[1] == "ours" else "auto"
model = NHITS(12, 24, max_steps=8, val_check_steps=4, windows_batch_size=256, strategy=strategy, logger=False)
forecaster = NeuralForecast([model], "ME")
forecaster.fit(AirPassengersDF, val_size=12)
forecast = torch.tensor(forecaster.predict()["NHITS"].to_numpy())
torch.save((forecaster.models[0].state_dict(), forecast), sys.argv[1])
"""


def save_tokenizer():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, 512, show_progress=False, special_tokens=["<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<end>", bos_token="<end>")
    tokenizer.save_pretrained("base")


def save_instructions():
    pairs = [{"instruction": text[:30], "input": "", "output": text[30:]} for text in TEXTS]
    Path("data.json").write_text(json.dumps(pairs))


def save_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    save_tokenizer()
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4, "vocab_size": 512}
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=8, **sizes)).save_pretrained("base")


def load_adapter(side):
    adapter = load_file(f"{side}/checkpoint-6/adapter_model.safetensors")
    assert all(weight.any() for weight in adapter.values()), "the adapter was not trained"
    return adapter


def litgpt():
    from litgpt import GPT, Config
    from litgpt.utils import save_config

    save_tokenizer()
    config = Config("small", block_size=512, n_layer=6, n_head=4, n_embd=256, vocab_size=512)
    save_config(config, Path("base"))
    torch.save(GPT(config).state_dict(), "base/lit_model.pth")
    save_instructions()
    Path("train.py").write_text(LITGPT)
    return "train.py {side}", RUN, lambda side: torch.load(f"{side}/final/lit_model.pth")


def llamafactory():
    save_llama()
    save_instructions()
    Path("dataset_info.json").write_text(json.dumps({"texts": {"file_name": "data.json"}}))
    return LLAMAFACTORY + TRAINER_FLAGS, RUN, load_adapter


def ms_swift():
    save_llama()
    save_instructions()
    return MS_SWIFT + TRAINER_FLAGS, RUN, load_adapter


def neuralforecast():
    Path("train.py").write_text(NEURALFORECAST)
    return "train.py {side}", [], torch.load


def python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | OPTIONS, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout + done.stderr


def compare(prepare):
    command, launcher, load = prepare()
    python(*command.format(side="stock").split())
    log = python(*launcher, *command.format(side="ours").split())
    assert_same_bits(load("ours"), load("stock"))
    moved = re.search(r"(the step needs .*)\n.*(SSD reads per step.*: [\d.]+ MiB)", log)
    assert moved, log
    print(f"{prepare.__name__}: same bits; {moved[1]}; {moved[2]}")


if __name__ == "__main__":
    for library in (litgpt, llamafactory, ms_swift, neuralforecast):
        if library.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as folder, chdir(folder):
                compare(library)
