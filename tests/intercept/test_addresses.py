"""`data_ptr()` as a name for a tensor, and as a pointer for a kernel."""

import ctypes

import pytest
import torch
from support import ACCELERATOR, KIB, MIB, assert_same_bits, evict_everything, open_session, record_of

from teraio_lightning import BudgetError, ConfigError
from teraio_lightning.gate.library import native, unseen
from teraio_lightning.gate.shared import RESIDENT, shared
from teraio_lightning.torch_private import address_of, storage_at, storage_of

pytestmark = pytest.mark.any_device
SIZE = 16 * KIB  # elements
raw_pointer = torch._C.TensorBase.data_ptr  # as C++ takes it, past every Python wrapper


@pytest.fixture
def session():
    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as opened:
        yield opened


def many(count=100):
    return [torch.full((SIZE,), float(value), device=ACCELERATOR) for value in range(count)]


def pass_time():
    for _ in range(20):
        torch.ones(1, device=ACCELERATOR)


def add_one(address):
    """A kernel that knows only an address."""
    unseen(
        lambda: (
            torch.empty(0, device=ACCELERATOR)
            .set_(storage_at(int(address), torch.empty(0, device=ACCELERATOR).device, 4 * SIZE))
            .add_(1)
        )
    )


@pytest.mark.parametrize(
    "name_of",
    [lambda t: t.data_ptr(), lambda t: t.untyped_storage().data_ptr(), lambda t: f"{t.data_ptr():x}"],
    ids=["tensor", "storage", "text"],
)
def test_names_tell_tensors_apart_and_find_ties_while_both_move(session, name_of):
    tensors = many()
    first = {name_of(tensor): index for index, tensor in enumerate(tensors)}
    assert [first[name_of(tensor.view(4, -1))] for tensor in tensors] == list(range(100))
    assert session.stats.traffic.ssd_read > 4 * MIB and shared.resident <= 2 * MIB


def test_arithmetic_and_order_hold_across_a_move(session):
    tensor, other = many(2)
    start = tensor.data_ptr()
    hash(start), pass_time(), evict_everything(session), many()
    assert tensor[4:].data_ptr() == start + 16 > start and tensor[4:].data_ptr() - start == 16
    assert (
        start != other.data_ptr() and start != 0 and int(tensor.data_ptr()) == address_of(storage_of(tensor))
    )


def test_torch_export_stores_the_right_weights(session):
    with torch.device(ACCELERATOR):
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(48)))
        program = torch.export.export(model, (torch.ones(1, 128),))
    torch.export.save(program, "model.pt2")
    assert_same_bits(list(torch.export.load("model.pt2").state_dict.values()), list(model.parameters()))


def test_a_table_of_addresses_stays_valid_while_it_is_held(session):
    tensors = many(4)
    table = [tensor.data_ptr() + 0 for tensor in tensors]
    many(), evict_everything(session)
    for address in table:
        add_one(address)
    assert table == [tensor.data_ptr() for tensor in tensors]  # as a cache would check, which ends nothing
    many(), evict_everything(session)
    assert all(record_of(session, tensor).state == RESIDENT for tensor in tensors)
    del table, address
    many()
    assert all(record_of(session, tensor).state for tensor in tensors)
    assert [tensor.unique().item() for tensor in tensors] == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:.*outside PyTorch's operators")
@pytest.mark.parametrize("take", [torch.Tensor.data_ptr, raw_pointer], ids=["Triton", "C++"])
def test_an_optimizer_that_launches_kernels_and_runs_no_operator(session, take):
    if take is raw_pointer and not native.has_hook():
        pytest.skip("this PyTorch has no hook for pointers")
    tensors = many()
    for _ in range(2):
        for tensor in tensors:
            add_one(tensor.data_ptr() if take is not raw_pointer else take(tensor))
        assert ACCELERATOR == "cpu" or shared.resident <= 2 * MIB  # the CPU can afford to be cautious
        pass_time()
    assert [tensor.unique().item() for tensor in tensors] == list(range(2, 102))


@pytest.mark.skipif(ACCELERATOR == "cpu", reason="there the budget is exceeded instead")
@pytest.mark.filterwarnings("ignore:.*outside PyTorch's operators")
@pytest.mark.parametrize("take", [lambda tensor: tensor.data_ptr(), raw_pointer], ids=["Python", "C++"])
def test_addresses_that_one_call_holds_never_give_way(take):
    with open_session(memory_budget=128 * MIB):
        if take is raw_pointer and not native.has_hook():
            pytest.skip("this PyTorch has no hook for pointers")
        tensors = [torch.empty(MIB, device="cuda").zero_() for _ in range(64)]
        with pytest.raises(BudgetError, match=r"data_ptr\(\) that are still held"):
            list(map(take, tensors))  # `map` runs no Python of its own in between


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "view_of", [torch.from_dlpack, lambda t: __import__("numpy").from_dlpack(t)], ids=["torch", "numpy"]
)
def test_a_dlpack_view_from_before_stays_tied(view_of):
    layer = torch.nn.Linear(128, 128)
    view = view_of(layer.weight.detach())
    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as session:
        session.register(layer)
        evict_everything(session)
        layer.weight.data.fill_(3)
        assert (view == 3).all() and ctypes.c_float.from_address(layer.weight.data_ptr()).value == 3


def test_without_the_hook_a_fused_optimizer_is_refused_by_name(session, monkeypatch):
    kind = type("FusedAdam", (torch.optim.SGD,), {"__module__": "apex.optimizers"})
    monkeypatch.setattr(native, "has_hook", lambda: False)
    with pytest.raises(ConfigError, match=r"apex\.optimizers\.FusedAdam.*2\.13"):
        kind([torch.ones(1, requires_grad=True)]).step()
