"""Weights that were only read are not written again, and their 16-bit copies stand in for them."""

from itertools import pairwise

import lightning as L
import pytest
import torch
from support import MIB, Model, Net, batches, compare, evict_everything, needs_a_real_device, open_session

from teraio_lightning.gate.library import unseen
from teraio_lightning.torch_private import storage_at

pytestmark = pytest.mark.any_device


def casts_by_batch(trace):
    is_cast = [
        op.name == "aten._to_copy.default" and [trace.tensors[i].kind for i in op.inputs] == ["weights"]
        for op in trace.ops
    ]
    edges = [*trace.batch_starts, len(is_cast)]
    return [sum(is_cast[start:stop]) for start, stop in pairwise(edges)]


def test_a_weight_is_cast_once_a_step():
    settings = {"precision": "bf16-mixed", "accumulate_grad_batches": 3}
    watch = compare(lambda side: side.fit(Model(depth=3), batches(9), **settings))
    first, second, third = casts_by_batch(watch.session.stats.trace)
    assert first - 3 * 4 - 1 == second == third  # biases are too small to move


@pytest.mark.parametrize(
    "meddle",
    [
        lambda weight, kept: weight.data.mul_(0.5),
        lambda weight, kept: weight.bfloat16().zero_(),
        lambda weight, kept: kept.extend([weight.bfloat16(), weight.bfloat16().neg_()]),
        lambda weight, kept: kept.append(weight.t().bfloat16()),
        lambda weight, kept: kept.append(weight.half()),
    ],
    ids=["weight changed", "copy changed", "two copies", "transposed", "another type"],
)
def test_a_cast_is_made_again_if_it_could_differ(meddle):
    class Meddler(L.Callback):
        kept = property(lambda self: vars(self).setdefault("all", []))

        def on_after_backward(self, trainer, model):
            with torch.no_grad():
                meddle(model.net.blocks[0].out.weight, self.kept)

    def scenario(side):
        settings = {
            "precision": "bf16-mixed",
            "accumulate_grad_batches": 3,
            "callbacks": [meddler := Meddler()],
        }
        return side.fit(Model(depth=2), batches(9), **settings), meddler.kept

    compare(scenario)


@pytest.mark.parametrize("change", [None, "one", "swap"])
def test_a_pointer_to_a_weight_costs_a_write_only_if_it_is_written_through(change):
    with open_session(memory_budget=64 * MIB, min_tensor_size=1024) as session:
        layer = torch.nn.Linear(64, 64, bias=False, device=session.memory.registry.device)
        session.register(layer)
        expected = layer.weight.detach().flatten().tolist()
        evict_everything(session)
        written, address = session.stats.traffic.ssd_written, layer.weight.data_ptr()

        def kernel(address):
            view = layer.weight.new_empty(0).set_(storage_at(address, layer.weight.device, 4 * 64 * 64))
            if change == "one":
                view[100] = expected[100] = 7.0
            elif change == "swap":
                view[[0, 2]], expected[:3] = view[[2, 0]], expected[2::-1]

        unseen(kernel, address)
        del address
        for _ in range(20):
            layer.weight.new_ones(1)
        evict_everything(session)
        assert (session.stats.traffic.ssd_written > written) == bool(change)
        assert layer.weight.detach().flatten().tolist() == expected


@needs_a_real_device
@pytest.mark.skipif(torch.__version__ < (2, 13), reason="Inductor does not keep the graph that it compiled")
def test_compiled_blocks_leave_frozen_weights_clean_and_can_be_recomputed(quick_operators):
    def scenario(side):
        torch.compiler.reset()  # what was compiled without teraio has not kept its graph
        net = Net(dropout=0.1)
        for block in net.blocks.requires_grad_(False):
            block.compile()
        return side.fit(Model(net), batches(5))

    stats = compare(scenario, memory_budget=2 * MIB, ssd_bandwidth="50MB/s").session.stats
    regions = [op for op in stats.trace.ops if op.name == "inductor_compiled_code"]
    assert len(regions) == 8 and all(op.replayable and not op.writes for op in regions[:4])
    assert not any(stats.trace.tensors[slot].kind == "weights" for op in regions for slot in op.writes)
    assert stats.recomputed


def test_a_pointer_to_a_weight_in_the_host_tier_never_stops_the_host(monkeypatch):
    with open_session(memory_budget=64 * MIB, min_tensor_size=1024, host_memory=8 * MIB) as session:
        layer = torch.nn.Linear(64, 64, bias=False, device=session.memory.registry.device)
        session.register(layer)
        evict_everything(session)
        if session.memory.device.runs_ahead:
            monkeypatch.setattr(torch, "equal", None)
        address = int(layer.weight.data_ptr())
        unseen(
            lambda: layer.weight.new_empty(0).set_(storage_at(address, layer.weight.device, 16384)).fill_(7)
        )
        for _ in range(20):
            layer.weight.new_ones(1)
        evict_everything(session)
        assert session.stats.traffic.host_written == 2 * 16384 and layer.weight.unique().tolist() == [7]
