"""Modules whose tensors come and go by other ways than arguments and results, sharded and under DDP."""

from dataclasses import dataclass

import torch
from sharding_support import WIDTH, Block, Model, Side, compare_fit
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint


def containers_that_blocks_change():
    @dataclass
    class State:
        last: torch.Tensor

    class Skipping(Block):
        def forward(self, x, skips, *, named, state):
            skips.append(x := super().forward(x + named.get("last", 0) / 2 + state.last / 4))
            named["last"] = state.last = x.tanh()
            return x.view_as(x), skips

    class WithSkips(Model):
        def body(self, x):
            skips, named, state = [], {}, State(x.sin())
            for block in self.blocks:
                x, returned = block(x, skips, named=named, state=state)
                assert returned is skips
            return x + sum(skips) + named["last"] * state.last

    compare_fit(lambda: WithSkips(Skipping, depth=3))


def an_input_that_is_changed_in_place_or_passed_through():
    class InPlace(Block):
        def forward(self, x, bias):
            x += bias
            return super().forward(x), bias

    class Passing(Model):
        def body(self, x):
            bias = x.mean(1, keepdim=True)
            for block in self.blocks:
                x, bias = block(x, bias)
            return x

    compare_fit(lambda: Passing(InPlace, depth=3))


class Routed(Block):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 4)

    def forward(self, x):
        result = super().forward(x)
        self.logits = self.router(x.flatten(0, 1))
        return result


class Balanced(Model):
    """Its losses reach the blocks' weights through an attribute, a hook and an object."""

    def __init__(self):
        super().__init__(Routed, depth=3)
        self.features, self.policy = [], Policy()
        self.blocks[1].up.register_forward_hook(lambda *given: self.features.append(given[-1]))

    def body(self, x):
        self.action = self.policy(x := super().body(x))
        return x

    def loss(self, tokens):
        loss = super().loss(tokens) + sum(block.logits.float().square().mean() for block in self.blocks)
        return (
            loss
            + self.features.pop().float().square().mean()
            - self.action.log_prob(loss.new_ones(())).mean()
        )


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.spread = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return torch.distributions.Normal(self.mean, self.spread + x.float().square(), validate_args=False)


def side_losses():
    compare_fit(Balanced)
    compare_fit(Balanced, precision="bf16-mixed")


def side_losses_inside_checkpoints():
    class Checkpointed(Model):
        def body(self, x):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=False)
            self.balance = sum(block.logits.square().mean() for block in self.blocks)
            return x

        def loss(self, tokens):
            return super().loss(tokens) + self.balance

    compare_fit(lambda: Checkpointed(Routed))


def weights_that_are_handed_out():
    class Table(nn.Module):
        def __init__(self, hand_out, *, trains=True):
            super().__init__()
            self.table, self.hand_out = nn.Parameter(torch.randn(24, WIDTH), trains), hand_out

        def forward(self, given):
            return self.hand_out(self, given)

    class Positioned(Model):
        def __init__(self):
            super().__init__()
            self.whole = Table(lambda table, _: table.table)
            self.sliced = Table(lambda table, _: {"rows": (table.table[:1].expand(24, -1),)}, trains=False)
            self.listed = Table(lambda table, given: given.append(table.table[3]))
            self.kept = Table(lambda table, _: setattr(table, "row", table.table[5]))

        def body(self, x):
            self.listed(given := []), self.kept(None)
            with torch.no_grad():  # which does not keep a parameter from getting its gradient later
                whole = self.whole(None)
            return super().body(x * whole + self.sliced(None)["rows"][0] + given[0]) * self.kept.row

    compare_fit(Positioned, validate=True)


def a_view_of_a_weight_that_a_block_caches():
    class Caching(Block):
        row = None

        def forward(self, x):
            self.row = self.up.weight.detach()[0] if self.row is None else self.row
            return super().forward(x) + self.row

    compare_fit(lambda: Model(Caching))


def a_first_pass_in_inference_mode():
    class WithReference(Model):
        def training_step(self, tokens, batch_idx):
            with torch.inference_mode():
                reference = self.loss(tokens)
            return (self.loss(tokens) - reference.clone() / 2).square()

    compare_fit(WithReference)


def a_graph_that_is_used_twice_and_backward_called_directly():
    class Adversarial(Model):
        def training_step(self, tokens, batch_idx):
            x = self.embed(tokens)
            loss = self.head(self.body(x)).square().mean()
            self.seen.append(torch.autograd.grad(loss, x, retain_graph=True)[0])
            return loss

    compare_fit(Adversarial)


def backward_keeps_few_blocks_gathered():
    """Side losses are all added up at the end, which must not gather all blocks at once."""

    class Watched(Routed):
        def forward(self, x):
            x.register_hook(
                lambda _: counts.append(sum(not isinstance(b.up.weight, DTensor) for b in blocks))
            )
            return super().forward(x)

    class Deep(Model):
        def loss(self, tokens):
            return super().loss(tokens) + sum(block.logits.square().mean() for block in self.blocks)

    model, counts = Deep(Watched, depth=6), []
    blocks = model.blocks
    Side(sharded=True).fit(model, limit_train_batches=1)
    assert len(counts) == 6 and 1 <= max(counts) <= 2, counts
