"""Coalesced sends and receives, with a model of NCCL: it notes addresses first, and uses them much later."""

import threading

import pytest
import torch
import torch.distributed as dist
from support import ACCELERATOR, KIB, MIB, STANDIN, evict_everything, open_session, record_of

from teraio_lightning.gate.library import unseen
from teraio_lightning.gate.shared import RESIDENT
from teraio_lightning.torch_private import address_of, storage_at, storage_of

pytestmark = pytest.mark.any_device


@pytest.fixture
def group():
    is_real = ACCELERATOR == "cuda" and not STANDIN
    dist.init_process_group("nccl" if is_real else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def handle(future):
    return torch._C._distributed_c10d._create_work_from_future(future)


class Pending(dist.Work):
    def __init__(self):
        super().__init__()
        self.done = threading.Event()

    def is_completed(self):
        return self.done.is_set()


def test_tensors_stay_until_the_group_has_been_launched_and_has_ended(group, monkeypatch):
    def note(tensors, *_):
        noted.append((address_of(storage_of(tensors[0])), tensors[0].device, tensors[0].nbytes))
        (future := torch.futures.Future()).set_result(None)
        return handle(future).boxed()

    def deliver():
        source, target = (torch.empty(0, device=place[1]).set_(storage_at(*place)) for place in noted)
        target.copy_(source)

    noted, work = [], Pending()
    monkeypatch.setattr(dist.ProcessGroup, "_start_coalescing", lambda *_: None)
    monkeypatch.setattr(dist.ProcessGroup, "_end_coalescing", lambda *_: work)
    with (
        torch.library._scoped_library("c10d", "IMPL") as library,
        open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as session,
    ):
        for name in ("send", "recv_"):
            library.impl(name, note, ACCELERATOR.upper(), allow_override=True)
        sent, received = (torch.full((16 * KIB,), value, device=ACCELERATOR) for value in (1.0, 0.0))

        def states():
            torch.ones(MIB // 4, device=ACCELERATOR)
            session.memory.exclusively(session.memory.pins.release_finished)
            session.memory.exclusively(session.memory.evict, 2 * MIB)
            return {record_of(session, tensor).state == RESIDENT for tensor in (sent, received)}

        with dist.distributed_c10d._coalescing_manager(group, sent.device, async_ops=True):
            group.send([sent], 0, 0)
            assert record_of(session, sent).loans and states() and record_of(session, sent).state == RESIDENT
            group.recv([received], 0, 0)
            assert states() == {True}
        assert states() == {True}
        unseen(deliver)
        work.done.set()
        assert states() == {False}
        evict_everything(session)
        assert received.unique().item() == 1


@pytest.mark.skipif(ACCELERATOR == "cpu" or bool(STANDIN), reason="it needs NCCL")
def test_a_rank_sends_to_itself_through_nccl(group):
    with open_session(memory_budget=64 * MIB) as session:
        sent = [torch.full((MIB,), float(value), device="cuda") for value in range(4)]
        received = [torch.zeros_like(tensor) for tensor in sent]
        evict_everything(session)
        torch.cuda._sleep(1 << 28)
        pairs = ((dist.isend, sent), (dist.irecv, received))
        works = dist.batch_isend_irecv([dist.P2POp(op, t, 0) for op, tensors in pairs for t in tensors])
        others = [torch.ones(MIB, device="cuda") for _ in range(32)]
        for work in works:
            work.wait()
        assert [tensor.unique().item() for tensor in received] == [0, 1, 2, 3] and len(others) == 32
        assert session.stats.traffic.ssd_read > 0


def test_waiting_for_a_collective_frees_its_tensors_to_leave(group):
    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as session:
        whole, part = (torch.ones(16 * KIB, device=ACCELERATOR) for _ in range(2))
        work = dist.reduce_scatter_tensor(part, whole, async_op=True)  # which gloo never reports as complete
        assert record_of(session, whole).loans
        work.wait()
        session.memory.exclusively(session.memory.pins.release_finished)
        assert not record_of(session, whole).loans and part.unique().item() == 1
