"""On the CPU, the memory of dead and evicted tensors serves new ones."""

import signal

import pytest
import torch
from support import KIB, MIB, Model, assert_same_bits, compare, open_offloader

from teraio_lightning.execution import cpu_launcher as launcher
from teraio_lightning.offloader import Offloader
from teraio_lightning.operators import facts as operators
from teraio_lightning.planning.planner import make_plan

aten = torch.ops.aten
LAYOUTS = [
    lambda x: x,
    lambda x: x.permute(2, 0, 1),
    lambda x: x.transpose(1, 2),
    lambda x: x[:1].expand(x.shape),
    lambda x: x.repeat(1, 1, 2)[..., ::2],
    lambda x: x[:, :1],
]


def arguments_for(name, x, y):
    special = {
        "mm": (x[0], y[:, 0].t()),
        "addmm": (x[0, 0], x[0], y[:, 0].t()),
        "bmm": (x, y.expand(20, 20, 20)),
        "cat": ([x[None].permute(0, 3, 1, 2)] * 2, 1),  # channels last, where `x` is contiguous
        "pow": (x, 3),
        "_softmax": (x, 1, False),
        "_log_softmax": (x, 2, False),
    }
    base, overload = name.split(".")
    if base.endswith("backward"):
        return torch.broadcast_tensors(x, y)
    return special.get(base, {"Scalar": (x, 0.3), "Tensor": (x, y)}.get(overload, (x,)))


@pytest.mark.parametrize("name", operators._OUT_FORMS)
def test_a_result_in_cached_memory_has_the_bits_and_strides_of_a_fresh_one(name):
    base, overload = name.split(".")
    op = operators.describe(getattr(getattr(aten, base), overload))
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        x, y = torch.rand(2, 20, 20, 20, dtype=dtype) + 0.1
        for args in (arguments_for(name, first(x), second(y)) for first in LAYOUTS for second in LAYOUTS):
            fresh = op.kernel(*args)
            for excess in (0, 64):
                cached = torch.full((fresh.nbytes + excess,), 255, dtype=torch.uint8).untyped_storage()
                result = launcher._run_into(cached, launcher._common_dtype(args), op, args)
                assert_same_bits(result, fresh)
                assert result.stride() == fresh.stride() and result.untyped_storage().nbytes() == fresh.nbytes
                assert (result.untyped_storage() is cached) == (not excess)


def test_operators_that_promote_or_are_not_dense_allocate_for_themselves():
    x = torch.ones(2, 2)
    for args in [(x, x.double()), (x.long(), 2), (x, 1j), (x, x.to_sparse()), ([x, x.half()], 0)]:
        assert launcher._common_dtype(args) is None


def test_training_reuses_memory_within_the_budget(monkeypatch):
    totals, real = [], launcher._run_into

    def run_into(cached, *rest):
        memory = Offloader.current.memory
        totals.append(memory.registry.resident + memory.device.cache.bytes + cached.nbytes())
        return real(cached, *rest)

    monkeypatch.setattr(launcher, "_run_into", run_into)
    offloader = compare(lambda side: side.fit(Model())).offloader
    assert (
        len(totals) > 100 and max(totals) <= offloader.stats.budget + KIB and not offloader.store.device.cache
    )


@pytest.fixture
def offloading():
    with open_offloader(memory_budget=8 * MIB) as offloader:
        assert len([torch.ones(MIB // 4) for _ in range(12)]) and offloader.memory.residency.offloading
        yield offloader


def test_memory_that_anything_still_shows_is_not_reused(offloading):
    tensors = [torch.full((MIB // 4,), 7.0) for _ in range(3)]
    survivors = tensors[0][5:], tensors[1].numpy(), tensors[2].untyped_storage()
    tensors.clear()
    x = torch.ones(MIB // 4)
    for _ in range(20):
        x = x * 1.5
    assert offloading.memory.device.cache.bytes
    assert all((part == 7).all() for part in (*survivors[:2], torch.empty(0).set_(survivors[2])))


def test_ctrl_c_while_a_storage_dies_is_not_lost(offloading, monkeypatch):
    offloading.signals.watch(None)
    tensor = torch.ones(MIB // 4)
    with monkeypatch.context() as patch:
        patch.setattr(
            offloading.memory.residency, "reclaim_memory", lambda _: signal.raise_signal(signal.SIGINT)
        )
        del tensor
    with pytest.raises(KeyboardInterrupt):
        torch.ones(1)


def test_the_planner_finds_a_quarter_of_the_budget_free(monkeypatch):
    used = []

    def noting(*arguments, **options):
        memory = Offloader.current.memory
        used.append((memory.registry.resident + memory.device.cache.bytes) / memory.budget.total)
        return make_plan(*arguments, **options)

    monkeypatch.setattr("teraio_lightning.execution.plan_maker.make_plan", noting)
    compare(lambda side: side.fit(Model()), memory_budget=4 * MIB)
    assert max(used) <= 0.75
