"""`data_ptr()` as a name for a tensor, and as a pointer for a kernel."""

import ctypes
import operator

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file, storage_ptr
from support import ACCELERATOR, KIB, MIB, assert_same_bits, evict_everything, open_session, record_of

from teraio_lightning import BudgetError, ConfigError
from teraio_lightning.gate.library import native, unseen
from teraio_lightning.gate.shared import RESIDENT, status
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
    assert session.stats.traffic.ssd_read > 4 * MIB and status.resident <= 2 * MIB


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


@pytest.mark.parametrize(
    "compute",
    [
        lambda address: address + np.int64(0),
        lambda address: np.uint64(0) + address,
        lambda address: address + np.int64(8) - np.int64(8),
        lambda address: address + np.zeros(1, int),
        lambda address: np.zeros(1, int) + address,
        lambda address: np.zeros(1, int).__iadd__(address),
        lambda address: address + torch.zeros(1, dtype=torch.long),
        lambda address: (address + 63) & ~63,
    ],
    ids=[
        "scalar",
        "on the left",
        "difference",
        "array",
        "array on the left",
        "in place",
        "tensor",
        "aligned",
    ],
)
def test_what_is_computed_from_an_address_keeps_it_valid_too(session, compute):
    (tensor,) = many(1)
    computed = compute(tensor.data_ptr())
    many(), evict_everything(session)
    assert record_of(session, tensor).state == RESIDENT
    add_one(computed if isinstance(computed, int) else computed[0].item())
    del computed
    many()
    assert record_of(session, tensor).state and tensor.unique().item() == 1


def test_a_test_of_alignment_keeps_nothing(session):
    (tensor,) = many(1)
    kept = tensor.data_ptr() % 16, tensor.data_ptr() & 15, np.int64(0) == tensor.data_ptr()
    many()
    assert record_of(session, tensor).state and kept == (0, 0, False)


def loaded(count=8):
    """Layers whose weights no operator has allocated."""
    net = torch.nn.Sequential(*(torch.nn.Linear(128, 128, bias=False) for _ in range(count)))
    if ACCELERATOR == "cuda":
        return unseen(net.cuda)
    save_file(net.state_dict(), name := f"{id(net)}.safetensors")
    net.load_state_dict(load_file(name), assign=True)
    return net


@pytest.mark.parametrize("when", ["before the session", "before adoption"])
def test_a_key_stays_the_same_when_its_weight_is_adopted(when):
    def numbered(net):
        return {layer.weight.data_ptr(): index for index, layer in enumerate(net)}

    net = loaded()
    numbers = numbered(net) if when == "before the session" else None
    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as session:
        numbers = numbers or numbered(net)
        session.register(net)
        for _ in range(2):
            pass_time(), evict_everything(session)
            assert all(record_of(session, layer.weight).state for layer in net)
            # These may now lie where the weights were at first.
            later, others = loaded(), [*many(8), *(torch.ones(8, device=ACCELERATOR) for _ in range(99))]
            assert not any(t.data_ptr() in numbers for t in (*later.parameters(), *others))
            session.register(later)
            assert not any(t.data_ptr() in numbers for t in later.parameters())
            assert [numbers.get(layer.weight.data_ptr()) for layer in net] == list(range(8))


def test_a_cache_of_pointers_from_before_the_session_sees_that_they_have_moved():
    net = loaded()
    cached = [layer.weight.data_ptr() for layer in net]
    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as session:
        session.register(net)
        evict_everything(session)
        now = [layer.weight.data_ptr() for layer in reversed(net)][::-1]
        same = list(map(operator.eq, now, cached))
        assert same == list(map(operator.eq, map(int, now), cached)) and not all(same)


def test_a_pointer_that_is_held_keeps_its_weight_from_being_adopted(session):
    net = loaded()
    address, before = net[0].weight.data_ptr(), net[0].weight.detach().clone()
    session.register(net)
    many(), evict_everything(session)
    assert record_of(session, net[1].weight).state and int(net[0].weight.data_ptr()) == int(address)
    add_one(address)
    assert torch.equal(net[0].weight, before + 1)


def test_an_address_that_a_loader_keeps_as_a_name_lets_its_weight_be_adopted(session):
    net = loaded()
    name = storage_ptr(net[0].weight)
    session.register(net)
    pass_time(), evict_everything(session)
    assert record_of(session, net[0].weight).state and storage_ptr(net[0].weight) in {name}


def c_function(offset):
    """From DLPack's table, as TVM-FFI takes it: once, and perhaps before offloading begins."""
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    capsule = torch.Tensor.__dlpack_c_exchange_api__
    entry = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api") + offset
    kind = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    return lambda *arguments: kind(ctypes.c_void_p.from_address(entry).value)(*arguments)


def test_an_export_through_dlpacks_c_interface_lasts_until_it_is_deleted():
    export, view = c_function(24), ctypes.c_void_p()
    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB) as session:
        (tensor,) = many(1)
        evict_everything(session)
        assert export(tensor, ctypes.byref(view)) == 0
        deleter, address = (ctypes.c_void_p.from_address(view.value + at).value for at in (16, 32))
        many(), evict_everything(session)
        assert record_of(session, tensor).state == RESIDENT
        add_one(address)
        ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(deleter)(view)
        many()
        assert record_of(session, tensor).state and tensor.unique().item() == 1
        with pytest.raises(RuntimeError, match="Unable to cast"):
            export("no tensor", ctypes.byref(view))
    assert export(tensor, ctypes.byref(view)) == 0


def test_a_tensor_that_dlpacks_c_interface_borrows_is_fetched(session):
    (tensor,), description = many(1), (ctypes.c_void_p * 6)()
    evict_everything(session)
    assert c_function(40)(tensor, description) == 0
    add_one(description[0])
    many()
    assert record_of(session, tensor).state and tensor.unique().item() == 1


@pytest.mark.filterwarnings("ignore:.*outside PyTorch's operators")
@pytest.mark.parametrize("take", [torch.Tensor.data_ptr, raw_pointer], ids=["Triton", "C++"])
def test_an_optimizer_that_launches_kernels_and_runs_no_operator(session, take):
    if take is raw_pointer and not native.has_hook():
        pytest.skip("this PyTorch has no hook for pointers")
    tensors = many()
    for _ in range(2):
        for tensor in tensors:
            add_one(tensor.data_ptr() if take is not raw_pointer else take(tensor))
        assert ACCELERATOR == "cpu" or status.resident <= 2 * MIB  # the CPU can afford to be cautious
        pass_time()
    assert [tensor.unique().item() for tensor in tensors] == list(range(2, 102))


@pytest.mark.skipif(ACCELERATOR == "cpu", reason="there the budget is exceeded instead")
@pytest.mark.filterwarnings("ignore:.*outside PyTorch's operators")
@pytest.mark.parametrize("take", [lambda tensor: tensor.data_ptr(), raw_pointer], ids=["Python", "C++"])
@pytest.mark.small_budget(beyond=8 * MIB)  # they take all that the cap allows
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
