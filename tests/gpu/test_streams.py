"""Every wait between streams and threads is needed, and none is missing."""

from functools import partial
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from support import (
    MIB,
    SLOW,
    STANDIN,
    WIDTH,
    Model,
    Net,
    batches,
    compare,
    evict_everything,
    open_session,
    record_of,
)

from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.backends.store import Store
from teraio_lightning.gate.library import native
from teraio_lightning.memory.residency import Residency
from teraio_lightning.planner.plan import Machine, Move, Plan
from teraio_lightning.planner.trace import Op, TensorRecord, Trace
from teraio_lightning.runtime.plan_maker import PlanMaker
from teraio_lightning.runtime.table import Table

pytestmark = pytest.mark.small_budget(room=16 * MIB)  # each stream has pages of its own


def reseed(seed):
    if STANDIN:
        STANDIN.reseed(seed)


@pytest.mark.parametrize("seed", range(4))
def test_training(seed):
    reseed(seed)
    watch = compare(
        lambda side: side.fit(Model(depth=2), batches(4)), host_memory=(0, MIB, 64 * MIB, MIB)[seed]
    )
    assert watch.steps[-1].unplanned_fetches == 0


@pytest.mark.parametrize("seed", range(2))
def test_downloads_that_are_held_back_for_a_slow_link(monkeypatch, quick_operators, seed):
    monkeypatch.setattr(PlanMaker, "_host_link", Speed(3e7, 3e7, 3e7, 3e7))
    reseed(seed)
    options = {"host_memory": 64 * MIB, "offload_dirs": "none", "recompute": False}
    watch = compare(lambda side: side.fit(Model(depth=2), batches(5)), **options)
    assert watch.session.stats.measured.host_written > MIB


@pytest.mark.parametrize("seed", range(3))
def test_a_users_side_stream(seed):
    class Average(L.Callback):
        def on_train_start(self, _, model):
            self.stream, self.totals = torch.cuda.Stream(), [0] * len(list(model.parameters()))

        def on_train_batch_end(self, _, model, *__):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.totals = [
                    old + p.detach() for old, p in zip(self.totals, model.parameters(), strict=True)
                ]
            torch.rand(300_000, device="cuda").sum()  # takes whatever memory is handed back too early
            torch.cuda.current_stream().wait_stream(self.stream)

    def scenario(side):
        average = Average()
        return side.fit(Model(depth=2), batches(4), callbacks=[average]), average.totals

    reseed(seed)
    compare(scenario, host_memory=seed * seed * MIB)


@pytest.mark.small_budget(room=64 * MIB)  # and cuBLAS has a workspace for each stream
@pytest.mark.parametrize("seed", range(3))
def test_recomputing_what_layers_on_a_side_stream_make_and_use(seed, quick_operators):
    side_stream = torch.cuda.Stream()

    def run_block(layer, x):
        main = torch.cuda.current_stream()
        side_stream.wait_stream(main)
        with torch.cuda.stream(side_stream):
            y = (layer(x) * torch.arange(WIDTH, device="cuda").cos()).tanh()
        main.wait_stream(side_stream)
        x.record_stream(side_stream)
        y.record_stream(main)
        return x + 0.3 * torch.nn.functional.gelu(2 * y)

    def scenario(side):
        net = Net(depth=0)
        net.blocks = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(12))
        net.run_block = run_block
        waiting = L.pytorch.callbacks.LambdaCallback(  # for the gradients that the side stream has made
            on_after_backward=lambda *_: torch.cuda.synchronize(),
            on_train_batch_end=lambda *_: torch.cuda.synchronize(),
        )
        return side.fit(Model(net), batches(5, rows=4), callbacks=[waiting])

    reseed(seed)
    assert compare(scenario, memory_budget=3 * MIB, **SLOW).session.stats.recomputed > MIB


def skip_fence(method):
    def mutate(monkeypatch):
        original = getattr(Store, method)

        def careless(store, *arguments):
            with monkeypatch.context() as patch:
                patch.setattr(store.device, "fence", lambda: lambda: None)
                return original(store, *arguments)

        monkeypatch.setattr(Store, method, careless)

    return mutate


def finish_at_once(method):
    def mutate(monkeypatch):
        original = getattr(Residency, method)

        def careless(residency, record, *rest, **options):
            result = original(residency, record, *rest, **options)
            if record.transfer:
                record.transfer.cancel()  # so that it cannot crash the process
                residency._finish(record)
            return result

        monkeypatch.setattr(Residency, method, careless)

    return mutate


@pytest.mark.skipif(not STANDIN, reason="on a real GPU, a race need not show")
@pytest.mark.parametrize("link", ["_uploads", "_downloads"])
def test_copies_of_the_host_tier_that_nothing_waits_for_are_noticed(monkeypatch, link):
    """The gate's waits go to an idle stream. tests/mutations.py removes each of them by itself."""
    share_streams = CudaDevice.share_streams

    def careless(device):
        real, idle = getattr(device, link), torch.cuda.Stream()
        setattr(device, link, SimpleNamespace(stream_id=idle.stream_id, cuda_stream=real.cuda_stream))
        share_streams(device)
        setattr(device, link, real)

    monkeypatch.setattr(CudaDevice, "share_streams", careless)
    with pytest.raises(AssertionError, match="results differ"):
        compare(lambda side: side.fit(Model(depth=2), batches(4)), host_memory=64 * MIB, checksums=False)


