"""What the stand-in GPU cannot run: cuDNN, flash attention, Triton, compiled blocks and bitsandbytes."""

from functools import partial

import pytest
import torch
from cuda_support import DATA, compare_on_gpu, delayed_model
from peft import LoraConfig, inject_adapter_in_model
from support import MIB, VOCAB, Model, needs_a_real_device
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import LlamaConfig, LlamaForCausalLM

pytestmark = needs_a_real_device

LONG = DATA(6, rows=4, length=256)
ROOMY = {"memory_budget": 512 * MIB}


def compare_transformer(make_model, rows=4, length=256):
    data = DATA(9, rows=rows, length=length)
    compare_on_gpu(make_model, data, options=ROOMY, precision="bf16-mixed")


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        layers = ((nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(32))
        self.embed, self.body = nn.Embedding(VOCAB, 4096), nn.Sequential(*(m for ms in layers for m in ms))
        self.head = nn.Linear(4096, VOCAB)

    def forward(self, tokens):
        images = self.embed(tokens).unflatten(-1, (64, 64)).transpose(1, 2)
        return self.head(self.body(images).transpose(1, 2).flatten(2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, 512), nn.Linear(512, VOCAB)
        self.layers = nn.ModuleList(nn.LSTM(512, 512, 2, batch_first=True, dropout=0.1) for _ in range(10))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x)[0]
        return self.head(x)


class Llama(Model):
    def __init__(self, **options):
        shape = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
        config = LlamaConfig(**shape, num_hidden_layers=8, vocab_size=VOCAB, use_cache=False, **options)
        super().__init__(LlamaForCausalLM(config))

    def training_step(self, tokens, batch_idx):
        return self.net(tokens, labels=tokens).loss


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_cudnn_convolutions_and_batch_norm(precision):
    compare_on_gpu(lambda: Model(Convolutions()), LONG, options=ROOMY, precision=precision)


def test_cudnn_lstm_with_dropout():
    compare_on_gpu(lambda: Model(Recurrent()), DATA(6, rows=8, length=64), options=ROOMY)


@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
def test_attention_with_dropout(backend):
    with sdpa_kernel(backend):
        compare_transformer(lambda: Llama(attention_dropout=0.1))


def test_cudnn_attention_without_deterministic_algorithms():
    """As users run it. Its sums have a fixed order only while a sequence is one tile long."""
    torch.use_deterministic_algorithms(False)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        compare_transformer(Llama, rows=16, length=64)


def test_blocks_compiled_to_triton():
    def make_model():
        torch.compiler.reset()
        model = delayed_model(depth=8)
        for block in model.net.blocks:
            block.mlp.compile()
        return model

    compare_transformer(make_model)


def test_ligers_triton_kernels():
    liger = pytest.importorskip("liger_kernel.transformers")

    def make_model():
        model = Llama()
        for layer in model.net.model.layers:
            layer.mlp = liger.LigerSwiGLUMLP(model.net.config)
            layer.input_layernorm, layer.post_attention_layernorm = (liger.LigerRMSNorm(768) for _ in "12")
        return model

    compare_transformer(make_model)


def test_lora_on_a_4_bit_base():
    bnb = pytest.importorskip("bitsandbytes")

    def make_model():
        model = Llama()
        model.requires_grad_(False)
        for layer in model.net.model.layers:
            for name in ("gate_proj", "up_proj", "down_proj"):
                rows, columns = getattr(layer.mlp, name).weight.shape
                quantised = bnb.nn.Linear4bit(columns, rows, False, torch.bfloat16, quant_type="nf4")
                setattr(layer.mlp, name, quantised)
        inject_adapter_in_model(LoraConfig(target_modules=["q_proj", "v_proj"]), model.net)
        return model

    compare_on_gpu(make_model, LONG, precision="bf16-mixed")


def test_an_8_bit_optimizer():
    adamw = partial(pytest.importorskip("bitsandbytes").optim.AdamW8bit, lr=1e-3)
    compare_on_gpu(partial(delayed_model, depth=8, optimizer=adamw))
