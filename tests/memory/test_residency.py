"""A storage's states, one move at a time."""

import ast

import pytest
import torch
from support import ACCELERATOR, KIB, MIB, ROOT, evict_everything, open_offloader

from teraio_lightning.torch_private import storage_of
from teraio_lightning.tracking.record import DEAD, EVICTED, EVICTING, FETCHING, RESIDENT

pytestmark = pytest.mark.any_device


@pytest.fixture(params=[0, 4 * MIB], ids=["ssd", "host"])
def offloader(request):
    with open_offloader(memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=request.param) as opened:
        yield opened


def tracked(offloader, value):
    tensor = torch.full((64 * KIB,), value, device=ACCELERATOR)
    return tensor, offloader.memory.registry.find(storage_of(tensor))


@pytest.mark.cpu_only
def test_only_residency_changes_a_state():
    writers = [
        path.name
        for path in (ROOT / "teraio_lightning").rglob("*.py")
        if path.parent.name != "planning"  # which knows no records
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "state" and isinstance(node.ctx, ast.Store)
    ]
    assert sorted(writers) == ["registry.py", "residency.py"]  # the first value, and every change


def test_an_impossible_move_is_refused(offloader):
    _tensor, record = tracked(offloader, 1.0)
    evict_everything(offloader)
    with pytest.raises(AssertionError, match="EVICTED cannot become DROPPED"):
        offloader.memory.residency.drop(record)


@pytest.mark.parametrize("state", [RESIDENT, EVICTING, EVICTED, FETCHING], ids=lambda state: state.name)
def test_a_death_in_any_state_gives_everything_back(offloader, state):
    memory, store = offloader.memory, offloader.store
    tensor, record = tracked(offloader, 1.0)
    with memory.lock.between_operators():
        if state is EVICTING:
            memory.residency.evict(record, to_host=True)
        elif state:
            memory.evict_all()
        if state is FETCHING:
            memory.fetch(record, 0)
        assert record.state is state
        del tensor
        memory.stall(record)  # an I/O thread may hold the storage
        memory.residency.collect()
    assert record.state is DEAD and not memory.residency.in_flight
    assert memory.registry.resident == memory.registry.live == memory.residency.evicting == 0
    assert store.host.extents.end == store.files[0].drive.extents.end == 0


@pytest.mark.parametrize(
    "write", [lambda x: x.add_(1), lambda x: torch._foreach_add_([x], 1)], ids=["one", "list"]
)
def test_a_write_outdates_the_copy(offloader, write):
    tensor, record = tracked(offloader, 1.0)
    for _ in range(3):
        evict_everything(offloader)
        assert record.state is EVICTED
        tensor.sum()
        write(tensor)
    evict_everything(offloader)
    assert tensor.cpu().unique().tolist() == [4.0]


def test_what_is_unchanged_is_written_once(offloader):
    tensor, _ = tracked(offloader, 1.0)
    for _ in range(3):
        evict_everything(offloader)
        assert tensor.sum() == tensor.numel()
    traffic = offloader.stats.traffic
    assert (
        traffic.ssd_read + traffic.host_read
        == 3 * (traffic.ssd_written + traffic.host_written)
        == 3 * tensor.nbytes
    )


def test_what_a_custom_function_allocates_stays_until_it_returns(offloader):
    class Allocating(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            result, record = tracked(offloader, 1.0)
            evict_everything(offloader)
            assert record.state is RESIDENT
            return result

    result = Allocating.apply(torch.ones(1, device=ACCELERATOR))
    torch.ones(1, device=ACCELERATOR)
    evict_everything(offloader)
    assert offloader.memory.registry.find(storage_of(result)).state is EVICTED


def test_a_storage_that_dies_as_its_fetch_begins(offloader, monkeypatch):
    memory, (tensor, record) = offloader.memory, tracked(offloader, 1.0)
    evict_everything(offloader)
    monkeypatch.setattr(memory, "take_cached", lambda _: None)
    monkeypatch.setattr(memory, "before_allocation", lambda _: memory.residency.collect())
    del tensor
    memory.fetch(record, 0)
    assert record.state is DEAD and memory.registry.resident == 0


def test_the_host_copy_of_a_resident_tensor_gives_way():
    with open_offloader(memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=256 * KIB) as offloader:
        first, _ = tracked(offloader, 1.0)
        evict_everything(offloader)
        second = first + 1
        with offloader.memory.lock.between_operators():
            offloader.memory.residency.evict(offloader.memory.registry.find(storage_of(second)), to_host=True)
        evict_everything(offloader)
        assert offloader.stats.traffic.host_written == 2 * first.nbytes
        assert (first.cpu().unique().tolist(), second.cpu().unique().tolist()) == ([1.0], [2.0])


def test_a_cancelled_eviction_leaves_no_half_written_copy():
    with open_offloader(
        memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=0, ssd_bandwidth=MIB
    ) as offloader:
        tensor, record = tracked(offloader, 5.0)
        with offloader.memory.lock.between_operators():
            offloader.memory.residency.evict(record, to_host=False)
            offloader.memory.residency.cancel(record)
        evict_everything(offloader)
        assert tensor.cpu().unique().tolist() == [5.0]
