"""Living with PyTorch's caching allocator: fragmentation, memory that no operator shows, and refusals."""

import copy
import csv
import gc
import random
import re
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
from cuda_support import BUDGET, DATA, OPTIONS, Allocator, compare_on_gpu, delayed_model
from lightning.pytorch.loggers import CSVLogger
from support import MIB, Side, compare, evict_everything, open_session

from teraio_lightning import BudgetError, OffloadMonitor, offload
from teraio_lightning.backends.cuda_allocator import CachingAllocator
from teraio_lightning.gate.library import unseen
from teraio_lightning.gate.shared import orders, status
from teraio_lightning.memory.compaction import Compactor
from teraio_lightning.memory.manager import MemoryManager
from teraio_lightning.runtime.forecast import forecast
from teraio_lightning.runtime.operators import Operator
from teraio_lightning.runtime.shortfalls import Shortfalls
from teraio_lightning.session import Session
from teraio_lightning.torch_private import allocator_settings, new_storage, set_allocator_settings, storage_of

CUDA = torch.device("cuda")


@contextmanager
def offloading(**options):
    with open_session(**OPTIONS | options) as opened:
        Allocator.reset()
        yield opened


def refusals():
    stats = torch.cuda.memory_stats()
    return stats["num_ooms"], stats["num_alloc_retries"]


