"""How far back a plan recomputes, and through what."""

import pytest
import torch
from support import MIB, SLOW, WIDTH, Model, Net, batches, compare
from torch import nn
from torch.nn import functional as F

from teraio_lightning.gate.library import native, unseen
from teraio_lightning.torch_private import storage_at

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("quick_operators")]


class Residual(nn.Module):
    """As in a Llama, autograd keeps a wider copy of the block's input, and not the input itself."""

    def __init__(self, activation=F.silu):
        super().__init__()
        self.up, self.down, self.activation = (
            nn.Linear(WIDTH, 2 * WIDTH),
            nn.Linear(2 * WIDTH, WIDTH),
            activation,
        )

    def forward(self, x):
        wide = x.double()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).float()
        return x + self.down(self.activation(self.up(normed)))


def fit(side, *arguments, depth=16):
    net = Net(depth=0)
    net.blocks = nn.ModuleList(Residual(*arguments) for _ in range(depth)).requires_grad_(False)
    return side.fit(Model(net), batches(4, rows=4))


def test_whole_blocks_are_made_again_from_their_inputs():
    stats = compare(fit, memory_budget=6 * MIB, **SLOW).session.stats
    tensors = stats.trace.tensors
    kept = {s for r in stats.plan.recipes for s in r.sources if (tensors[s].dies or r.until) < r.until}
    assert sum(tensors[source].size == 4 * 48 * WIDTH * 4 for source in kept) >= 8
    assert stats.measured.recomputed > 2 * MIB and stats.measured.ssd_written < MIB


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x, meddles):
        result = x * torch.sigmoid(x)
        if meddles:  # as a Triton kernel would
            address, size = result.data_ptr(), result.nbytes
            unseen(lambda: x.new_empty(0).set_(storage_at(int(address), x.device, size)).mul_(0.5))
        context.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(context, gradient):
        x, result = context.saved_tensors
        return gradient * (result + torch.sigmoid(x) * (1 - result)), None


@pytest.mark.parametrize("meddles", [False, True])
def test_a_custom_function_is_recomputed_only_if_all_that_it_did_was_seen(meddles):
    watch = compare(
        lambda side: fit(side, lambda x: Swish.apply(x, meddles), depth=10), memory_budget=4 * MIB, **SLOW
    )
    stats = watch.session.stats
    replayed = {stats.trace.ops[at].name for recipe in stats.plan.recipes for at in recipe.ops}
    assert stats.recomputed and ("aten.sigmoid.default" in replayed) == (native.has_hook() and not meddles)
