"""Walks Tensor's and UntypedStorage's public members, so that a new way to a tensor's memory is noticed.

Each member is called with every argument list that stock PyTorch accepts, on a tensor in each state.
"""

import copy
import ctypes
import itertools
import pickle
import warnings
from collections.abc import Iterator
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ACCELERATOR, assert_same_bits, bits, evict_everything, open_session, record_of

from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import DROPPED, EVICTED, RESIDENT, status
from teraio_lightning.planner.plan import Machine, Plan, Recipe
from teraio_lightning.planner.trace import Op, TensorRecord, Trace
from teraio_lightning.runtime.table import Table
from teraio_lightning.torch_private import address_of, storage_of

pytestmark = pytest.mark.any_device

# Their results are addresses, or memory that nobody has written.
UNCOMPARABLE = ("data_ptr", "__hash__", "empty", "resize", "new", "__sizeof__", "resizable", "__reduce")
# These are no use of a tensor, or make it unusable.
SKIPPED = {"__class__", "__init__", "__new__", "__dir__", "__dict__", "__weakref__", "__getstate__", "set_"}
SKIPPED |= {"__init_subclass__", "__subclasshook__", "__cuda_array_interface__", "from_file", "from_buffer"}
SKIPPED |= {"cuda", "share_memory_", "pin_memory"} if ACCELERATOR == "cuda" else {"cuda", "pin_memory"}


def write_through(address, tensor):
    if tensor.is_cpu:
        ctypes.memset(address, 0, 8)


# Functions that take tensors apart in C++, and writes that no member shows by itself.
ROUTES = {
    "torch.tensor of elements": lambda t: [torch.tensor([t[0, 0], t[1, 1]], dtype=d) for d in DTYPES],
    "torch.tensor of integers": lambda t: torch.tensor([t.view(torch.int32)[0, 0], t.view(torch.bool)[0, 0]]),
    "torch.tensor of rows": lambda t: torch.tensor([list(t[0]), list(t[1])]),
    "as_tensor": lambda t: torch.as_tensor((t[0, 0], 1.0)),
    "asarray": lambda t: torch.asarray([t[0, 0]]),
    "Tensor": lambda t: torch.Tensor([t[0, 0], t[0, 1]]),
    "new_tensor": lambda t: t.new_tensor([t[0, 0]]),
    "sparse_coo_tensor": lambda t: torch.sparse_coo_tensor([[0]], [t[0, 0]], (2,)),
    "index list": lambda t: torch.arange(9)[[t.view(torch.int8)[0, 0] * 0]],
    "assignment": lambda t: (lambda out: (out.__setitem__(0, t[0, 0]), out)[1])(torch.zeros(2)),
    "scalar argument": lambda t: torch.full((2,), t[0, 0]).add(torch.ones(2), alpha=t[0, 1]),
    "numpy of elements": lambda t: np.array([float(t[0, 0])]).tobytes(),
    "format": lambda t: f"{t[0, 0]:.6f} {t}",
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "deepcopy": copy.deepcopy,
    "tensor pointer": lambda t: write_through(t.data_ptr(), t),
    "storage pointer": lambda t: write_through(t.untyped_storage().data_ptr(), t),
    "set_ that grows": lambda t: t.new_empty(0).set_(t.untyped_storage(), 0, (9, 4))[:4],
    "set_ with strides": lambda t: t.new_empty(0).set_(t.untyped_storage(), 4, (4, 4), (8, 1))[0],
}
DTYPES = torch.float64, torch.bfloat16, torch.complex64


def argument_lists():
    other = torch.full((4, 4), 0.25, device=ACCELERATOR)
    return [
        *((), (0,), (1.5,), (other,), (0, 1), (other, other), ("",), (torch.int32,), ({},)),
        *((lambda x: x + 1,), (other, lambda x, y: x + y), (other, other, lambda x, y, z: x + y + z)),
    ]


def members():
    def call(target, name, index):
        def route(tensor):
            member = getattr(target(tensor), name)
            return member(*argument_lists()[index]) if callable(member) else member

        return route

    targets = {"Tensor": lambda t: t, "element": lambda t: t[1, 1], "Storage": lambda t: t.untyped_storage()}
    for label, target in targets.items():
        for name in dir(torch.UntypedStorage if label == "Storage" else torch.Tensor):
            public = not name.startswith("_") or name.startswith("__")
            if (
                public
                and name not in SKIPPED
                and (label != "element" or name.startswith(("__", "item", "is_")))
            ):
                routes = (call(target, name, index) for index in range(len(argument_lists())))
                yield f"{label}.{name}", routes


def base():
    return torch.arange(1.0, 17.0, device=ACCELERATOR).view(4, 4) / 16


def observed(name, route, tensor):
    torch.manual_seed(0)
    result = route(tensor)
    if any(word in name for word in UNCOMPARABLE) and name not in ROUTES:
        return None
    if isinstance(result, np.ndarray | torch.UntypedStorage | torch.TypedStorage):
        return result.tolist()
    plain = isinstance(result, torch.Tensor | list | tuple | int | float | complex | str | Iterator)
    return bits(list(result) if isinstance(result, Iterator) else result) if plain else None


