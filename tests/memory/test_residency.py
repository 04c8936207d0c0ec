"""A storage's states, one move at a time."""

from functools import partial

import pytest
import torch
from support import ACCELERATOR, KIB, MIB, evict_everything, open_session, record_of

from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import DEAD, EVICTED, EVICTING, FETCHING, RESIDENT, orders, status

pytestmark = pytest.mark.any_device


@pytest.fixture(params=[0, 4 * MIB], ids=["ssd", "host"])
def session(request):
    with open_session(memory_budget=8 * MIB, min_tensor_size=KIB, host_memory=request.param) as opened:
        yield opened


def tracked(session, value):
    tensor = torch.full((64 * KIB,), value, device=ACCELERATOR)
    return tensor, record_of(session, tensor)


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
            native.fetch_now(record)
        assert record.state == state
        kept.clear()
        native.wait(record)  # a transfer may hold the storage
        memory.residency.collect(small_too=True)

    memory.exclusively(move_and_die)
    assert record.state == DEAD and not memory.residency.in_flight
    assert status.resident == status.live == memory.residency.evicting == 0
    assert native.end_of_copies() == store.files[0].drive.extents.end == 0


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


@pytest.mark.parametrize("nested_backward", [True, False])
def test_a_custom_function_that_runs_a_whole_model_stays_within_the_budget(nested_backward):
    class Everything(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            for weight in weights:
                if nested_backward:
                    with torch.enable_grad():
                        (weight * x).sin().sum().backward()
                else:
                    weight.grad = (weight * x).cos() * x
            return x.clone()

    if not (nested_backward or native.has_hook()):
        pytest.skip("nothing would show a write to one of those")
    with open_session(memory_budget=4 * MIB, min_tensor_size=KIB) as session:
        weights = [torch.zeros(32 * KIB, device=ACCELERATOR, requires_grad=True) for _ in range(64)]
        Everything.apply(torch.tensor(3.0, device=ACCELERATOR))
        assert session.stats.peak <= 4 * MIB + KIB and session.stats.traffic.ssd_written > 8 * MIB
        assert all(weight.grad.cpu().unique().tolist() == [3] for weight in weights)


def test_a_storage_that_dies_as_its_fetch_begins(session):
    tensor, record = tracked(session, 1.0)
    evict_everything(session)
    del tensor
    orders.check_at = -1  # so that making room finds it dead
    session.memory.exclusively(native.fetch_now, record)
    assert record.state == DEAD and status.resident == 0


@pytest.mark.parametrize("size", [1, 4095, 4097, 2 * MIB, 5 * MIB + 13])
def test_odd_sizes_survive_the_host_tier(size):
    expected = torch.randint(256, (size,), dtype=torch.uint8).numpy()
    with open_session(memory_budget=16 * MIB, min_tensor_size=1, host_memory=6 * MIB) as session:
        tensor = torch.tensor(expected, device=ACCELERATOR).clone()
        evict_everything(session)
        assert record_of(session, tensor).state == EVICTED and record_of(session, tensor).host_end
        assert (tensor.cpu().numpy() == expected).all()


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
        assert record.host_end and record.ssd_copy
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
        session.memory.exclusively(native.cancel, record)
        evict_everything(session)
        assert tensor.cpu().unique().tolist() == [5.0]
