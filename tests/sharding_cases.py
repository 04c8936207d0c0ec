"""Ordinary modules, sharded and under DDP. Every rank runs these, through run_sharding_cases.py."""

import functools
import gc
import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from lightning import Fabric
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from sharding_support import (
    ACCELERATOR,
    DEVICES,
    HIDDEN,
    OPTIONS,
    RANK,
    VOCAB,
    WIDTH,
    Block,
    Model,
    Side,
    assert_equal,
    compare,
    compare_fit,
    data,
    whole,
)
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from teraio_lightning import ConfigError
from teraio_lightning.frontends.sharding import loading
from teraio_lightning.gate.shared import status
from teraio_lightning.session import Session


class Routed(Model):
    """All ranks run the same blocks, but others in each step. None runs the last."""

    def __init__(self):
        super().__init__(depth=5)

    def body(self, x):
        for index in [(0, 1, 2), (3, 1), ()][self.global_step % 3]:
            x = self.blocks[index](x)
        dist.all_reduce(torch.ones(1, device=x.device))  # as a loss over the global batch would
        return x

    def on_after_backward(self):
        self.seen.append([p.grad is None for p in self.parameters()])


def steps_that_run_different_blocks():
    _, (state,), seen = compare_fit(Routed, max_epochs=2)
    assert seen[0][-6:] == [True] * 6 and len(state) == 2 + 4 * 6


def experts_inside_blocks():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

        def forward(self, x):
            return self.experts[RANK % 2](x)

    compare_fit(lambda: Model(Experts, 8))


def collectives_are_those_of_fsdp2():
    class Counting(Model):
        def __init__(self):
            super().__init__(depth=6)
            self.gain = nn.Parameter(torch.tensor(1.0))  # which stays whole

        def body(self, x):
            return super().body(x) * self.gain

        def on_train_batch_start(self, *_):
            self.profile = torch.profiler.profile()
            self.profile.start()

        def on_train_batch_end(self, *_):
            self.profile.stop()
            self.count = sum(event.name.startswith("c10d::") for event in self.profile.events())

    methods = dict(vars(dist.ProcessGroup)), dict(vars(DTensor))
    Side(sharded=True).fit(model := Counting(), gradient_clip_val=0.1, limit_train_batches=1)
    assert 3 * 8 <= model.count <= 3 * 8 + 4, model.count  # two gathers and a reduction for each unit
    assert methods == (dict(vars(dist.ProcessGroup)), dict(vars(DTensor)))


def adapters_stay_whole():
    class Adapted(Block):
        def __init__(self):
            super().__init__()
            self.requires_grad_(False).adapter = nn.Linear(WIDTH, 1)

        def forward(self, x):
            return super().forward(x) + self.adapter(x)

    def make():
        model = Model(Adapted, depth=4)
        model.embed.requires_grad_(False), model.head.requires_grad_(False)
        models.append(model)
        return model

    models = []
    compare_fit(make, 1e-6, gradient_clip_val=0.01, accumulate_grad_batches=2)
    assert all(isinstance(p, DTensor) != p.requires_grad for p in models[1].parameters())


