"""The comparison that the sharding cases are: stock DDP against teraio_fsdp, in the same processes."""

import os
import sys
from dataclasses import dataclass, field
from datetime import timedelta

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from support import KIB, QUIET, STANDIN, assert_finite
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from teraio_lightning import TeraIOFSDPStrategy

ACCELERATOR = sys.argv[1]
DEVICES = int(os.environ.get("DEVICES", 2))
RANK = int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))
SHARE_A_CARD = ACCELERATOR == "cuda" and "NODE_RANK" in os.environ  # each then passes for a node
PLACE = {"devices": 1, "num_nodes": DEVICES} if SHARE_A_CARD else {"devices": DEVICES}
VOCAB, WIDTH, HIDDEN = 61, 32, 127  # odd, so that shards differ in size
WAIT = timedelta(seconds=int(os.environ.get("WAIT", 120)))
# Nothing is planned: that would take longer than the rest, and test_distributed.py covers it.
OPTIONS = {
    "memory_budget": 200 * KIB,
    "min_tensor_size": 2 * KIB,
    "offload_dirs": "ssd",
    "profile_steps": 1000,
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, HIDDEN),
            nn.Linear(HIDDEN, WIDTH),
        )

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(L.LightningModule):
    def __init__(self, block=Block, depth=2):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.seen = []  # whatever else is to be compared

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)))

    def loss(self, tokens):
        return F.cross_entropy(self(tokens).flatten(0, 1).float(), tokens.roll(-1, 1).flatten())

    def training_step(self, tokens, batch_idx):
        return self.loss(tokens)

    def validation_step(self, tokens, batch_idx):
        self.seen.append(loss := self.loss(tokens))
        self.log("val_loss", loss, sync_dist=True)

    def predict_step(self, tokens, batch_idx):
        return self(tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def data(rows=4 * DEVICES):
    return DataLoader(torch.randint(VOCAB, (rows, 24), generator=torch.Generator().manual_seed(1)), 2)


class Traffic(L.Callback):
    read = 0

    def on_train_end(self, trainer, _):
        if session := getattr(trainer.strategy, "session", None):
            traffic = session.stats.traffic
            self.read += traffic.ssd_read + traffic.host_read


@dataclass
class Side:
    """A scenario builds its trainers here."""

    sharded: bool
    traffic: Traffic = field(default_factory=Traffic)

    def trainer(self, callbacks=(), options=None, **settings):
        if self.sharded:
            strategy = TeraIOFSDPStrategy(timeout=WAIT, **OPTIONS | (options or {}))
        else:
            strategy = DDPStrategy(timeout=WAIT, find_unused_parameters=True)
        settings = {"max_epochs": 1, "num_sanity_val_steps": 0} | PLACE | QUIET | settings
        settings.setdefault("strategy", strategy)
        return L.Trainer(accelerator=ACCELERATOR, callbacks=[*callbacks, self.traffic], **settings)

    def fit(self, model, ckpt_path=None, *, validate=False, **settings):
        self.last = self.trainer(**settings)
        self.last.fit(model, data(), data(2 * DEVICES) if validate else None, ckpt_path=ckpt_path)
        assert any(isinstance(p, DTensor) for p in model.parameters()) == (self.sharded and DEVICES > 1)
        return whole(
            [model.state_dict(), [o.state_dict()["state"] for o in self.last.optimizers], model.seen]
        )

    def path(self, name):
        return f"{'sharded' if self.sharded else 'ddp'}-{name}"


def whole(tree):
    def gathered(leaf):
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return (leaf.full_tensor() if isinstance(leaf, DTensor) else leaf).detach().cpu().clone()

    return tree_map(gathered, tree)


def assert_equal(ours, stock, tolerance=0.0):
    assert_finite(stock)
    torch.testing.assert_close(ours, stock, rtol=tolerance, atol=tolerance)


def compare(scenario, tolerance=0.0):
    """A sum of two is the same in any order, so two ranks have the same bits unless their GPU is real."""
    sides, results = (Side(sharded=False), Side(sharded=True)), []
    for side in sides:
        torch.manual_seed(0)
        results.append(scenario(side))
    assert_equal(
        results[1], results[0], tolerance or 1e-4 * (DEVICES > 2 or not (ACCELERATOR == "cpu" or STANDIN))
    )
    assert sides[1].traffic.read > 0
    return results[1]


def compare_fit(make_model, tolerance=0.0, callbacks=tuple, **settings):
    return compare(lambda side: side.fit(make_model(), callbacks=callbacks(), **settings), tolerance)
