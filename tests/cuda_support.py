"""What tests/gpu shares: a model with tensors in the allocator's large pool, and PyTorch's counters."""

import random
from functools import partial
from typing import NamedTuple

import lightning as L
import torch
from support import MIB, Model, Net, batches, compare

# The model has 110 MiB of weights and needs about 500 MiB.
BUDGET = 288 * MIB
OPTIONS = {"memory_budget": BUDGET, "min_tensor_size": "256KiB", "host_memory": "1GiB"}
DATA = partial(batches, rows=2, length=16)


def delayed_model(width=768, depth=4, **options):
    """A real GPU falls far behind the host, so that a missing wait shows as different bits."""
    model, choose = Model(Net(width, depth, dropout=0.1), **options), random.Random(0)

    def delay(*_):
        torch.cuda._sleep(choose.randrange(20_000_000))

    for block in model.net.blocks:
        block.register_forward_pre_hook(delay)
        block.out.weight.register_hook(delay)
    return model


class Counted(NamedTuple):
    ooms: int
    flushes: int
    allocated: int
    reserved: int


class Allocator(L.Callback):
    """What PyTorch counted in each batch under teraio, the first with all that came before it."""

    def __init__(self):
        self.batches = []
        torch.cuda.empty_cache()
        self.reset()

    @staticmethod
    def reset():
        torch.cuda.reset_accumulated_memory_stats()
        torch.cuda.reset_peak_memory_stats()

    def on_train_batch_end(self, *_):
        stats = torch.cuda.memory_stats()
        names = "num_ooms", "num_alloc_retries", "allocated_bytes.all.peak", "reserved_bytes.all.peak"
        now = Counted(*map(stats.get, names))
        ooms, flushes = (sum(batch[field] for batch in self.batches) for field in range(2))
        self.batches.append(now._replace(ooms=now.ooms - ooms, flushes=now.flushes - flushes))
        torch.cuda.reset_peak_memory_stats()  # but not the flushes, by which teraio knows to rebuild the pool


def compare_on_gpu(make_model, data=None, *, options=(), callbacks=tuple, steady=2, ooms=0, **settings):
    """Same bits; no OOM; the budget held; and in the last `steady` batches, no flush and most of it used."""
    options, counters = OPTIONS | dict(options), []

    def scenario(side):
        model = make_model()
        counters.append(Allocator())
        state = side.fit(model, data or DATA(5), callbacks=[*callbacks(), counters[-1]], **settings)
        return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, state)

    watch = compare(scenario, **options)
    stock, ours, budget = counters[0].batches, counters[1].batches, options["memory_budget"]
    assert max(batch.allocated for batch in stock) > budget
    assert sum(batch.ooms for batch in ours) <= ooms, ours
    for batch in ours[len(ours) - steady :]:
        assert (
            batch.ooms == batch.flushes == 0 and 0.6 * budget < batch.allocated <= batch.reserved <= budget
        ), ours
    watch.allocator = ours
    return watch