def manual_optimization_with_ties_and_toggles():
    class Adversarial(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.head.weight, self.blocks[1].up = self.embed.weight, self.blocks[0].up
            self.critic, self.gain = Block(), nn.Parameter(torch.ones(WIDTH))

        def body(self, x):
            return self.critic(super().body(x) * self.gain)

        def training_step(self, tokens, batch_idx):
            for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
                with self.toggled_optimizer(optimizer):
                    self.manual_backward(sign * self.loss(tokens))
                    optimizer.step()
                    self.zero_grad()

        def configure_optimizers(self):
            rest = [p for name, p in self.named_parameters() if "critic" not in name]
            return torch.optim.Adam(rest), torch.optim.SGD(self.critic.parameters(), 0.1, 0.9)

    state, _, _ = compare_fit(Adversarial)
    assert state["head.weight"].equal(state["embed.weight"])


def changes_between_steps():
    class Edited(Model):
        def __init__(self):
            super().__init__(depth=3)

        def on_train_start(self):
            self.embed.requires_grad_(False)

        def on_validation_start(self):
            self.backup = self.head.weight.data.clone()
            self.head.weight.data.copy_(self.backup.roll(1, 0))

        def on_validation_end(self):
            self.head.weight.data.copy_(self.backup)

        @torch.no_grad()
        def on_train_epoch_end(self):
            self.embed.requires_grad_(True)
            first, second, third = self.blocks
            nn.init.orthogonal_(first.up.weight)
            nn.init.normal_(first.down.weight[3:20], std=0.1)
            first.up.bias.data[::3] = 0.5
            second.up.weight.mul_(second.up.weight.abs() > 0.05).clamp_(-0.1, 0.1)
            second.down.weight.data.copy_(F.normalize(second.down.weight.data))
            second.down.weight.T[5] += 1
            third.load_state_dict(first.state_dict())
            third.norm.weight.data *= 2
            torch._foreach_lerp_(list(third.parameters()), list(second.parameters()), 0.25)
            with torch.inference_mode():
                self.embed.weight.data[40].add_(1)
                self.embed.weight.data[3:5].mul_(self.head.weight[0])
            with torch.enable_grad():
                (probe := self.head.weight.detach().requires_grad_()).square().sum().backward()
            self.seen.append(probe.grad)
            self.to(self.device)
            self.seen.append(
                [self.embed.weight[40].clone(), first.up.weight.norm().item(), first.up.bias.tolist()]
            )

        def on_before_optimizer_step(self, optimizer):
            self.head.weight.grad[:7] = 0
            self.blocks[0].up.weight.grad = self.blocks[0].up.weight.grad.sign()
            self.blocks[1].up.bias.grad = None

    compare_fit(Edited, 1e-5, max_epochs=2, validate=True)


def unseeded_ranks_and_buffers():
    class Normed(Block):
        def __init__(self):
            super().__init__()
            self.statistics = nn.BatchNorm1d(24)
            self.register_buffer("codes", torch.randn(WIDTH, 2).T, persistent=False)

        def forward(self, x):
            return super().forward(self.statistics(x) + self.codes[0])

    def make():
        torch.manual_seed(RANK)
        return Model(Normed)

    compare_fit(make, max_epochs=2, validate=True)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


def unusual_parameters_and_layers():
    class Unusual(Model):
        def __init__(self):
            super().__init__(depth=1)
            self.temperature = nn.Parameter(torch.tensor(0.1))
            self.single = nn.Parameter(torch.ones(1, WIDTH, dtype=torch.float64))
            self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
            self.gains = nn.ParameterList(torch.ones(WIDTH) for _ in range(2))
            self.chain = nn.Sequential(
                nn.Linear(WIDTH, HIDDEN), nn.ReLU(True), nn.Linear(HIDDEN, WIDTH), nn.ReLU(True)
            )
            self.recurrent = nn.GRU(WIDTH, WIDTH, batch_first=True)
            self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
            self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
            self.normed = nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))
            self.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            self.head.weight.rate = 1e-3
            self.listed = [p for p in self.parameters() if p.requires_grad]

        def body(self, x):
            x = self.chain(self.blocks[0].forward(x))[..., self.order] * self.single.float()
            x = self.recurrent(Scale.apply(x, self.gains[0]))[0] * self.listed[0].exp()
            return self.normed(self.conv(self.attention(x, x, x)[0]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.listed, self.head.weight.rate)

    compare_fit(Unusual, 1e-5)


def parameters_outside_their_modules():
    class Penalised(Model):
        def forward(self, tokens):
            return (
                F.linear(self.body(self.embed(tokens)), self.embed.weight)
                @ self.head.weight
                @ self.head.weight.T
            )

        def training_step(self, tokens, batch_idx):
            before = sum(p.abs().sum() for p in self.parameters()) * (1 + self.global_rank)
            return 1e-4 * before + self.loss(tokens) + 1e-3 * sum(p.norm() for p in self.blocks.parameters())

    compare_fit(Penalised, 1e-5)


def gradients_that_are_read_during_backward():
    """The next block's reduction is still running then. The ranks' batches are equal, and so their means."""

    class Peeking(Model):
        def training_step(self, tokens, batch_idx):
            def peek(_):
                self.seen.append(float(self.blocks[1].down.weight.grad.abs().sum()))

            def hook_result(_, __, result):
                result.register_hook(peek)

            with self.blocks[0].up.register_forward_hook(hook_result):
                return self.loss(torch.arange(tokens.numel()).view_as(tokens).to(tokens) % 7)

    compare_fit(Peeking, 1e-5)


def checkpointing():
    class Checkpointed(Model):
        def body(self, x):
            x = checkpoint(self.blocks[0], x, use_reentrant=False)
            return checkpoint(self.blocks[1], x, use_reentrant=True)

    def scenario(side):
        strategy = {} if side.sharded else {"strategy": DDPStrategy()}
        return side.fit(Checkpointed(), precision="bf16-mixed", **strategy)

    compare(scenario)


def compiled_modules():
    def make():
        model = Model()
        model.blocks[0].compile(backend="aot_eager")
        return model

    compare_fit(make, 1e-5)


def the_network_in_hooks_and_uneven_batches():
    class Sampling(Model):
        def on_before_optimizer_step(self, optimizer):
            self.seen += [float(self.head.weight.grad.norm()), self.head.weight.sum().item()]
            self.log_dict(grad_norm(self, 2))

        @torch.no_grad()
        def on_train_epoch_end(self):
            self.seen.append(self.blocks[1](torch.ones(WIDTH, device=self.device)))
            self.seen.append(self(torch.arange(8, device=self.device)[None]))

        def on_predict_epoch_end(self):
            dist.barrier()

    def scenario(side):
        results = [side.fit(model := Sampling()), float(side.last.callback_metrics["grad_2.0_norm_total"])]
        with torch.inference_mode():
            results.append(model(torch.arange(8, device=model.device)[None]).clone())
        results.append(side.last.predict(model, data(2 * DEVICES + 1)))
        torch.save(model.state_dict(), side.path(f"state{RANK}.pt"))
        return results, torch.load(side.path(f"state{RANK}.pt"))

    compare(scenario, 1e-6)


def weight_averaging():
    compare_fit(Model, callbacks=lambda: [EMAWeightAveraging(decay=0.9)], validate=True)
    compare_fit(Model, callbacks=lambda: [StochasticWeightAveraging(1e-2, 1, 1)], max_epochs=2)


def precisions():
    class Overflowing(Model):
        def training_step(self, tokens, batch_idx):
            self.seen.append(self.trainer.precision_plugin.scaler.get_scale())
            spike = torch.inf if batch_idx == 0 else 0.0
            return self.loss(tokens) + spike * self.head.weight[-1, 0]  # in the last rank's shard only

    def scaled(side):
        plugin = MixedPrecision("16-mixed", ACCELERATOR, torch.amp.GradScaler(ACCELERATOR, 256.0))
        return side.fit(Overflowing(), plugins=[plugin], gradient_clip_val=0.1)

    assert compare(scaled, 1e-4)[2][:2] == [256, 128]
    for precision in ("bf16-true", "bf16-mixed"):
        compare_fit(lambda: Model(depth=3), precision=precision)
    for precision in ("16-mixed", "64-true"):  # on a CPU, Lightning makes the first "bf16-mixed"
        assert Side(sharded=True).trainer(precision=precision).precision.endswith(precision)


def optimizers():
    class Trust(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})

        def step(self, closure):
            closure()
            for p in self.param_groups[0]["params"]:
                p.data -= 0.01 * float(p.data.norm() / p.grad.norm()) * p.grad

    optim = torch.optim
    sharded = [
        optim.ASGD,
        optim.Adadelta,
        optim.Adagrad,
        optim.Adamax,
        optim.NAdam,
        optim.RAdam,
        optim.RMSprop,
    ]
    sharded += [functools.partial(optim.AdamW, **{kind: True}) for kind in ("foreach", "fused")]
    others = [optim.Adafactor, optim.Rprop, functools.partial(optim.LBFGS, max_iter=2), Trust, optim.Adam]

    class Many(Model):
        """An optimizer for each layer."""

        def __init__(self):
            super().__init__(lambda: nn.Linear(WIDTH, WIDTH), len(sharded + others))
            self.automatic_optimization = False
            for layer in self.blocks:
                layer.scalar = nn.Parameter(torch.tensor(1.5))
                layer.uneven = nn.Parameter(torch.rand(3, 1))
            self.blocks[-1].phases = nn.Parameter(torch.randn(3, dtype=torch.complex64))

        def body(self, x):
            x = x * self.blocks[-1].phases.abs().mean()
            return functools.reduce(
                lambda x, layer: x + layer(x).tanh() * layer.scalar * layer.uneven.mean(), self.blocks, x
            )

        def training_step(self, tokens, batch_idx):
            self.zero_grad()
            self.manual_backward(loss := self.loss(tokens))
            for optimizer in self.optimizers():
                optimizer.step(lambda: self.trainer.strategy.reduce(loss.detach().clone()))

        def configure_optimizers(self):
            return [kind(b.parameters()) for kind, b in zip(sharded + others, self.blocks, strict=True)]

    def scenario(side):
        side.fit(Many(), limit_train_batches=1)
        side.last.save_checkpoint(side.path("many"))
        result = side.fit(Many(), side.path("many"), max_epochs=2, limit_train_batches=1)
        for optimizer in side.last.optimizers[: len(sharded)]:
            for state in optimizer.state.values():
                assert all(isinstance(v, DTensor) == side.sharded for v in state.values() if v.dim())
        return result

    compare(scenario, 1e-6)  # fused kernels round the tail of a shard differently