def test_downloads_are_queued_at_the_pace_of_the_plan_or_when_their_room_is_wanted():
    with open_session(memory_budget=8 * MIB, min_tensor_size=64, host_memory=8 * MIB) as session:
        memory, size = session.memory, 4000
        tensors = [torch.full((size // 4,), float(value), device="cuda") for value in range(6)]
        records = [record_of(session, tensor) for tensor in tensors]
        # The first operator is worth no time, and each of the others one tensor's download.
        trace = Trace(
            tuple(Op("idle", min(at, 1), (), ()) for at in range(3)),
            (TensorRecord(size, "weights", "", True),) * 6,
        )
        moves = tuple(Move(slot, 0, None, 3, "host") for slot in range(6))
        machine, prediction = Machine(0, 0, 0, host_link=size), SimpleNamespace(seconds=trace.seconds)
        table, written = Table(trace, Plan(machine, moves, (), prediction, 0)), []

        def follow():
            native.follow(table.address)
            for slot, record in enumerate(records):
                native.bind(slot, record)
            for position in range(3):
                native.move_to(0, position + 1, position, position)
                native.pass_operator([])
                native.start_evictions()
                written.append(session.stats.traffic.host_written)
            native.wait(records[-1])
            written.append(session.stats.traffic.host_written)
            native.follow(0)

        memory.exclusively(follow)
        evict_everything(session)
        assert written == [0, size, 2 * size, 3 * size]
        assert [tensor.cpu().unique().tolist() for tensor in tensors] == [[value] for value in range(6)]


def test_uploads_are_queued_at_the_pace_of_the_plan_or_when_they_are_used():
    """Otherwise the script's next batch would wait behind all prefetches that have been started."""
    with open_session(memory_budget=8 * MIB, min_tensor_size=64, host_memory=8 * MIB) as session:
        size, read = 4000, []
        tensors = [torch.full((size // 4,), float(value), device="cuda") for value in range(6)]
        records = [record_of(session, tensor) for tensor in tensors]
        evict_everything(session)
        trace = Trace(tuple(Op("idle", min(at, 1), (), ()) for at in range(3)), ())
        machine, prediction = Machine(0, 0, 0, host_link=size), SimpleNamespace(seconds=trace.seconds)
        table, before = Table(trace, Plan(machine, (), (), prediction, 0)), session.stats.traffic.host_read

        def follow():
            native.follow(table.address)
            for due, record in enumerate(records, 10):
                native.schedule(record, 0, due)
            for position in range(3):
                native.move_to(0, position + 1, position, position)
                native.pass_operator([])
                native.start_evictions()
                native.prefetch(0)
                read.append(session.stats.traffic.host_read - before)
            native.make_resident(records[-1:])
            read.append(session.stats.traffic.host_read - before)
            native.follow(0)

        session.memory.exclusively(follow)
        assert read == [0, size, 2 * size, 3 * size]
        assert [tensor.cpu().unique().tolist() for tensor in tensors] == [[value] for value in range(6)]


def test_the_host_does_not_wait_for_the_host_tier(monkeypatch):
    waits = []
    for owner in (torch.cuda.Event, torch.cuda.Stream):
        real = owner.synchronize
        monkeypatch.setattr(owner, "synchronize", lambda self, real=real: (waits.append(self), real(self))[1])

    class Counting(Model):
        def on_train_batch_start(self, *_):
            waits.clear()

        def on_before_optimizer_step(self, _):
            self.waits = len(waits)

    def scenario(side):
        state = side.fit(model := Counting(depth=2), batches(4))
        assert model.waits == 0
        return state

    watch = compare(scenario, host_memory=64 * MIB, ssd_bandwidth=MIB)
    assert watch.session.stats.traffic.host_read > 10 * MIB


@pytest.mark.skipif(not STANDIN, reason="on a real GPU, a race need not show")
@pytest.mark.parametrize(
    "remove_wait",
    [skip_fence("write"), skip_fence("read"), finish_at_once("evict"), finish_at_once("read")],
    ids=["before-write", "before-read", "before-free", "before-use"],
)
def test_removing_any_wait_is_noticed(monkeypatch, remove_wait):
    remove_wait(monkeypatch)
    with pytest.raises(AssertionError, match="results differ"):
        compare(
            lambda side: side.fit(Model(depth=2), batches(4)),
            min_tensor_size=32 << 10,
            memory_budget=2 * MIB,
            checksums=False,
        )


def test_a_cancelled_copy_is_waited_for():
    """Its host copy is kept, and its memory may be reused, so it must be complete before either."""
    with open_session(memory_budget=8 * MIB, min_tensor_size=64, host_memory=8 * MIB) as session:
        memory, found = session.memory, []
        for value in range(20):
            tensor = torch.full((1000,), float(value), device="cuda")
            record = record_of(session, tensor)
            memory.exclusively(partial(memory.residency.evict, record, to_host=True))
            memory.exclusively(native.cancel, record)
            evict_everything(session)
            found.append(tensor.cpu().unique().tolist())
        assert found == [[value] for value in range(20)]
        assert session.stats.traffic.host_written == 20 * tensor.nbytes
