"""Seeded mixes of what modules do, sharded and under DDP. Set MIXES for more, and FIRST_MIX to skip some."""

import os
import random

import torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from sharding_support import DEVICES, HIDDEN, RANK, WIDTH, Block, Model, compare, data
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

FEATURES = """accumulation averaging buffers checkpointing clipping edits experts inplace manual penalty
    predict resume routing sampling scalar ties unfreezing unseeded""".split()  # noqa: SIM905
OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01),
    lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3),  # which does not amplify rounding
    lambda parameters: torch.optim.Adamax(parameters, 0.01, eps=1e-3, foreach=True),
]


class Layer(Block):
    def __init__(self, has):
        super().__init__()
        self.has = has
        self.experts = nn.ModuleList(nn.Linear(HIDDEN, WIDTH) for _ in range(2 * ("experts" in has)))
        self.statistics = nn.BatchNorm1d(24) if "buffers" in has else nn.Identity()
        self.gain = nn.Parameter(torch.rand(())) if "scalar" in has else 1

    def forward(self, x, expert):
        hidden = F.relu(self.up(self.norm(x)), inplace="inplace" in self.has)
        return (
            x
            + self.statistics([self.down, *self.experts][expert % (1 + len(self.experts))](hidden))
            * self.gain
        )


class Mixed(Model):
    def __init__(self, seed, has):
        super().__init__(lambda: Layer(has), depth=3)
        self.seed, self.has = seed, has
        self.automatic_optimization = "manual" not in has
        self.offset = nn.Parameter(torch.zeros(WIDTH))  # so that either optimizer always has a gradient
        if "ties" in has:
            self.head.weight, self.blocks[2].up.weight = self.embed.weight, self.blocks[0].up.weight

    def body(self, x):
        choices = random.Random(f"{self.seed} {self.global_step} {len(self.seen)}")
        for block in (
            choices.choices(self.blocks, k=choices.randrange(4)) if "routing" in self.has else self.blocks
        ):
            expert = choices.randrange(3) + RANK
            x = (
                checkpoint(block, x, expert, use_reentrant=False)
                if "checkpointing" in self.has
                else block(x, expert)
            )
        return x + self.offset

    def on_train_epoch_start(self):
        self.blocks[1].requires_grad_("unfreezing" not in self.has or self.current_epoch > 0)

    def training_step(self, tokens, batch_idx):
        if self.automatic_optimization:
            return self.objective(tokens)
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(self.objective(tokens))
                if "clipping" in self.has:
                    self.clip_gradients(optimizer, 0.1)
                optimizer.step()
                optimizer.zero_grad()

    def objective(self, tokens):
        penalty = sum(p.square().sum() for p in self.parameters()) if "penalty" in self.has else 0
        return self.loss(tokens) + 1e-3 * penalty

    @torch.no_grad()
    def on_train_epoch_end(self):
        if "edits" in self.has:
            self.embed.weight[self.seed % 50 :: 7] = 0.1
            self.blocks[0].up.weight.data.clamp_(-0.1, 0.1)
        if "sampling" in self.has:
            self.seen.append(self(torch.arange(24, device=self.device)[None]))

    def configure_optimizers(self):
        make = OPTIMIZERS[self.seed % len(OPTIMIZERS)]
        if self.automatic_optimization:
            return make(self.parameters())
        rest = [p for name, p in self.named_parameters() if name not in ("embed.weight", "offset")]
        return make([self.embed.weight, *rest[::2]]), make([self.offset, *rest[1::2]])


def features_of(seed):
    """Two seeds in a row share out all features."""
    half = set(random.Random(seed // 2).sample(FEATURES, len(FEATURES) // 2))
    return set(FEATURES) - half if seed % 2 else half


def check(seed):
    has = features_of(seed)

    def scenario(side):
        def fit(ckpt_path, epochs):
            torch.manual_seed(seed + RANK * ("unseeded" in has))
            settings = {"options": {"save_distributed_checkpoint": seed % 4 < 2}, "validate": True}
            if "manual" not in has:
                settings["accumulate_grad_batches"] = 1 + ("accumulation" in has)
                settings["gradient_clip_val"] = 0.1 * ("clipping" in has)
            callbacks = [EMAWeightAveraging(decay=0.7)] * ("averaging" in has)
            return side.fit(Mixed(seed, has), ckpt_path, callbacks=callbacks, max_epochs=epochs, **settings)

        path = None
        if "resume" in has:
            fit(None, 1)
            side.last.save_checkpoint(path := side.path("mixed"))
        results = [fit(path, 2)]
        if "predict" in has:
            results.append(side.last.predict(side.last.lightning_module, data(2 * DEVICES + 1)))
        return results

    try:
        compare(scenario, 2e-5)
    except Exception as error:
        error.add_note(f"seed {seed}: {sorted(has)}")
        raise


def random_mixes():
    for seed in range(int(os.environ.get("FIRST_MIX", 0)), int(os.environ.get("MIXES", 2))):
        check(seed)
