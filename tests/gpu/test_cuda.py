"""Parity and the budget on a real GPU, with deterministic algorithms and delays injected between kernels."""

import random
from functools import partial

import lightning as L
import pytest
import torch
from launching import with_lightning
from support import MIB, Model, Net, Side, batches, compare

from teraio_lightning import BudgetError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# The model has 390 MiB of weights and needs about 2 GiB.
OPTIONS = {"accelerator": "cuda", "memory_budget": 512 * MIB, "min_tensor_size": "64KiB", "host_memory": 0}
DATA = partial(batches, rows=4, length=256)


def delayed_model(**options):
    """The GPU falls far behind the host, so that a missing wait shows as different bits."""
    model, choose = Model(Net(1024, 8, dropout=0.1), **options), random.Random(0)

    def delay(*_):
        torch.cuda._sleep(choose.randrange(20_000_000))

    for block in model.net.blocks:
        block.register_forward_pre_hook(delay)
        block.out.weight.register_hook(delay)
    return model


class Reserved(L.Callback):
    def on_train_start(self, *_):
        torch.cuda.reset_peak_memory_stats()

    def on_train_end(self, trainer, _):
        if session := getattr(trainer.strategy, "session", None):
            assert torch.cuda.max_memory_reserved() <= session.budget


def fit(side, model, data=None, callbacks=(), **settings):
    state = side.fit(
        model, data or DATA(5), deterministic=True, callbacks=[Reserved(), *callbacks], **settings
    )
    torch.use_deterministic_algorithms(False)
    return state


@pytest.mark.parametrize(
    "tiers", [{}, {"host_memory": "3GiB"}, {"host_memory": "256MiB", "checksums": True}], ids=str
)
def test_tiers(tiers):
    assert compare(lambda side: fit(side, delayed_model()), **OPTIONS | tiers).steps[-1].planned


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true"])
def test_precision_with_accumulation_and_clipping(precision):
    settings = {"precision": precision, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    compare(lambda side: fit(side, delayed_model(), DATA(8), **settings), **OPTIONS)


def test_recomputation_and_the_early_update():
    fused = partial(torch.optim.AdamW, fused=True)
    options = OPTIONS | {"memory_budget": 1400 * MIB, "ssd_bandwidth": "2GB/s"}
    watch = compare(lambda side: fit(side, delayed_model(optimizer=fused), DATA(4, rows=16)), **options)
    assert watch.session.engine.recomputer.recomputed_bytes


def test_changing_lengths():
    compare(lambda side: fit(side, delayed_model(), DATA(length=[128, 256, 64, 200, 400, 90])), **OPTIONS)


def test_direct_access_and_checkpoints():
    class Reader(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.save_checkpoint("model.ckpt")
            self.seen = torch.load("model.ckpt", "cpu")["state_dict"], model.net.head.weight[0].tolist()

    def scenario(side):
        reader = Reader()
        first = fit(side, delayed_model(), DATA(3), [reader]), reader.seen
        return first, fit(side, delayed_model(), DATA(3), ckpt_path="model.ckpt", max_epochs=2)

    compare(scenario, **OPTIONS)


def test_a_planned_step_never_waits_for_the_whole_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("a device-wide wait"))
    assert compare(lambda side: fit(side, delayed_model()), **OPTIONS).steps[-1].unplanned_fetches == 0


def test_a_budget_below_one_operator():
    with pytest.raises(BudgetError, match="memory_budget"):
        Side({"memory_budget": 128 * MIB, "host_memory": 0}, "cuda").fit(delayed_model(), DATA(2, rows=64))


def test_fsdp_on_one_gpu():
    with_lightning("fsdp", accelerator="cuda", devices=1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl():
    with_lightning("ddp", "ddp_options", "fsdp", "fsdp_mixed_precision", accelerator="cuda")
