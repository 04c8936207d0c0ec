"""Trains a LoRA with TRL on the paragraphs of a text file. Nothing here knows of teraio.

teraio run examples/trl_lora.py your.txt --model Qwen/Qwen3-32B
teraio run examples/trl_lora.py your.txt --model meta-llama/Llama-3.3-70B-Instruct --load-in-4bit
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--load-in-4bit", action="store_true", help="QLoRA, which needs bitsandbytes")
parser.add_argument("--length", type=int, default=4096, help="tokens in a packed sequence")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", default="trl-lora")
options = parser.parse_args()

set_seed(0)
four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
model = AutoModelForCausalLM.from_pretrained(
    options.model,
    dtype=torch.bfloat16,
    device_map="auto",
    quantization_config=BitsAndBytesConfig(**four_bits) if options.load_in_4bit else None,
)
settings = SFTConfig(
    options.output,
    max_steps=options.steps,
    max_length=options.length,
    # Join the paragraphs and cut them into full sequences, which need only the ordinary causal mask.
    packing=True,
    packing_strategy="wrapped",
    per_device_train_batch_size=1,
    learning_rate=2e-4,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
paragraphs = Dataset.from_dict({"text": options.text.read_text("utf-8").strip().split("\n\n")})
adapters = LoraConfig(r=16, target_modules="all-linear")
trainer = SFTTrainer(model, settings, train_dataset=paragraphs, peft_config=adapters)
trainer.train()
trainer.save_model()
