"""Tensors come, change, move and go on several threads at once, and each always has its value."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import ACCELERATOR, KIB, evict_everything, exported, open_session, record_of

from teraio_lightning.gate.library import native
from teraio_lightning.gate.shared import EVICTED, FETCHING, RESIDENT, status

pytestmark = pytest.mark.any_device

THREADS, BUDGET = 3, 256 * KIB
INDEX = st.integers(0, 99)
CHANGES = st.sampled_from([
    lambda x: x.add_(1), lambda x: torch._foreach_add_([x], 1), lambda x: x.copy_(x + 1),
    lambda x: exported(x).__iadd__(1),
])  # fmt: skip


class Tensors(RuleBasedStateMachine):
    @initialize(host=st.sampled_from([0, 64 * KIB]))
    def start(self, host):
        self.stack = ExitStack()
        options = {"memory_budget": BUDGET, "min_tensor_size": KIB, "host_memory": host}
        self.session = self.stack.enter_context(open_session(**options))
        self.pool, self.memory = self.stack.enter_context(ThreadPoolExecutor(THREADS)), self.session.memory
        self.entries = []  # each a tensor and its value
        self.make([4, 2, 6] * 8)

    def entry(self, index):
        return self.entries[index % len(self.entries)]

    @rule(sizes=st.lists(st.integers(1, 6), min_size=1, max_size=6))
    def make(self, sizes):
        def one(size):
            return [torch.full((size * KIB + 1,), float(size), device=ACCELERATOR), size]

        self.entries += self.pool.map(one, sizes)

    @rule(changes=st.lists(CHANGES, min_size=THREADS, max_size=THREADS), move=st.booleans())
    def change_all(self, changes, move):
        def work(entries, change):
            for entry in entries:
                change(entry[0])
                entry[1] += 1

        jobs = [self.pool.submit(work, self.entries[n::THREADS], change) for n, change in enumerate(changes)]
        if move:
            evict_everything(self.session)
        for job in jobs:
            job.result(timeout=60)

    @rule(index=INDEX, to_host=st.booleans(), cancel=st.booleans())
    def move(self, index, to_host, cancel):
        def start():
            self.memory.pins.release_finished()
            if record.state == RESIDENT and not record.is_pinned:
                self.memory.residency.evict(record, to_host=to_host)
            elif record.state == EVICTED:
                native.fetch_now(record)
            if cancel:
                native.cancel(record)

        record = record_of(self.session, self.entry(index)[0])
        self.memory.exclusively(start)

    @precondition(lambda self: len(self.entries) > 3)
    @rule(index=INDEX)
    def delete(self, index):
        self.pool.submit(self.entries.pop(index % len(self.entries)).clear).result()

    @rule()
    def interrupt(self):
        with pytest.raises(ZeroDivisionError):
            self.memory.exclusively(lambda: 1 / 0)

    @rule()
    def read_all_on_every_thread(self):
        def read(_):
            return [tensor.unique().tolist() for tensor, _ in self.entries]

        assert all(
            found == [[value] for _, value in self.entries] for found in self.pool.map(read, range(THREADS))
        )

    @invariant()
    def the_counts_are_right(self):
        def check():
            self.memory.residency.collect(small_too=True)
            records = self.memory.registry.all()
            in_memory = sum(record.size for record in records if record.state != EVICTED)
            assert status.resident == in_memory <= BUDGET * 1.5 and status.live == sum(
                r.size for r in records
            )
            for record in records:
                if (storage := record()) is not None:  # a placeholder is not resizable
                    assert storage.resizable() == (record.state not in (EVICTED, FETCHING))

        self.memory.exclusively(check)

    def teardown(self):
        if hasattr(self, "stack"):
            with self.stack:
                self.read_all_on_every_thread()
                assert self.session.stats.traffic.ssd_read
            assert [tensor.unique().tolist() for tensor, _ in self.entries] == [
                [value] for _, value in self.entries
            ]


def test_tensors_on_several_threads(request):
    examples = request.config.getoption("--programs") // 3
    run_state_machine_as_test(
        Tensors,
        settings=settings(
            max_examples=examples, stateful_step_count=12, derandomize=True, deadline=None, database=None
        ),
    )
