"""Run by every rank: python distributed_cases.py ACCELERATOR CASE... Each rank checks its own results."""

import os
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from support import (
    KIB,
    MIB,
    QUIET,
    TIGHT,
    Model,
    Net,
    Watch,
    assert_same_bits,
    batches,
    loss_of,
    state_of,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from teraio_lightning import TeraIOFSDPStrategy, TeraIOStrategy

ACCELERATOR = sys.argv[1]
DEVICES, NODES = int(os.environ.get("DEVICES", 2)), int(os.environ.get("NODES", 1))
OPTIONS = TIGHT | {"offload_dirs": {0: "ssd0", 1: "ssd1"}, "memory_budget": 2.5 * MIB}
if ACCELERATOR == "cuda":  # the allocator and cuBLAS need far more than the CPU's budget, so the model grows
    OPTIONS |= {"memory_budget": 500 * MIB, "min_tensor_size": 64 * KIB, "host_memory": 128 * MIB}
SHAPE = {"width": 1024, "depth": 8} if ACCELERATOR == "cuda" else {"depth": 3}


class Uneven(Model):
    """Ranks see different shapes."""

    def __init__(self, **options):
        super().__init__(**SHAPE | options)

    def training_step(self, tokens, batch_idx):
        return super().training_step(tokens[:, : 48 - 9 * self.global_rank], batch_idx)


class Sharded(Uneven):
    policy = MixedPrecisionPolicy()

    def configure_model(self):
        for module in [*self.net.blocks, self.net]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=self.policy)


def fit(strategy, model, count=8, resume=None, **settings):
    watch = Watch()
    settings = {"max_epochs": 1, "deterministic": True, "use_distributed_sampler": False} | QUIET | settings
    trainer = L.Trainer(
        strategy=strategy,
        accelerator=ACCELERATOR,
        devices=DEVICES,
        num_nodes=NODES,
        callbacks=[watch],
        **settings,
    )
    trainer.fit(model, batches(count), batches(1), ckpt_path=resume)
    return trainer, watch


def compare(stock, ours, make_model, make_ours=None, **settings):
    """Stock comes second, since FSDP leaves its model on the GPU, where it would count against the budget."""
    runs = []
    for strategy, make in ((ours, make_ours or make_model), (stock, make_model)):
        torch.manual_seed(0)
        runs.append(fit(strategy, make(), **settings))
    assert_same_bits(*((state_of(trainer), watch.losses) for trainer, watch in runs))
    trainer, watch = runs[0]
    stats = watch.session.stats
    assert stats.traffic.ssd_read + stats.traffic.host_read > MIB and watch.steps[-1].planned
    assert stats.peak <= stats.budget * 1.1
    return trainer, watch


def ddp():
    _, watch = compare(
        DDPStrategy(), TeraIOStrategy(**OPTIONS), Uneven, accumulate_grad_batches=2, gradient_clip_val=0.5
    )
    assert watch.session.store.describe().endswith(f"ssd{os.environ.get('LOCAL_RANK', 0)}")


def ddp_options():
    options = {"gradient_as_bucket_view": True, "find_unused_parameters": True}
    compare(
        DDPStrategy(**options), TeraIOStrategy(**OPTIONS, **options), Uneven, count=4, precision="bf16-mixed"
    )


def shared_drive():
    _, watch = fit(TeraIOStrategy(**OPTIONS), Uneven(), count=3)
    assert watch.session.stats.plan.machine.ssd_read == watch.session.store.speeds[0].read / 2


def stock_fsdp(**options):
    return ModelParallelStrategy(
        **{"data_parallel_size": DEVICES * NODES, "tensor_parallel_size": 1} | options
    )


def fsdp():
    compare(
        stock_fsdp(), TeraIOFSDPStrategy(**OPTIONS), Sharded, accumulate_grad_batches=2, gradient_clip_val=0.5
    )


def fsdp_mixed_precision():
    class Mixed(Sharded):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)

    compare(stock_fsdp(), TeraIOFSDPStrategy(**OPTIONS), Mixed, count=4, precision="bf16-mixed")


def fsdp_shards_by_itself():
    class ByHand(Uneven):
        def configure_model(self):
            for module in [*self.net.blocks, self]:
                fully_shard(module, mesh=self.device_mesh["data_parallel"])
            for step in ("training_step", "validation_step"):
                register_fsdp_forward_method(self, step)

    compare(
        stock_fsdp(),
        TeraIOFSDPStrategy(**OPTIONS),
        ByHand,
        Uneven,
        count=4,
    )


def tensor_parallel():
    class Split(Model):
        def configure_model(self):
            for block in self.net.blocks:
                parallelize_module(
                    block.mlp,
                    self.device_mesh["tensor_parallel"],
                    {"0": ColwiseParallel(), "3": RowwiseParallel()},
                )

    stock, ours = (
        stock_fsdp(data_parallel_size=1, tensor_parallel_size=2),
        TeraIOFSDPStrategy(**OPTIONS, tensor_parallel_size=2),
    )
    compare(
        stock,
        ours,
        lambda: Split(Net(**SHAPE), lambda parameters: torch.optim.AdamW(parameters, foreach=False)),
        count=4,
    )


def fsdp_save():
    for name, sharded in (("sharded.ckpt", True), ("full.ckpt", False)):
        torch.manual_seed(0)
        trainer, _ = fit(
            TeraIOFSDPStrategy(**OPTIONS, save_distributed_checkpoint=sharded), Sharded(), count=1
        )
        for _ in range(2):
            trainer.save_checkpoint(name)
    assert Path("sharded.ckpt").is_dir() and not list(Path().glob(".*.ckpt.*"))


def fsdp_resume():
    for name in ("sharded.ckpt", "full.ckpt")[:DEVICES]:
        compare(stock_fsdp(), TeraIOFSDPStrategy(**OPTIONS), Sharded, count=4, resume=name, max_epochs=2)


def spawn():
    states = []
    for strategy in (DDPStrategy(start_method="fork"), TeraIOStrategy(**OPTIONS, start_method="spawn")):
        torch.manual_seed(0)
        fit(strategy, model := Reporting(), count=4)
        states.append(model.state_dict())
    assert_same_bits(*states)
    assert all(int(Path(f"read{rank}").read_text()) > MIB for rank in range(2))


class Reporting(Uneven):
    def on_train_end(self):
        if session := getattr(self.trainer.strategy, "session", None):
            Path(f"read{self.global_rank}").write_text(str(session.stats.traffic.ssd_read))


def one_rank_fails():
    class Failing(Model):
        def training_step(self, tokens, batch_idx):
            if batch_idx == 3 and self.global_rank == 1:
                raise RuntimeError("rank 1 has had enough")
            return loss_of(self.net(tokens), tokens)

    fit(TeraIOStrategy(**OPTIONS), Failing())


if __name__ == "__main__":
    for case in sys.argv[2:]:
        globals()[case]()
        print(f"passed {case}\n", end="", flush=True)