def dropped_product(session, source, factor=2):
    """Under a plan of one operator, whose result is to be made again."""
    tensors = [TensorRecord(source.nbytes, "activations", "", True)] * (2 + torch.is_tensor(factor))
    *inputs, output = range(len(tensors))
    trace = Trace((Op("aten.mul.Tensor", 0, tuple(inputs), (output,)),), tuple(tensors))
    table = Table(
        trace,
        Plan(
            Machine(0, 0, 0),
            (),
            (Recipe(output, 0, 1, (0,), tuple(inputs)),),
            SimpleNamespace(seconds=trace.seconds),
            0,
        ),
    )

    def follow():
        native.follow(table.address)
        native.move_to(0, 0, -1, 0)
        for slot, record in enumerate(session.memory.registry.gather((source, factor))):
            native.bind(slot, record)

    session.memory.exclusively(follow)
    result = source * factor
    session.memory.exclusively(lambda: (native.start_evictions(), native.follow(0)))
    assert record_of(session, result).state == DROPPED
    return result


# Each gives a tensor equal to `base() * 2` in its state, and another tensor that must stay `base() * 4`.


def evicted(session):
    tensor, other = base() * 2, base() * 4
    evict_everything(session)
    assert record_of(session, tensor).state == EVICTED
    return tensor, other


def resident_with_a_copy(session):
    tensor, other = evicted(session)
    tensor.sum()
    assert record_of(session, tensor).ssd_copy and record_of(session, tensor).state == RESIDENT
    return tensor, other


def dropped(session):
    other, tensor = base() * 4, dropped_product(session, base())
    assert record_of(session, tensor).state == DROPPED
    return tensor, other


def source_of_a_dropped_one(session):
    tensor = base() * 2
    return tensor, dropped_product(session, tensor)


def stock_cases():
    """The first two argument lists that stock PyTorch accepts for each member, and what it does with them."""
    cases = []
    with warnings.catch_warnings(action="ignore"):
        for name, routes in [*((name, [route]) for name, route in ROUTES.items()), *members()]:
            accepted = []
            for route in routes:
                try:
                    result = observed(name, route, tensor := base() * 2)
                    accepted.append((name, route, result, None if "resize" in name else bits(tensor)))
                except Exception:
                    assert name not in ROUTES or ACCELERATOR == "cuda", name
                if len(accepted) == 2 - (ACCELERATOR == "cuda"):
                    break
            cases += accepted
    assert len({name for name, *_ in cases}) > 450
    return cases


# On CUDA, what is not guarded faults where the CPU would read a mapping. The other states are alike on both.
ON_THE_CPU = [resident_with_a_copy, dropped, source_of_a_dropped_one] if ACCELERATOR == "cpu" else []


def test_every_member(request):
    """Without --slow, each case meets an evicted tensor and one of the other states."""
    wrong, stock = [], stock_cases()
    cases = list(itertools.product([evicted, *ON_THE_CPU], stock))
    if not request.config.getoption("--slow"):
        cases = [*cases[: len(stock)], *zip(itertools.cycle(ON_THE_CPU), stock)]
    with (
        open_session(memory_budget="64MiB", min_tensor_size=64) as session,
        warnings.catch_warnings(action="ignore"),
    ):
        for state, (name, route, result, afterwards) in cases:
            tensor, other = state(session)
            found = observed(name, route, tensor)
            status.operators += 100  # ends the pins on pointers
            session.memory.exclusively(session.memory.pins.release_finished)
            tensor.new_ones(1)
            if state is resident_with_a_copy:
                evict_everything(session)
            if found != result or bits(other) != bits(base() * 4) or afterwards not in (None, bits(tensor)):
                wrong.append((state.__name__, name))
    assert not wrong


@pytest.mark.cpu_only
@pytest.mark.parametrize("made", ["before", "inside"])
def test_a_small_source_may_be_written_by_any_route(made):
    def small():
        tensor = torch.ones(4)
        return tensor, tensor.numpy()

    early = small()
    with open_session(memory_budget="64MiB", min_tensor_size=64) as session:
        (scale, array), module = early if made == "before" else small(), torch.nn.Module()
        module.register_buffer("scale", scale)
        session.register(module)
        result = dropped_product(session, base(), scale)
        array += 1
        assert_same_bits(result, base())


@pytest.mark.cpu_only
def test_reads_at_a_graph_break():
    @torch.compile(backend="eager")
    def read(tensor):
        return ctypes.string_at(tensor.data_ptr(), 64), tensor.tolist(), tensor[0, 0].item()

    with open_session(memory_budget="64MiB", min_tensor_size=64) as session:
        for _ in range(2):
            assert read(dropped(session)[0]) == (
                (base() * 2).numpy().tobytes(),
                (base() * 2).tolist(),
                0.125,
            )


def test_a_pointer_outlasts_an_operator_that_is_split():
    with open_session(memory_budget="1MiB", min_tensor_size=64) as session:
        tensor, others = base(), [torch.ones(20_000, device=ACCELERATOR) for _ in range(40)]
        address = int(tensor.data_ptr())
        for _ in range(16):
            torch._foreach_mul_(others, 2)
            assert address_of(storage_of(tensor)) == address
        torch._foreach_mul_(others, 2)
        assert record_of(session, tensor).state == EVICTED
