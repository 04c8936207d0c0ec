"""Which tensors count as another expert's weights."""

import pytest

from teraio_lightning.planner.trace import Op, TensorRecord, Trace
from teraio_lightning.planner.variations import counterparts, with_first_weights_throughout


def trace_of(sizes, *batches, writes=(), kind="weights"):
    tensors = tuple(TensorRecord(size, kind, str(slot), True) for slot, size in enumerate(sizes))
    ops = tuple(Op("mm", 1.0, inputs, (), writes) for inputs in batches)
    return Trace(ops, tensors, tuple(range(len(ops))))


def test_weights_are_paired_by_size_and_then_by_age():
    assert counterparts(trace_of([8, 4, 8, 4, 8, 8], (0, 1, 2))) == {0: 4, 2: 5, 1: 3}


@pytest.mark.parametrize(
    "trace",
    [
        trace_of([8, 4, 9, 4], (0, 1)),
        trace_of([8, 8, 8], (0,)),
        trace_of([8, 8], (0,), writes=(0,)),
        trace_of([8, 8], (0,), (0, 1)),
        trace_of([8, 8], (0,), kind="activations"),
    ],
    ids=["another model", "three alike", "a trained one and its average", "used together", "data"],
)
def test_what_is_no_second_expert(trace):
    assert counterparts(trace) == {} and with_first_weights_throughout(trace) is trace


def test_a_step_with_both_experts_is_planned_as_if_it_had_only_the_first():
    trace = with_first_weights_throughout(trace_of([8, 4, 8, 4], (2, 3), (0, 1), (2, 3)))
    assert [op.inputs for op in trace.ops] == [(2, 3)] * 3