def forward_keeps_no_whole_weight():
    class Measuring(Model):
        def training_step(self, tokens, batch_idx):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
                loss = self.loss(tokens)
            self.seen.append([t.untyped_storage().nbytes() for t in saved if t.shape == (WIDTH, HIDDEN)])
            return loss

    for precision in ("32-true", "bf16-mixed"):
        assert Side(sharded=True).fit(model := Measuring(), precision=precision)[2] == [[0, 0]] * 2
    assert len(model.head.weight.to_local()) <= VOCAB // DEVICES + 1


def no_rank_holds_more_than_its_share():
    """When it builds a model from the meta device, and when it resumes."""

    class Measuring(Model):
        def on_train_start(self):
            gc.collect()
            self.seen.append(status.peak_demand / sum(p.numel() * 4 for p in self.parameters()))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    side, path = Side(sharded=True), None
    for epochs in (1, 2):
        with torch.device("meta"):
            model = Measuring(depth=10)
        with patch.object(loading, "mapped_empty", None):  # which would put a whole tensor on the drive
            assert side.fit(model, path, max_epochs=epochs)[2][0] < 0.2 + epochs / DEVICES
        side.last.save_checkpoint(path := "share")


def reading_shards_writes_nothing():
    class Reading(Model):
        def on_train_start(self):
            for _ in range(4):
                self.seen.append(self.trainer.strategy.session.stats.traffic.ssd_written)
                with torch.no_grad():
                    for block in self.blocks:
                        block(torch.ones(WIDTH, device=self.device))

    side = Side(sharded=True)
    side.trainer(limit_train_batches=1).fit(model := Reading(depth=12), data())
    assert model.seen[1] > 0 and model.seen[3] - model.seen[2] < WIDTH * HIDDEN * 4 * 4


