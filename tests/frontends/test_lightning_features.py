"""The rest of Lightning."""

import threading
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, StochasticWeightAveraging
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from lightning.pytorch.trainer.connectors import accelerator_connector
from lightning.pytorch.tuner import Tuner
from support import (
    ACCELERATOR,
    MIB,
    QUIET,
    TIGHT,
    VOCAB,
    Model,
    Net,
    Side,
    batches,
    compare,
    loss_of,
    state_of,
)
from torch.utils.data import DataLoader

from teraio_lightning import ConfigError, TeraIOStrategy
from teraio_lightning.session import Session

pytestmark = pytest.mark.any_device


def test_manual_optimization_with_two_optimizers():
    class Manual(Model):
        def __init__(self):
            super().__init__(depth=2)
            self.other, self.automatic_optimization = Net(depth=2), False

        def configure_optimizers(self):
            return torch.optim.Adam(self.net.parameters()), torch.optim.RMSprop(self.other.parameters())

        def training_step(self, tokens, batch_idx):
            for net, optimizer in zip((self.net, self.other), self.optimizers(), strict=True):
                self.manual_backward(loss_of(net(tokens), tokens))
                if batch_idx % 2:
                    optimizer.step()
                    optimizer.zero_grad()

    assert compare(lambda side: side.fit(Manual(), batches(10))).steps[-1].unplanned_fetches == 0


def test_grad_scaler_with_skipped_steps():
    def scenario(side):
        scaler = torch.amp.GradScaler(ACCELERATOR, init_scale=2.0**21, backoff_factor=0.25)
        plugin = MixedPrecision("16-mixed", ACCELERATOR, scaler)
        state = side.fit(Model(depth=2), batches(6, length=16), plugins=[plugin], gradient_clip_val=1.0)
        assert scaler.get_scale() < 2.0**21 and state[1][0]
        return state

    compare(scenario)


def test_a_closure_optimizer():
    lbfgs = partial(torch.optim.LBFGS, max_iter=3, history_size=2)
    compare(lambda side: side.fit(Model(optimizer=lbfgs, depth=2), batches(3)), memory_budget=5 * MIB)


@pytest.mark.parametrize("entry", ["validate", "test", "predict"])
def test_evaluation_is_prefetched(entry):
    fetches = []

    class Count(L.Callback):
        def on_test_batch_end(self, *_):
            fetches.extend([Session.current.stats.unplanned_fetches] if Session.current else [])

        on_validation_batch_end = on_predict_batch_end = on_test_batch_end

    compare(
        lambda side: getattr(side.trainer(callbacks=[Count()]), entry)(Model(), batches(4)),
        memory_budget=1.25 * MIB,
    )
    assert fetches[0] > 0 and fetches[3] == fetches[1]


def test_predicting_from_an_iterable_dataset_and_two_loaders():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(batches(3))

    class Predictor(Model):
        def predict_step(self, tokens, batch_idx, dataloader_idx=0):
            return self.net(tokens)

    def scenario(side):
        loaders = [DataLoader(Stream(), None), batches(2)], DataLoader(Stream(), None)
        return [side.trainer().predict(Predictor(), data) for data in loaders]

    compare(scenario)


def test_tuner():
    class Tunable(Model):
        lr, batch_size = 1e-3, 1
        validation_step = L.LightningModule.validation_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), self.lr)

        def train_dataloader(self):
            return DataLoader(torch.arange(16 * 24).reshape(16, 24) % VOCAB, self.batch_size)

    def scenario(side):
        trainer, model = side.trainer(), Tunable(depth=2)
        Tuner(trainer).scale_batch_size(model, max_trials=2, init_val=1, steps_per_trial=2)
        losses = Tuner(trainer).lr_find(model, num_training=4, update_attr=False).results["loss"]
        trainer.fit(model)
        return state_of(trainer), model.batch_size, losses

    compare(scenario)


