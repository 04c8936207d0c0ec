"""Operator times on a device that runs behind the host. Stamps are plain numbers here."""

import gc

import pytest

from teraio_lightning.backends.cpu import CpuDevice
from teraio_lightning.planner.trace import Op, Trace
from teraio_lightning.runtime.timer import OperatorTimer, Stamps, with_faster_host


@pytest.fixture(autouse=True)
def _no_collections_unasked():
    gc.disable()
    yield
    gc.enable()


class RunsAhead(CpuDevice):
    runs_ahead = True


def seconds_of(*operators):
    """Each is its kernel's time, the host's time before it, and whether it waited behind copies."""
    timer, now = OperatorTimer(RunsAhead(), distributed=False), 0.0
    for kernel, host, waited in operators:
        timer.add(
            Stamps(
                now,
                [(now + 3, now + 3 + kernel / 2), (now + 7 + kernel / 2, now + 7 + kernel)],
                host,
                waited,
                waited,
            )
        )
        now += 7 + kernel  # of which 7 s are stalls, before the kernel and inside malloc
    return pytest.approx(timer.finish(), abs=1e-3)


def test_stalls_do_not_count_and_the_host_hides_behind_long_kernels():
    assert seconds_of((3, 0, False), (1, 1, False), (1, 1, False)) == [3, 1, 1]


def test_a_slow_host_sets_the_pace():
    assert seconds_of((1, 0, False), (1, 4, False), (1, 4, False)) == [1, 4, 4]


def test_waiting_behind_our_own_copies_does_not_count_and_ends_the_hosts_lead():
    assert seconds_of((9, 0, False), (5, 0, True), (1, 2, False)) == [9, 0, 3]


@pytest.mark.parametrize(("in_gap", "in_operator"), [(0.5, 0), (0, 0.5)])
def test_a_full_garbage_collection_is_nobodys_time(in_gap, in_operator):
    timer = OperatorTimer(RunsAhead(), distributed=False)
    timer.add(Stamps(0, [(0, 0.01)], 0, False, False))
    gc.collect()
    timer.add(Stamps(0.01 + in_gap, [(0.01 + in_gap, 0.52)], in_gap, False, False))
    timer.add(Stamps(0.52, [(0.52, 0.53)], 0, False, False))
    assert timer.finish() == pytest.approx([0.01, 0, 0.01], abs=1e-3)
    assert sum(launch.host_seconds for launch in timer.launches) < 1e-3


def test_a_faster_host_shortens_only_the_operators_that_waited_for_it():
    timer = OperatorTimer(RunsAhead(), distributed=False)
    for now, kernel, host in ((0, 1, 0), (1, 1, 8), (2, 9, 4), (11, 1, 4)):
        timer.add(Stamps(now, [(now, now + kernel)], host, False, False))
    trace = Trace(tuple(Op("mm", seconds, (), ()) for seconds in timer.finish()), ())
    faster = with_faster_host(trace, timer.launches, 0.25)
    assert [op.seconds for op in trace.ops] == pytest.approx([1, 8, 12, 1], abs=1e-3)
    assert faster.host_seconds == pytest.approx(4, abs=1e-3)
    assert 12 < faster.seconds < 16 and faster.ops[-1].seconds == 1
