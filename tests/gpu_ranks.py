"""Run by each of two ranks that share one card and talk through gloo: python gpu_ranks.py CASE..."""

import gc
import sys
from functools import cache, partial

import lightning as L
import torch
import torch.distributed as dist
from cuda_support import Allocator, share_the_card
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from support import MIB, QUIET, Model, Watch, assert_same_bits, batches
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from teraio_lightning import TeraIOFSDPStrategy, TeraIOStrategy

GLOO = {"process_group_backend": "gloo"}
# The model has 128 MiB of weights, and a rank that shards it needs over 256 MiB beside cuBLAS's 64.
OPTIONS = GLOO | {
    "memory_budget": 256 * MIB,
    "min_tensor_size": "256KiB",
    "offload_dirs": "ssd",
    "host_memory": 0,
}
WIDTH, STEPS = 1024, 5


class Wide(Model):
    def __init__(self):
        torch.manual_seed(0)
        blocks = [
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)) for _ in range(16)
        ]
        net = nn.Sequential(nn.Embedding(256, WIDTH), *blocks, nn.Linear(WIDTH, 256))
        super().__init__(net, lambda parameters: torch.optim.AdamW(parameters, fused=True))

    def training_step(self, tokens, batch_idx):
        return super().training_step(tokens[self.global_rank :][:1], batch_idx)


class ShardsItself(Wide):
    def configure_model(self):
        for module in (*self.net, self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


def fit(strategy, model, steps, callbacks=(), resume=None):
    gc.collect()  # an earlier model would count against this one's budget
    place = {"accelerator": "cuda", "devices": 1, "num_nodes": 2, "use_distributed_sampler": False}
    trainer = L.Trainer(strategy=strategy, max_steps=steps, callbacks=list(callbacks), **place, **QUIET)
    trainer.fit(model, batches(1, length=4), ckpt_path=resume)
    return trainer


@cache
def weights_of_stock(kind):
    stock = ModelParallelStrategy(2, 1, **GLOO) if kind is ShardsItself else DDPStrategy(**GLOO)
    fit(stock, model := kind(), STEPS + 1)
    return [(p.to_local() if isinstance(p, DTensor) else p).detach().cpu() for p in model.parameters()]


def check(strategy, kind):
    """Bits, allocator retries, reads against the plan, and a save after teardown that resumes."""
    expected, ours = weights_of_stock(kind), partial(strategy, **OPTIONS)
    trainer = fit(ours(), kind(), STEPS, [watch := Watch(), allocator := Allocator()])
    trainer.save_checkpoint(path := f"{kind.__name__}-{trainer.strategy.strategy_name}")
    planned = sum(watch.session.stats.plan.prediction.ssd_read.values())
    assert all(batch.ooms == batch.flushes == 0 for batch in allocator.batches[-2:]), allocator.batches
    assert 16 * MIB < watch.steps[-1].read <= 1.2 * planned, (watch.steps, planned)
    del trainer, watch
    fit(ours(), model := kind(), STEPS + 1, resume=path)
    for parameter, stocks in zip(model.parameters(), expected, strict=True):
        if isinstance(parameter, DTensor):
            whole, parameter = parameter.shape, parameter.to_local()
            stocks = stocks.chunk(2)[dist.get_rank()] if stocks.shape == whole else stocks
        assert_same_bits(parameter, stocks)


def ddp():
    check(TeraIOStrategy, Wide)


def automatic():
    check(TeraIOFSDPStrategy, Wide)


class Meddles(Wide):
    """Each block's gather starts one block early, before these changes to its weights and to the order."""

    def training_step(self, tokens, batch_idx):
        x = self.net[0](tokens[self.global_rank :][:1])
        for number in *range(1, 15), *((16, 15) if self.global_step % 2 else (15, 16)):
            if number == 4:
                self.net[number][0].bias.data.mul_(0.5)
            x = self.net[number](x)
        return self.net[-1](x).square().mean()


def early_gathers():
    fit(DDPStrategy(**GLOO), stock := Meddles(), 3)
    fit(TeraIOFSDPStrategy(**OPTIONS), ours := Meddles(), 3)
    for parameter, expected in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_same_bits(parameter.to_local(), expected.chunk(2)[dist.get_rank()])


def fully_shard_by_hand():
    check(TeraIOFSDPStrategy, ShardsItself)


if __name__ == "__main__":
    share_the_card()
    for case in sys.argv[1:]:
        globals()[case]()
        print(f"passed {case}\n", end="", flush=True)