def test_repeated_fit_and_two_trainers():
    def scenario(side):
        first, second, model = side.trainer(), side.trainer(), Model()
        alias = model.net.head.weight.data
        first.fit(model, batches(3))
        second.fit(Model(depth=2), batches(3))
        first.fit_loop.max_epochs = 2
        first.fit(model, batches(3))
        return state_of(first), state_of(second), first.validate(model, batches(2), verbose=False), alias

    compare(scenario)


def test_a_trainer_inside_a_callback_shares_the_budget():
    def scenario(side):
        class Nested(L.Callback):
            def on_train_epoch_end(self, *_):
                inner.append(Side(side.options).fit(Model(depth=2), batches(2)))

        inner = []
        return side.fit(Model(), batches(3), max_epochs=2, callbacks=[Nested()]), inner

    compare(scenario)


def test_a_trainer_on_another_thread_is_refused():
    class Elsewhere(L.Callback):
        def on_train_start(self, *_):
            thread = threading.Thread(target=self.attempt)
            thread.start()
            thread.join()

        def attempt(self):
            with pytest.raises(ConfigError, match="one process for each job") as self.caught:
                Side(TIGHT).fit(Model(depth=1))

    elsewhere = Elsewhere()
    Side(TIGHT).fit(Model(depth=1), batches(1), callbacks=[elsewhere])
    assert elsewhere.caught.type is ConfigError


@pytest.mark.parametrize(
    "averaging", [partial(EMAWeightAveraging, decay=0.9), partial(StochasticWeightAveraging, 1e-3, 1)]
)
def test_weight_averaging(averaging):
    compare(lambda side: side.fit(Model(), batches(2), batches(1), max_epochs=3, callbacks=[averaging()]))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_data_loader_workers_read_a_dataset_that_was_offloaded(context):
    class OwnData(Model):
        def train_dataloader(self):
            self.rows = torch.randint(VOCAB, (400, 48))
            sampler = range(0, 400, 70)
            return DataLoader(self.rows, 2, sampler=sampler, num_workers=1, multiprocessing_context=context)

    def scenario(side):
        trainer = side.trainer(max_epochs=2 if context == "fork" else 1)
        trainer.fit(OwnData())
        return state_of(trainer)

    compare(scenario)


def test_notebooks(monkeypatch):
    monkeypatch.setattr(accelerator_connector, "_IS_INTERACTIVE", True)
    monkeypatch.setattr("sys.ps1", ">>> ", raising=False)
    compare(lambda side: side.fit(Model(), batches(2)))
    assert L.Trainer(
        strategy="teraio", accelerator="cpu", devices=2, **QUIET
    ).strategy.launcher.is_interactive_compatible


def test_a_model_spills_as_it_is_built():
    class Late(Model):
        def __init__(self):
            super().__init__(net=False)

        def configure_model(self):
            self.net = self.net or Net(depth=6)

    def scenario(side):
        trainer = side.trainer()
        with trainer.init_module():
            early = Model(depth=6)
        trainer.fit(early, batches(2))
        return state_of(trainer), side.fit(Late(), batches(2))

    compare(scenario)


def test_asynchronous_checkpoints_are_refused():
    with pytest.raises(ConfigError, match="Remove the plugin"):
        L.Trainer(strategy=TeraIOStrategy(), plugins=[AsyncCheckpointIO()], accelerator="cpu", **QUIET)


@pytest.mark.parametrize(("mode", "steps"), [("power", 1), ("binsearch", 2)])
@pytest.mark.small_budget(beyond=MIB // 4)  # the batches that do not fit are tried too
def test_the_tuner_settles_on_a_batch_that_trains(mode, steps):
    class Tunable(Model):
        batch_size = 1
        validation_step = L.LightningModule.validation_step

        def train_dataloader(self):
            return DataLoader(torch.arange(256 * 24).reshape(256, 24) % VOCAB, self.batch_size)

    side, model = Side(TIGHT), Tunable(depth=1)
    trainer = side.trainer(max_steps=4)
    Tuner(trainer).scale_batch_size(model, mode=mode, init_val=4, steps_per_trial=steps)
    trainer.fit(model)
    assert 4 < model.batch_size < 64 and trainer.global_step == 4
