"""Which storage compaction evicts in place of one that lies in its way."""

from types import SimpleNamespace

import pytest

from teraio_lightning.memory.compaction import Compactor


def resident(address, time_to_use, has_copy):
    idle = {"state": 0, "users": 0, "last_use": 0, "is_pinned": False, "on_side_stream": False}
    return SimpleNamespace(
        address=address, size=8, offloadable=True, host_end=int(has_copy), time_to_use=time_to_use, **idle
    )


@pytest.mark.parametrize(("time_to_use", "evicts_the_copied"), [(300, True), (3000, False)])
def test_a_storage_with_a_copy_goes_first_unless_another_is_needed_far_later(time_to_use, evicts_the_copied):
    in_the_way = resident(0, 10, has_copy=False)
    copied, unwritten = resident(100, 100, has_copy=True), resident(200, time_to_use, has_copy=False)
    asked = []
    compactor = Compactor(
        registry=SimpleNamespace(offloadable=lambda: [in_the_way, unwritten, copied]),
        residency=SimpleNamespace(clock=1),
        allocator=None,
        evict=lambda record, _: asked.append(record),  # which declines, so that the gate is not needed
        time_to_use=lambda record: record.time_to_use,
    )
    compactor.substitute(in_the_way, 0, 8)
    assert asked == [copied if evicts_the_copied else unwritten]
