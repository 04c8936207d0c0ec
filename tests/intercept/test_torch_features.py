"""The rest of PyTorch."""

from functools import partial

import lightning as L
import pytest
import torch
from support import MIB, TIGHT, VOCAB, WIDTH, Model, Net, Side, batches, compare, loss_of, needs_a_real_device
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from teraio_lightning import ConfigError

pytestmark = pytest.mark.any_device


def test_lora_writes_frozen_weights_once():
    import peft

    def scenario(side):
        config = peft.LoraConfig(r=2, target_modules=["qkv"])
        return side.fit(
            Model(peft.inject_adapter_in_model(config, Net(depth=6))), batches(6, rows=1, length=2)
        )

    steps = compare(scenario, memory_budget=MIB).steps
    assert all(step.written == 0 and step.read > MIB for step in steps[3:])


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(reentrant):
    def scenario(side):
        net = Net(dropout=0.1)
        net.run_block = partial(checkpoint, use_reentrant=reentrant)
        return side.fit(Model(net), batches(4))

    compare(scenario, ssd_bandwidth="200MB/s")


class Mlp(Model):
    def __init__(self):
        layers = [layer for _ in range(8) for layer in (nn.Linear(192, 192), nn.Tanh())]
        super().__init__(nn.Sequential(*layers))
        self.embed = nn.Embedding(VOCAB, 192)


def test_double_backward():
    class Penalised(Mlp):
        def training_step(self, tokens, batch_idx):
            x = self.embed(tokens)
            (slope,) = torch.autograd.grad(self.net(x).sum(), x, create_graph=True)
            return slope.square().mean()

    compare(lambda side: side.fit(Penalised(), batches(4)))


def test_torch_func():
    class Functional(Mlp):
        def training_step(self, tokens, batch_idx):
            x = self.embed(tokens)

            def energy(row):
                return torch.func.functional_call(self.net, dict(self.net.named_parameters()), row).sum()

            _, tangent = torch.func.jvp(self.net, (x,), (torch.ones_like(x),))
            return torch.func.vmap(torch.func.grad(energy))(x).square().mean() + tangent.mean()

    compare(lambda side: side.fit(Functional(), batches(4)))


def test_buffers_changed_in_place_and_channels_last():
    class Convolutional(Model):
        def __init__(self):
            stage = lambda: [nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU(inplace=True)]  # noqa: E731
            super().__init__(nn.Sequential(*(layer for _ in range(8) for layer in stage())))
            self.net.to(memory_format=torch.channels_last)
            self.register_buffer("history", torch.zeros(8, 48, 8, 8))

        def training_step(self, tokens, batch_idx):
            out = self.net(
                tokens.float()[..., None, None].expand(2, 48, 8, 8) * torch.randn(8, 8).to(self.device)
            )
            self.history.data[batch_idx] += out.detach()[0]
            return out.square().mean()

    compare(lambda side: side.fit(Convolutional(), batches(5)), memory_budget=MIB // 2, min_tensor_size=64)


@needs_a_real_device
def test_sparse_gradients():
    def scenario(side):
        net = Net()
        net.embed = nn.Embedding(VOCAB, WIDTH, sparse=True)
        return side.fit(Model(net, partial(torch.optim.SGD, lr=0.1)), batches(6), accumulate_grad_batches=2)

    compare(scenario)


def test_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    class Subclassed(Model):
        def training_step(self, tokens, batch_idx):
            if batch_idx == 0:
                self.pair = TwoTensor(
                    *(torch.full((2, 48, VOCAB), n, device=self.device) for n in (0.0, 1.0))
                )
            logits = self.net(tokens).as_subclass(Tagged)
            self.pair = self.pair * 0.5 + logits.detach().as_subclass(torch.Tensor)
            return loss_of(logits, tokens).as_subclass(torch.Tensor)

    def scenario(side):
        model = Subclassed()
        return side.fit(model), model.pair.a, model.pair.b

    compare(scenario)


def test_every_dtype():
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.uint32, torch.int64, torch.float8_e4m3fn]
    dtypes += [torch.float16, torch.bfloat16, torch.float64, torch.complex64]

    class Keeper(L.Callback):
        def on_train_batch_end(self, _, model, *__):
            earlier = getattr(self, "kept", [torch.ones(5001, 3, device=model.device)] * len(dtypes))
            mixed = [
                torch.rand(5001, 3, device=model.device) * 3 + old.conj().to(torch.complex64).real
                for old in earlier
            ]
            self.kept = [new.to(dtype).t().t() for new, dtype in zip(mixed, dtypes, strict=True)]

    def scenario(side):
        keeper = Keeper()
        return side.fit(Model(), batches(4), callbacks=[keeper]), keeper.kept

    compare(scenario)


@pytest.mark.cpu_only  # cuDNN's reserve alone is ten times this budget; tests/gpu has a larger LSTM
def test_recurrent_and_lazy_layers():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm, self.head = (
                nn.Embedding(VOCAB, 64),
                nn.LSTM(64, 64, 6),
                nn.LazyLinear(VOCAB),
            )

        def forward(self, tokens):
            return self.head(self.lstm(self.embed(tokens))[0])

    # oneDNN's workspace has no forecast, so its first allocations come as a surprise.
    compare(lambda side: side.fit(Model(Recurrent()), batches(4, length=16)), within=1.15)


@needs_a_real_device
def test_compiled_blocks_stay_compiled():
    def scenario(side):
        model = Model()
        for block in model.net.blocks:
            block.compile()
        return side.fit(model, batches(4), precision="bf16-mixed")

    trace = compare(scenario, memory_budget=3 * MIB).session.stats.trace
    names = [op.name for op in trace.ops]
    assert names.count("inductor_compiled_code") == 8 and "aten.gelu.default" not in names


def test_cuda_graphs_are_refused():
    class Capturing(Model):
        def on_train_start(self):
            torch.cuda.CUDAGraph.capture_begin(None)

    with pytest.raises(ConfigError, match="CUDA graphs"):
        Side(TIGHT).fit(Capturing())
