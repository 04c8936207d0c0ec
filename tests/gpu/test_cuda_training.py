"""Training on CUDA has stock's bits, and PyTorch's own counters show that the budget held."""

import gc
from functools import partial

import lightning as L
import pytest
import torch
from cuda_support import DATA, OPTIONS, compare_on_gpu, delayed_model
from launching import with_lightning
from support import MIB, Model, Side, batches, compare, needs_a_real_device, open_session

from teraio_lightning import BudgetError, estimate
from teraio_lightning.gate.library import native


@pytest.mark.parametrize(
    "tiers", [{"host_memory": 0}, {}, {"host_memory": "100MiB", "checksums": True}], ids=str
)
def test_tiers(tiers):
    assert compare_on_gpu(delayed_model, options=tiers).steps[-1].planned


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.slow)])
def test_precision_with_accumulation_and_clipping(precision):
    settings = {"precision": precision, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
    compare_on_gpu(delayed_model, DATA(8), **settings)


def test_changing_lengths():
    """A batch longer than any before outgrows the pool of small blocks, and is still refused nothing."""
    make_model = partial(delayed_model, optimizer=partial(torch.optim.AdamW, fused=True))
    watch = compare_on_gpu(make_model, DATA(length=[32, 40, 16, 50, 24, 20]), steady=1)
    assert not any(batch.ooms for batch in watch.allocator)


@pytest.mark.slow
def test_weights_that_are_on_the_gpu_before_fit_count_once():
    def used(make_model):
        return compare_on_gpu(make_model, DATA(4), steady=1).allocator[-1].allocated

    assert used(lambda: delayed_model().cuda()) > used(delayed_model) - 20 * MIB


def test_a_model_that_is_built_empty_and_filled_later():
    def scenario(side):
        gc.collect()
        trainer, weights = side.trainer(), delayed_model(depth=8).state_dict()
        with trainer.init_module(empty_init=True):
            model = delayed_model(depth=8)
        model.load_state_dict(weights)
        assert (torch.cuda.memory_reserved() <= 160 * MIB) or not side.options
        return trainer.predict(model, DATA(1, length=2))

    compare(scenario, **OPTIONS | {"memory_budget": 160 * MIB})


def test_checkpoints():
    class Saver(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            trainer.save_checkpoint("model.ckpt")

    def scenario(side):
        side.fit(delayed_model(), DATA(2), callbacks=[Saver()])
        saved = torch.load("model.ckpt", "cpu")["state_dict"]
        return saved, side.fit(delayed_model(), DATA(1), ckpt_path="model.ckpt", max_epochs=2)[0]

    compare(scenario, **OPTIONS)


def test_a_budget_below_one_operator():
    with pytest.raises(BudgetError, match="memory_budget"):
        Side(OPTIONS | {"memory_budget": 48 * MIB}).fit(delayed_model(1536, 1), DATA(2))


@needs_a_real_device
def test_fsdp_on_one_gpu():
    with_lightning("fsdp", accelerator="cuda", devices=1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl():
    with_lightning("ddp", "ddp_options", "fsdp", "fsdp_mixed_precision", accelerator="cuda")


def test_an_estimate_for_this_machine(monkeypatch):
    monkeypatch.setattr("teraio_lightning.tools.estimation.local._SIDE", 256)
    monkeypatch.setenv("TERAIO_SSD_BANDWIDTH", "10MB/s")
    stored = estimate(Model(depth=1), batches().dataset[0], gpu="local")._stored
    assert 0.5 < stored.budget / torch.cuda.mem_get_info()[1] <= 0.9 and stored.plan.machine.ssd_read == 1e7


@pytest.mark.skipif(not hasattr(torch.backends.cuda, "cublaslt_workspace_size"), reason="an older PyTorch")
def test_the_gate_is_told_of_the_settings_that_it_cannot_see(monkeypatch):
    with open_session(**OPTIONS):
        told = []
        monkeypatch.setattr(native, "forget_settings", lambda: told.append(True))
        for setting in (
            torch.backends.cuda.cublas_workspace_size,
            torch.backends.cuda.cublaslt_workspace_size,
        ):
            setting(setting())
        torch.cuda.tunable.enable(False)
    assert len(told) == 3