def an_interrupt_leaves_the_model_sharded():
    class Interrupted(Block):
        def forward(self, x):
            raise KeyboardInterrupt

    before = whole((model := Model(Interrupted)).state_dict())
    trainer = Side(sharded=True).trainer()
    with (
        patch("lightning.pytorch.trainer.call.signal"),
        patch.object(trainer.strategy, "_launcher", None),  # which would kill the other rank
        pytest.raises(SystemExit),
    ):
        trainer.fit(model, data())
    assert all(isinstance(p, DTensor) for p in model.parameters())
    assert_equal(whole(model.state_dict()), before)


def refusals():
    def refused(message, block=Block, change=lambda model: None, **methods):
        change(model := type("Refused", (Model,), methods)(block, depth=1 + (block is not Block)))
        with pytest.raises(ConfigError, match=message) as error:
            Side(sharded=True).fit(model)
        assert 'strategy="teraio"' in str(error.value) or "shape" in message

    def assign(self):
        self.head.weight.data = torch.zeros(VOCAB, WIDTH)

    def penalise(self, tokens, batch_idx):
        x = self.embed(tokens)
        return torch.autograd.grad(self.body(x).sum(), x, create_graph=True)[0].square().sum()

    def with_other_weights(self, tokens):
        halved = {name: weight / 2 for name, weight in self.blocks[0].named_parameters()}
        return self.head(torch.func.functional_call(self.blocks[0], halved, self.embed(tokens)))

    class Clamping(Block):
        def forward(self, x):
            self.down.weight.data.clamp_(-0.05, 0.05)
            return super().forward(x)

    class Assigning(Block):
        def forward(self, x):
            self.up.weight.data = torch.renorm(self.up.weight.data, 2, 0, 0.5)
            return super().forward(x)

    refused("no shape yet", change=lambda model: setattr(model, "head", nn.LazyLinear(VOCAB)))
    refused("data.copy_", on_train_start=assign)
    refused("no address", on_train_start=lambda self: self.head.weight.data_ptr())
    refused("create_graph", training_step=penalise)
    refused("functional_call", forward=with_other_weights)
    refused("blocks.0 changes a parameter", Clamping)
    refused("blocks.0 changes a parameter", Assigning)


