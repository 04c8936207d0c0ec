"""What tests/gpu shares: a model with tensors in the allocator's large pool, and PyTorch's counters."""

import random
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple
from unittest.mock import patch

import lightning as L
import numpy as np
import torch
from support import KIB, MIB, STANDIN, Model, Net, batches, compare

from teraio_lightning.backends import Device, integrity
from teraio_lightning.backends.cuda import CudaDevice

# The model has 110 MiB of weights and needs about 500 MiB.
BUDGET = 288 * MIB
OPTIONS = {"memory_budget": BUDGET, "min_tensor_size": "256KiB", "host_memory": "1GiB"}
DATA = partial(batches, rows=2, length=16)
SCRATCH = 256 * KIB  # for one kernel's temporaries, and for checksums


@contextmanager
def with_small_budgets(room=4 * MIB, beyond=0):
    """For budgets below cuBLAS's workspace and the allocator's smallest segment, which no cap can hold.

    So only tensors count against the budget, and the cap has `room` beyond those two. Real kernels also have
    temporaries of over a megabyte, which take pages of 20 MiB. In the cap's place, PyTorch's own peak judges
    each session on the stand-in. It may be `beyond` the budget by so many bytes more than `SCRATCH`.
    """
    # In a large segment that an earlier test has freed, a workspace would raise the cap by the whole segment.
    torch.cuda.empty_cache()
    weight = torch.ones(8, 8, device="cuda", requires_grad=True)
    # cuBLAS and cuBLASLt have a workspace for each thread, and recomputation runs on autograd's.
    weight.register_hook(lambda gradient: torch.addmm(gradient[0], gradient, gradient))
    torch.addmm(weight[0], weight, weight).sum().backward()
    torch.cuda.empty_cache()
    extra = torch.cuda.memory_reserved() + room + (0 if STANDIN else 40 * MIB)
    real_start, real_stop, allowed, excesses = CudaDevice.start, CudaDevice.stop, {}, []

    def counters(which):
        """The first includes freed blocks that await a stream, and the second is rounded up."""
        stats = torch.cuda.memory_stats()
        return np.array([stats[f"{kind}_bytes.all.{which}"] for kind in ("requested", "allocated")])

    def start(device, budget):
        real_start(device, budget + extra)
        torch.cuda.reset_peak_memory_stats()
        allowed[device] = counters("current") + budget + min(SCRATCH, budget) + beyond

    def stop(device):
        if device in allowed:
            excesses.append(min(counters("peak") - allowed.pop(device)))
        real_stop(device)

    with (
        patch.object(torch._C, "_cuda_clearCublasWorkspaces", lambda: None),  # which Lightning calls
        patch.object(integrity, "_MOST_PENDING", 32),  # or checksums alone would take half a megabyte
        patch.multiple(CudaDevice, start=start, stop=stop, overhead=Device.overhead),
    ):
        yield
    excess = max(excesses, default=0)
    assert not STANDIN or excess <= 0, f"PyTorch has counted {excess:,} bytes more than the budget allows"


def through_the_host(operator):
    """Gives a gloo collective NCCL's manners: no scratch on the card, and results in stream order."""

    def kernel(outputs, inputs, *rest):
        many = isinstance(outputs, list)
        targets, sources = (outputs, inputs) if many else ([outputs], [inputs])
        hosts = [torch.empty(t.shape, dtype=t.dtype, device="cpu", pin_memory=True) for t in targets]
        sources = [source.cpu() for source in sources]
        result = operator(*((hosts, sources) if many else (hosts[0], sources[0])), *rest)
        torch.distributed.Work.unbox(work := result if many else result[1]).wait()
        for target, host in zip(targets, hosts, strict=True):
            target.copy_(host, non_blocking=True)
        return work if many else (outputs, work)

    return kernel


@cache  # which keeps the library alive
def share_the_card():
    """For ranks that have one card between them, and so talk through gloo."""
    library = torch.library.Library("c10d", "IMPL")
    for name in ("_allgather_base_", "_reduce_scatter_base_", "allgather_into_tensor_coalesced_"):
        library.impl(
            name, through_the_host(getattr(torch.ops.c10d, name).default), "CUDA", allow_override=True
        )
    # Lightning would bind the group to the card, and torch 2.11 cannot then split it.
    torch.distributed.init_process_group("gloo")
    return library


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


def compare_on_gpu(make_model, data=None, *, options=(), callbacks=tuple, steady=2, **settings):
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
    assert not any(batch.ooms for batch in ours), ours
    for batch in ours[len(ours) - steady :]:
        assert (
            batch.ooms == batch.flushes == 0 and 0.6 * budget < batch.allocated <= batch.reserved <= budget
        ), ours
    watch.allocator = ours
    return watch