def filled(megabytes, value=0.0):
    return torch.full((int(megabytes * MIB) // 4,), float(value), device="cuda")


def fill_the_budget():
    return [filled(8, value) for value in range(BUDGET // (8 * MIB) + 4)]


def holds(tensor, value):
    return tensor.min().item() == tensor.max().item() == value


def churn(seed, side_stream=None):
    """Tensors of very different sizes come and go, and each keeps its value."""
    choose, live = random.Random(seed), {}
    with offloading():
        for value in range(200):
            if value == 80:
                Allocator.reset()
            live[value] = filled(choose.choice([1.5, 2.25, 3, 5, 7.5, 11, 11, 40]), value)
            if side_stream and value % 10 == 0:
                side_stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side_stream):
                    assert holds(filled(3, value) + 1, value + 1)
            if len(live) > 45:
                del live[choose.choice(list(live))]
            assert holds(live[earlier := choose.choice(list(live))], earlier)
        assert torch.cuda.max_memory_allocated() > 0.7 * BUDGET
        counts = refusals()
        assert all(holds(tensor, value) for value, tensor in live.items())
        live.clear()
    return counts


@pytest.mark.parametrize("seed", range(3))
def test_compaction_prevents_flushes(seed):
    assert churn(seed, torch.cuda.Stream() if seed == 2 else None) == (0, 0)


@pytest.mark.parametrize("has_holes", [False, True])
def test_the_pool_leaves_the_others_their_share_before_anything_has_moved(has_holes):
    with torch.cuda.stream(torch.cuda.Stream()):
        elsewhere = filled(40)  # as much as the buffers for GPUDirect Storage take
    with offloading() as opened:
        kept = [filled(4) for _ in range(48 if has_holes else 64)]
        if has_holes:  # which none of the later tensors fit
            del kept[::2]
            kept += [filled(7) for _ in range(8)]
        allocator = opened.memory.device.allocator
        assert not allocator.is_oversized(allocator.segments())  # for the share that it could know of
        small = [filled(0.5) for _ in range(24)]
        assert refusals() == (0, 0)
        assert all(holds(tensor, 0) for tensor in (elsewhere, *kept, *small))
        del kept, small


def test_without_compaction_the_same_work_flushes(monkeypatch):
    monkeypatch.setattr("teraio_lightning.memory.manager.Compactor", lambda *_: None)
    assert churn(0)[1] > 0


def test_compaction_evicts_what_is_needed_last_wherever_it_lies(monkeypatch):
    late = set()
    monkeypatch.setattr(MemoryManager, "_time_to_use", lambda _, record: 1000 if record in late else 10)
    with offloading() as opened:
        fill_the_budget()  # which starts offloading
        memory, pairs = opened.memory, []
        memory.exclusively(memory.residency.collect)
        while status.resident + 12 * MIB < orders.limit:
            pairs.append((filled(8, len(pairs)), filled(4)))
        kept = [large for large, _ in pairs]
        del pairs  # leaves holes that are too small for any of them
        records = [memory.registry.find(storage_of(tensor)) for tensor in kept]
        late.update(records[::2])
        here = [record for record in records if not record.state]
        assert holds(filled(56, 1), 1)
        assert set() < {record for record in here if record.state} <= late
        assert all(holds(tensor, value) for value, tensor in enumerate(kept))


def test_the_user_may_empty_the_cache():
    class Emptier(L.Callback):
        def on_train_batch_start(self, *_):
            torch.cuda.empty_cache()

    compare_on_gpu(delayed_model, callbacks=lambda: [Emptier()])


@pytest.mark.parametrize(
    ("theirs", "expandable"),
    [("", True), ("expandable_segments:False", False), ("max_split_size_mb:64", True)],
)
def test_the_users_settings_are_respected(theirs, expandable):
    before, _ = allocator_settings()
    set_allocator_settings(theirs)
    torch.cuda.set_per_process_memory_fraction(0.75)
    try:
        split = torch.cuda.memory_stats()["max_split_size"]
        with offloading():
            assert allocator_settings()[1] == expandable
            assert torch.cuda.memory_stats()["max_split_size"] == split
            assert all(holds(tensor, value) for value, tensor in enumerate(fill_the_budget()))
        assert allocator_settings() == (theirs, False)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.75)
    finally:
        set_allocator_settings(before)
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_memory_that_nobody_has_written_costs_nothing():
    with offloading() as opened:
        warm_up = torch.empty(3 * BUDGET, dtype=torch.uint8, device="cuda")
        assert warm_up.is_cuda
        del warm_up
        tensors = [torch.empty(5, 2 * MIB, device="cuda") for _ in range(12)]
        tensors += [torch.empty_like(tensors[0].t()), tensors[0].new_empty(10 * MIB)]
        assert not any(opened.stats.traffic) and tensors[-2].stride() == (1, 2 * MIB)
        for value, tensor in enumerate(tensors[:-1]):
            tensor[:].fill_(value)
        assert all(holds(tensor, value) for value, tensor in enumerate(tensors[:-1]))
        assert refusals()[0] == 0
    assert holds(tensors[-1].fill_(3), 3)  # which was first used after the session


def test_tensors_from_data_make_room_like_any_other():
    with offloading():
        kept = fill_the_budget()
        made = torch.tensor(torch.ones(20 * MIB).numpy(), device="cuda")
        assert holds(made, 1) and holds(kept[0], 0) and refusals()[0] == 0


def test_copied_and_loaded_tensors_may_exceed_the_budget():
    with offloading():
        tensors = fill_the_budget()
        torch.save(copy.deepcopy(tensors), "tensors.pt")
        assert all(holds(tensor, value) for value, tensor in enumerate(torch.load("tensors.pt")))
        assert refusals()[0] == 0


@pytest.mark.parametrize(("device", "size"), [("cuda", 400), ("cuda:0", 400), ("cpu", 0)])
def test_the_forecast_knows_a_device_without_an_index(device, size):
    ones = Operator.named("aten::ones")
    assert forecast(ones, ([100],), {"device": torch.device(device)}, torch.device("cuda:0")) == size


@contextmanager
def as_kernel(name, kernel):
    """Takes the place of one of PyTorch's own kernels, inside which the gate sees nothing."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            library.impl(name, kernel, "CUDA")
        yield


def take(size):
    torch.empty(size, dtype=torch.uint8, device="cuda")


def hungry(x, workspace):
    def kernel(x, generator=None):
        noise = torch.rand_like(x)
        take(workspace)
        return x + noise

    with as_kernel("poisson", kernel):
        return torch.poisson(x)


def counting(count, workspace):
    """Like BatchNorm, it updates its statistics and then wants more memory."""

    def kernel(count, *_):
        count += 1
        take(workspace)
        return count

    with as_kernel("renorm_", kernel):
        count.renorm_(1, 0, 1)


def settling(x, workspace, thread=None):
    """Like cuDNN, it does without a workspace that it cannot have, and its thread goes on doing so."""

    def kernel(x, *_):
        try:
            take(workspace)
        except torch.OutOfMemoryError:
            thread.has_settled = True
        return x + 1 + hasattr(thread, "has_settled")

    thread = thread or threading.local()
    with as_kernel("cudnn_convolution", kernel):
        return torch.cudnn_convolution(x, x, [0], [1], [1], 1, False, False, False)


def test_an_extensions_operator_gets_room_for_what_it_allocates():
    @torch.library.custom_op("teraio_tests::greedy", mutates_args=["count"])
    def greedy(count: torch.Tensor) -> None:
        count += 1
        take(150 * MIB)

    with offloading():
        kept, count = fill_the_budget(), filled(4)
        greedy(count)
        assert refusals()[0] == 0 and holds(count, 1) and holds(kept[0], 0)


def test_a_foreach_operator_that_is_refused_memory_is_never_applied_twice(monkeypatch):
    def kernel(tensors, amount):
        tensors[0] += amount
        take(150 * MIB)

    with offloading(), as_kernel("_foreach_add_.Scalar", kernel):
        kept = fill_the_budget()
        monkeypatch.setattr(Shortfalls, "is_hopeless", lambda *_: bool(kept))
        with pytest.raises(BudgetError, match="_foreach_add_"):
            torch._foreach_add_(tensors := [kept[-1].zero_()], 1)
        monkeypatch.undo()
        assert holds(tensors[0], 1)


def test_a_recurrent_layers_reserve_gets_room():
    def kernel(x, *_):
        return x.clone(), x.clone(), x.clone(), filled(40, 7), x.new_empty(0)

    with offloading(), as_kernel("_cudnn_rnn", kernel):
        x, dropout_state = torch.ones(1, 1, 8, device="cuda"), filled(2)
        settings = 2, 8, 0, 1, False, 0.1, True, False, []
        reserves = [torch._cudnn_rnn(x, [x], 4, x, x, x, *settings, dropout_state)[3] for _ in range(10)]
        assert refusals()[0] == 0 and all(holds(reserve, 7) for reserve in reserves)


def test_a_workspace_is_planned_for():
    def make_model():
        model = delayed_model()
        model.register_buffer("count", torch.zeros(4))
        model.on_after_backward = lambda: counting(model.count, 100 * MIB)
        return model

    watch = compare_on_gpu(make_model)
    stats = watch.session.stats
    assert any(tensor.name == "workspace" and tensor.size > 64 * MIB for tensor in stats.trace.tensors)
    assert watch.allocator[-1].allocated > 0.75 * BUDGET


@pytest.mark.parametrize("size", [0.01, 4])
def test_an_operator_that_has_written_gets_its_workspace(size):
    with offloading():
        kept, count = fill_the_budget(), filled(size)
        counting(count, 150 * MIB)
        assert refusals() == (0, 0) and holds(count, 1) and holds(kept[0], 0)


def test_what_a_kernel_has_freed_again_takes_no_room():
    def kernel(x, generator=None):
        for _ in range(20):
            take(60 * MIB)
        return x + 1

    with offloading() as opened, as_kernel("poisson", kernel):
        kept = [filled(8) for _ in range(12)]
        assert holds(torch.poisson(kept[0]), 1) and not any(opened.stats.traffic)


@pytest.mark.parametrize("way", ["storage", "raw", "inductor", "resize"])
def test_an_allocation_outside_any_operator_gets_room(way):
    older = torch.ones(8, device="cuda")
    allocate = {
        "storage": lambda size: new_storage(size, CUDA),
        "raw": lambda size: torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(size)),
        "inductor": lambda size: torch._C._dynamo.guards._empty_strided_cuda((size,), (1,), torch.uint8),
        "resize": lambda size: torch._C.StorageBase.resize_(older.untyped_storage(), size),
    }[way]
    with offloading():
        kept = fill_the_budget()
        allocate(100 * MIB)
        assert refusals() == (0, 0) and all(holds(tensor, value) for value, tensor in enumerate(kept))


def test_the_allocator_is_pytorchs_own_again_afterwards():
    with offloading():
        before = torch.cuda.memory_allocated()
        tensor = filled(8)
        assert (
            torch.cuda.memory_allocated() == before + 8 * MIB
            and torch.cuda.get_allocator_backend() == "native"
        )
        blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
        assert int(tensor.data_ptr()) in [block["address"] for block in blocks]
        assert torch._C._has_Standard_Deleter(tensor.untyped_storage()._cdata)  # as IPC and side streams need
    with pytest.raises(torch.OutOfMemoryError) as error:
        new_storage(1 << 40, CUDA)
    assert not isinstance(error.value, BudgetError)


def test_a_pass_inside_the_users_pool_gets_room_and_fetches_nothing_into_it():
    with offloading():
        kept, pool = fill_the_budget(), torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            made = filled(30, 7)
            assert all(holds(tensor, value) for value, tensor in enumerate(kept))
        assert sum(segment["total_size"] for segment in pool.snapshot()) < 48 * MIB and pool.use_count() == 1
        assert holds(made, 7) and all(holds(tensor, value) for value, tensor in enumerate(kept))
        del made, pool


@contextmanager
def scattered_operands():
    """Each keeps a page of 20 MiB from being given back, and no large block fits between them."""
    with offloading(host_memory=0) as opened:
        orders.slice_size = BUDGET
        yield [filled(2) for _ in range(100)][::10]
        evict_everything(opened)


def test_an_operators_own_inputs_are_repacked_as_a_last_resort():
    def increment_all(tensors, *_):
        take(150 * MIB)
        return [tensor + 1 for tensor in tensors]

    with scattered_operands() as tensors, as_kernel("_foreach_add.Scalar", increment_all):
        assert all(holds(tensor, 1) for tensor in torch._foreach_add(tensors, 1)) and refusals()[0]


def test_a_repeated_operator_draws_the_same_numbers(monkeypatch):
    torch.manual_seed(0)
    expected, refuse = hungry(filled(0.01), 0).cpu(), [True]
    with offloading():
        kept = fill_the_budget()
        monkeypatch.setattr(Shortfalls, "is_hopeless", lambda *_: refuse and refuse.pop())
        torch.manual_seed(0)
        assert torch.equal(hungry(filled(0.01), 150 * MIB).cpu(), expected) and not refuse and kept


def test_what_eviction_cannot_cure_names_the_budget():
    with offloading(), pytest.raises(BudgetError, match=r"one operator needs.*poisson.*Set memory_budget"):
        hungry(filled(1), BUDGET)


def test_an_operator_that_would_hide_an_oom_gets_room():
    with offloading():
        for _ in range(2):
            kept = fill_the_budget()
            assert holds(settling(filled(24), 80 * MIB), 1) and kept
        assert refusals()[0] == 0


def test_a_convolution_has_its_workspace_or_stops():
    thread = threading.local()
    with offloading():
        kept = fill_the_budget()
        assert holds(settling(filled(2), 180 * MIB, thread), 1) and holds(kept[0], 0)
        with pytest.raises(BudgetError, match="cudnn_convolution"):
            settling(filled(3), BUDGET, thread)
    assert not hasattr(thread, "has_settled")


def test_a_convolution_may_settle_if_cudnn_is_to_search():
    with offloading(), torch.backends.cudnn.flags(benchmark=True):
        assert holds(settling(filled(3), 2 * BUDGET), 2)


def test_blocks_that_await_another_stream_count():
    with offloading() as opened:
        stream, tensor = torch.cuda.Stream(), filled(64)
        limit = opened.memory.budget.limit
        tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**9)
        del tensor
        opened.memory.exclusively(opened.memory.check_device)
        assert opened.memory.budget.limit <= limit - 64 * MIB


def test_the_link_is_measured_within_the_budget():
    with offloading() as opened:
        kept = [filled(1.25) for _ in range(BUDGET // MIB)]
        del kept[::7]
        assert opened.memory.exclusively(opened.steps._planner._machine).host_link > 1e8
        assert refusals()[0] == 0


def test_untracked_memory_is_planned_around_and_reported_and_comes_back():
    class Borrower(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            plans.append(trainer.strategy.session.stats.plan)
            if trainer.global_step == 3:
                self.memory = new_storage(60 * MIB, CUDA)
            elif trainer.global_step == 12:
                del self.memory

    plans = []
    settings = {"logger": CSVLogger(".", "", "run"), "log_every_n_steps": 1}
    Side(OPTIONS).fit(
        delayed_model(depth=3), DATA(15, length=2), callbacks=[Borrower(), OffloadMonitor()], **settings
    )
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    usable = [int(row["teraio/usable_bytes"]) for row in rows]
    assert usable[6] < usable[1] - 45 * MIB and usable[-1] > usable[1] - 15 * MIB
    assert plans[11].machine.memory < plans[2].machine.memory - 45 * MIB


def test_the_monitor_shows_an_allocator_that_keeps_running_out():
    class Greedy(L.Callback):
        def on_after_backward(self, *_):
            flush()

    settings = {"logger": CSVLogger(".", "", "run"), "log_every_n_steps": 1}
    Side(OPTIONS).fit(delayed_model(96, 1), DATA(6), callbacks=[Greedy(), OffloadMonitor()], **settings)
    last = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))[-1]
    assert last["teraio/ooms"] == last["teraio/cache_flushes"] == "1"


def flush():
    with pytest.raises(torch.OutOfMemoryError):
        unseen(new_storage, 2 * BUDGET, CUDA)


def test_after_two_flushes_the_pool_makes_way_for_small_blocks(monkeypatch):
    def large_pool():
        return torch.cuda.memory_stats()["reserved_bytes.large_pool.current"]

    with offloading() as opened:
        memory, large = opened.memory, fill_the_budget()
        memory.exclusively(memory.defragment)
        assert all(holds(tensor, value) for value, tensor in enumerate(large))
        start_step, before = memory.defragment_after_flushes, large_pool()
        monkeypatch.setattr(memory.device.allocator, "_most_small", BUDGET // 4)
        flush()
        resident = status.resident
        memory.exclusively(start_step)
        assert status.resident == resident > 0
        flush()
        memory.exclusively(start_step)
        assert all(holds(tensor, value) for value, tensor in enumerate(large))
        assert BUDGET // 2 < large_pool() < BUDGET * 3 // 4 < before
        Allocator.reset()
        small = [filled(1, value) for value in range(BUDGET // 4 // MIB - 8)]
        assert refusals() == (0, 0) and all(holds(tensor, value) for value, tensor in enumerate(small))
        large.clear()


def test_a_pool_that_flushes_in_every_step_is_rebuilt_ever_less_often(monkeypatch):
    class Flush(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            if hasattr(trainer.strategy, "session") and trainer.global_step > 2:
                flush()
                flush()

    def noting(memory):
        rebuilt.append(Session.current.stats.steps)
        evict_all(memory)

    rebuilt, evict_all = [], MemoryManager.evict_all
    monkeypatch.setattr(MemoryManager, "evict_all", noting)
    monkeypatch.setattr(CachingAllocator, "is_oversized", lambda *_: True)
    monkeypatch.setattr(Compactor, "is_scattered", lambda _: False)  # no rebuild before planning
    compare(lambda side: side.fit(delayed_model(depth=3), DATA(9), callbacks=[Flush()]), **OPTIONS)
    # Timing decides whether the plan is frozen after the second step or the third.
    assert [step for step in rebuilt if 2 < step < 9] in ([3, 4, 6], [4, 5, 7])


@pytest.mark.parametrize("rows", [8, 3072])
def test_the_budget_that_an_error_advises_is_enough(rows):
    """With few rows the error comes while the model is loading, and with many in its forward pass."""

    def train(budget):
        net = torch.nn.Sequential(torch.nn.Linear(8, 3072), torch.nn.Linear(3072, 3072 if rows == 8 else 8))
        with offload(memory_budget=budget, offload_dirs="none", host_memory="1GiB"):
            optimizer = torch.optim.AdamW(net.cuda().parameters())
            for _ in range(2):
                net(torch.ones(rows, 8, device="cuda")).square().mean().backward()
                optimizer.step()
        return optimizer.state[net[0].weight]["step"]

    with pytest.raises(BudgetError) as caught:
        train(32 * MIB)
    advised = re.search(r'memory_budget="(\w+)"', str(caught.value))[1]
    del caught
    Session.make_way()
    gc.collect()
    assert train(advised) == 2


def test_the_budget_that_is_advised_for_a_u_net_allows_for_its_last_concatenation():
    class UNet(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.down = torch.nn.Conv2d(3, 32, 1), torch.nn.Conv2d(32, 64, 1, stride=2)
            self.last = torch.nn.Conv2d(96, 1, 1)

        def forward(self, x):
            up = torch.nn.functional.interpolate(self.down(skip := self.first(x)), scale_factor=2)
            return self.last(torch.cat([skip, up], 1).relu())

    def train(budget):
        with offload(memory_budget=budget, offload_dirs="none", host_memory="2GiB"):
            net = UNet().cuda()
            net(torch.ones(8, 3, 256, 256, device="cuda")).mean().backward()
        return net.first.weight.grad

    with pytest.raises(BudgetError, match="convolution on 8 x 3 x") as caught:
        train(64 * MIB)
    advised = re.search(r'memory_budget="(\w+)"', str(caught.value))[1]
    del caught
    Session.make_way()
    gc.collect()
    assert train(advised).isfinite().all()
