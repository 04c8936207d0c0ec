"""A storage's states, one move at a time."""

import ast
from functools import partial

import pytest
import torch
from support import ACCELERATOR, KIB, MIB, ROOT, evict_everything, open_session, record_of

from teraio_lightning.gate.shared import DEAD, EVICTED, EVICTING, FETCHING, RESIDENT, shared

pytestmark = pytest.mark.any_device


@pytest.fixture(params=[0, 4 * MIB], ids=["ssd", "host"])
def session(request):
    with open_session(memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=request.param) as opened:
        yield opened


def tracked(session, value):
    tensor = torch.full((64 * KIB,), value, device=ACCELERATOR)
    return tensor, record_of(session, tensor)


@pytest.mark.cpu_only
def test_only_residency_changes_a_state():
    writers = [
        path.name
        for path in (ROOT / "teraio_lightning").rglob("*.py")
        if path.parent.name != "planner"  # which knows no records
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr == "state" and isinstance(node.ctx, ast.Store)
    ]
    assert set(writers) == {"residency.py"}


@pytest.mark.parametrize("state", [RESIDENT, EVICTING, EVICTED, FETCHING])
def test_a_death_in_any_state_gives_everything_back(session, state):
    memory, store = session.memory, session.store
    tensor, record = tracked(session, 1.0)
    kept = [tensor]
    del tensor

    def move_and_die():
        if state == EVICTING:
            memory.residency.evict(record, to_host=True)
        elif state:
            memory.evict_all()
        if state == FETCHING:
            memory.fetch(record, 0)
        assert record.state == state
        kept.clear()
        memory.stall(record)  # a transfer may hold the storage
        memory.residency.collect(small_too=True)

    memory.exclusively(move_and_die)
    assert record.state == DEAD and not memory.residency.in_flight
    assert shared.resident == shared.live == memory.residency.evicting == 0
    assert store.host.extents.end == store.files[0].drive.extents.end == 0


@pytest.mark.parametrize(
    "write", [lambda x: x.add_(1), lambda x: torch._foreach_add_([x], 1)], ids=["one", "list"]
)
def test_a_write_outdates_the_copy(session, write):
    tensor, record = tracked(session, 1.0)
    for _ in range(3):
        evict_everything(session)
        assert record.state == EVICTED
        tensor.sum()
        write(tensor)
    evict_everything(session)
    assert tensor.cpu().unique().tolist() == [4.0]


def test_what_is_unchanged_is_written_once(session):
    tensor, _ = tracked(session, 1.0)
    for _ in range(3):
        evict_everything(session)
        assert tensor.sum() == tensor.numel()
    traffic = session.stats.traffic
    assert (
        traffic.ssd_read + traffic.host_read
        == 3 * (traffic.ssd_written + traffic.host_written)
        == 3 * tensor.nbytes
    )


def test_what_a_custom_function_allocates_stays_until_it_returns(session):
    class Allocating(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            result, record = tracked(session, 1.0)
            evict_everything(session)
            assert record.state == RESIDENT
            return result

    result = Allocating.apply(torch.ones(1, device=ACCELERATOR))
    torch.ones(1, device=ACCELERATOR)
    evict_everything(session)
    assert record_of(session, result).state == EVICTED


def test_a_storage_that_dies_as_its_fetch_begins(session, monkeypatch):
    memory, (tensor, record) = session.memory, tracked(session, 1.0)
    evict_everything(session)
    monkeypatch.setattr(memory, "before_allocation", lambda _: memory.residency.collect())
    del tensor
    memory.exclusively(memory.fetch, record, 0)
    assert record.state == DEAD and shared.resident == 0


def test_the_host_copy_of_a_resident_tensor_gives_way():
    with open_session(memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=256 * KIB) as session:
        first, _ = tracked(session, 1.0)
        evict_everything(session)
        second = first + 1
        session.memory.exclusively(
            partial(session.memory.residency.evict, record_of(session, second), to_host=True)
        )
        evict_everything(session)
        assert session.stats.traffic.host_written == 2 * first.nbytes
        assert (first.cpu().unique().tolist(), second.cpu().unique().tolist()) == ([1.0], [2.0])


@pytest.mark.skipif(ACCELERATOR == "cpu", reason="an evicted tensor maps its host copy there")
def test_a_full_host_tier_drops_what_the_drive_has_before_it_spills():
    with open_session(memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=256 * KIB) as session:
        memory, (frozen, record) = session.memory, tracked(session, 1.0)
        for to_host in (False, True):
            memory.exclusively(memory.make_resident, [record])
            memory.exclusively(partial(memory.residency.evict, record, to_host=to_host))
            evict_everything(session)
        assert record.host_copy and record.ssd_copy
        activation, _ = tracked(session, 2.0)
        evict_everything(session)
        traffic = session.stats.traffic
        assert (traffic.ssd_written, traffic.host_written) == (frozen.nbytes, 2 * frozen.nbytes)
        assert (frozen.cpu().unique().tolist(), activation.cpu().unique().tolist()) == ([1.0], [2.0])


def test_a_cancelled_eviction_leaves_no_half_written_copy():
    with open_session(
        memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=0, ssd_bandwidth=MIB
    ) as session:
        tensor, record = tracked(session, 5.0)
        session.memory.exclusively(partial(session.memory.residency.evict, record, to_host=False))
        session.memory.exclusively(session.memory.residency.cancel, record)
        evict_everything(session)
        assert tensor.cpu().unique().tolist() == [5.0]