def _ranks_that_run_different_blocks():
    """This ends the job, so it has one of its own."""

    class Diverging(Model):
        def body(self, x):
            return self.blocks[RANK](x)

    Side(sharded=True).fit(Diverging())


def batch_norm_is_synchronised_on_request():
    """Only that it is converted: `SyncBatchNorm` does not train on a CPU."""

    class Normed(Model):
        def on_fit_start(self):
            self.seen.append(isinstance(self.blocks[0], nn.SyncBatchNorm))

    model = Normed(lambda: nn.BatchNorm1d(24))
    assert Side(sharded=True).fit(model, sync_batchnorm=True, limit_train_batches=0)[2] == [True]
    assert not isinstance(model.blocks[0], nn.SyncBatchNorm)


def a_model_that_shards_itself():
    class Own(Model):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*self.blocks, nn.LayerNorm(WIDTH))
            self.register_buffer("offset", torch.full((WIDTH,), float(RANK)))

        def body(self, x):
            return self.blocks(x + self.offset)

        def configure_model(self):
            if self.device_mesh:
                for module in (*self.blocks[:-1], self.blocks, self.embed, self.head):
                    fully_shard(module, mesh=self.device_mesh["data_parallel"])

        def on_train_epoch_end(self):
            self.blocks[-1].weight.data.mul_(0.5)

    compare_fit(Own, max_epochs=2, validate=True)

    class Half(Model):
        def configure_model(self):
            fully_shard(self.head, mesh=self.device_mesh["data_parallel"])

    with pytest.raises(ConfigError, match="weight is trainable"):
        Side(sharded=True).trainer().validate(Half(), data(), verbose=False)


def fabric():
    def train(strategy):
        torch.manual_seed(0)
        fabric = Fabric(accelerator=ACCELERATOR, devices=DEVICES, strategy=strategy, precision="bf16-mixed")
        fabric.launch()
        model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), *(Block() for _ in range(4)))
        model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters()))
        for index, tokens in enumerate(fabric.setup_dataloaders(data(6 * DEVICES))):
            fabric.backward(model(tokens).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            if index < 2:  # the second step is taken back
                (fabric.load if index else fabric.save)(strategy, {"model": model, "optimizer": optimizer})
        read = Session.current and Session.current.stats.traffic.ssd_read
        assert all(isinstance(p, DTensor) == bool(read) for p in model.parameters())
        result = whole(model.state_dict())
        fabric.strategy.teardown()
        return result

    with patch.dict(os.environ, {f"TERAIO_{name.upper()}": str(value) for name, value in OPTIONS.items()}):
        assert_equal(train("teraio_fsdp"), train("ddp"))
