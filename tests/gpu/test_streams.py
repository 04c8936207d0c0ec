"""Every wait between streams and threads is needed, and none is missing."""

import lightning as L
import pytest
import torch
from support import MIB, STANDIN, Model, batches, compare

from teraio_lightning.memory.residency import Residency
from teraio_lightning.storage.store import Store

pytestmark = pytest.mark.small_budget


def reseed(seed):
    if STANDIN:
        STANDIN.reseed(seed)


@pytest.mark.parametrize("seed", range(4))
def test_training(seed):
    reseed(seed)
    watch = compare(lambda side: side.fit(Model(depth=2), batches(4)), host_memory=seed % 2 * MIB)
    assert watch.steps[-1].unplanned_fetches == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_users_side_stream(seed):
    class Average(L.Callback):
        def on_train_start(self, _, model):
            self.stream, self.totals = torch.cuda.Stream(), [0] * len(list(model.parameters()))

        def on_train_batch_end(self, _, model, *__):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.totals = [
                    old + p.detach() for old, p in zip(self.totals, model.parameters(), strict=True)
                ]
            torch.rand(300_000, device="cuda").sum()  # takes whatever memory is handed back too early
            torch.cuda.current_stream().wait_stream(self.stream)

    def scenario(side):
        average = Average()
        return side.fit(Model(depth=2), batches(4), callbacks=[average]), average.totals

    reseed(seed)
    compare(scenario)


def skip_fence(method):
    def mutate(monkeypatch):
        original = getattr(Store, method)

        def careless(store, *arguments):
            with monkeypatch.context() as patch:
                patch.setattr(store.device, "fence", lambda: lambda: None)
                return original(store, *arguments)

        monkeypatch.setattr(Store, method, careless)

    return mutate


def finish_at_once(method):
    def mutate(monkeypatch):
        original = getattr(Residency, method)

        def careless(residency, record, *rest, **options):
            result = original(residency, record, *rest, **options)
            if record.transfer:
                record.transfer.cancel()  # so that it cannot crash the process
                residency._finish(record)
            return result

        monkeypatch.setattr(Residency, method, careless)

    return mutate


@pytest.mark.skipif(not STANDIN, reason="on a real GPU, a race need not show")
@pytest.mark.parametrize(
    "remove_wait",
    [skip_fence("write"), skip_fence("read"), finish_at_once("evict"), finish_at_once("fetch")],
    ids=["before-write", "before-read", "before-free", "before-use"],
)
def test_removing_any_wait_is_noticed(monkeypatch, remove_wait):
    remove_wait(monkeypatch)
    with pytest.raises(AssertionError, match="results differ"):
        compare(
            lambda side: side.fit(Model(depth=2), batches(2)), min_tensor_size=32 << 10, memory_budget=2 * MIB
        )
