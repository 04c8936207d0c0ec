"""Moving the optimizer's update, into backward or the next forward pass, is invisible."""

import ctypes
import os
import pickle
from dataclasses import replace
from functools import partial

import lightning as L
import pytest
import torch
from support import (
    ACCELERATOR,
    MIB,
    Model,
    batches,
    compare,
    exported,
    moved_update,
    needs_a_real_device,
    state_of,
)

from teraio_lightning.planning.plan import Move
from teraio_lightning.runtime.session import Session

pytestmark = pytest.mark.any_device


@pytest.fixture(autouse=True)
def _always_moved():
    with moved_update():
        yield


def early_slices(scenario, **options):
    watch = compare(scenario, **{"memory_budget": 2.5 * MIB, "recompute": False} | options)
    return watch.session.room.counters.early_slices, watch


@pytest.mark.parametrize(
    ("flavour", "accumulate"),
    [({}, 2), ({"foreach": True, "amsgrad": True}, 1), ({"fused": True}, 1)],
    ids=str,
)
def test_same_bits_under_a_schedule(flavour, accumulate):
    def scheduled(parameters):
        optimizer = torch.optim.AdamW(parameters, **flavour)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def scenario(side):
        model = Model(optimizer=scheduled, tied=True, depth=3)
        return side.fit(model, batches(5 * accumulate), accumulate_grad_batches=accumulate)

    done, watch = early_slices(scenario)
    assert done == 3 * len(watch.session.pilot.training.plan.early_slices) > 0
    assert watch.steps[-1].unplanned_fetches == 0


def test_with_a_host_tier():
    assert early_slices(lambda side: side.fit(Model(depth=3), batches(5)), host_memory=MIB)[0]


def weight(model):
    return model.net.blocks[1].qkv.weight


MEDDLING = {
    "reads": lambda model, optimizer: (
        weight(model).clone(),
        optimizer.state[weight(model)]["exp_avg"].tolist(),
    ),
    "saves": lambda model, optimizer: (
        model.trainer.save_checkpoint("now.ckpt"),
        torch.load("now.ckpt")["state_dict"],
    ),
    "clips": lambda model, optimizer: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "writes": lambda model, optimizer: weight(model).data.mul_(0.5).sum(),
    "writes a view": lambda model, optimizer: (
        exported(model.net.blocks[1].qkv.bias.grad).__imul__(2).sum().item()
    ),
    "replaces": lambda model, optimizer: setattr(weight(model), "grad", -weight(model).grad),
    "rebinds": lambda model, optimizer: setattr(weight(model), "data", torch.full_like(weight(model), 0.01)),
    "drops": lambda model, optimizer: setattr(weight(model), "grad", None),
    "resets": lambda model, optimizer: optimizer.state.clear(),
    "retunes": lambda model, optimizer: optimizer.param_groups[0].update(lr=0.05),
}


@pytest.mark.parametrize("name", MEDDLING)
def test_a_hook_that_meddles_once_the_plan_is_frozen(name):
    class Meddler(L.Callback):
        def on_before_optimizer_step(self, trainer, model, optimizer):
            if trainer.global_step == 3:
                self.seen = MEDDLING[name](model, optimizer)

    def scenario(side):
        meddler = Meddler()
        return side.fit(Model(depth=3), batches(5), callbacks=[meddler]), meddler.seen

    assert early_slices(scenario)[0]


def test_an_exception_in_backward_leaves_no_trace_of_it():
    def scenario(side):
        model, trainer = Model(depth=3), side.trainer()
        model.net.embed.weight.register_hook(lambda _: 1 / 0 if model.global_step == 3 else None)
        with pytest.raises(ZeroDivisionError):
            trainer.fit(model, batches(5))
        return state_of(trainer)

    assert early_slices(scenario)[0]


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [(torch.optim.AdamW, {"gradient_clip_val": 1.0}), (partial(torch.optim.SGD, momentum=0.9), {})],
    ids=["clipping", "sgd"],
)
def test_where_it_cannot_run_early(optimizer, settings):
    assert not early_slices(lambda side: side.fit(Model(optimizer=optimizer), batches(4), **settings))[0]


def deferred(scenario, **options):
    watch = early_slices(scenario, **{"defer_update": True} | options)[1]
    return watch.session.engine.deferred.done, watch


@pytest.mark.parametrize("flavour", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_deferred_with_clipping_and_validation(flavour, quick_operators, monkeypatch):
    monkeypatch.setattr(
        "teraio_lightning.runtime.pilot._PATIENCE", 99
    )  # a step that is recorded defers nothing

    def scenario(side):
        model = Model(optimizer=partial(torch.optim.AdamW, **flavour), tied=True, depth=2)
        settings = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2, "val_check_interval": 8}
        return side.fit(model, batches(14), batches(1), **settings)

    done, watch = deferred(scenario)
    assert done == 5 * len(watch.session.pilot.training.plan.delays) > 0
    assert watch.steps[-1].unplanned_fetches == 0


def in_a_forked_child(model, optimizer):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, ctypes.string_at(torch._C.TensorBase.data_ptr(weight(model)), 4000))
        os._exit(0)
    os.waitpid(child, 0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        return pipe.read()


AFTER_THE_STEP = (
    MEDDLING
    | {
        "exports": lambda model, optimizer: exported(weight(model).detach()).tolist(),
        "pickles": lambda model, optimizer: pickle.loads(pickle.dumps(optimizer.state[weight(model)])),
        "zeroes": lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    }
    | ({"forks": in_a_forked_child} if ACCELERATOR == "cpu" else {})
)


@pytest.mark.parametrize("name", sorted(AFTER_THE_STEP.keys() - {"clips", "drops", "replaces", "retunes"}))
def test_a_hook_that_meddles_while_the_update_is_deferred(name):
    class Meddler(L.Callback):
        def on_train_batch_end(self, trainer, model, *_):
            if trainer.global_step == 3:
                assert not Session.current or Session.current.engine.deferred.queue
                self.seen = AFTER_THE_STEP[name](model, trainer.optimizers[0])

    def scenario(side):
        meddler = Meddler()
        return side.fit(Model(depth=2), batches(4), callbacks=[meddler], gradient_clip_val=0.5), meddler.seen

    assert deferred(scenario, within=1.1 if name == "pickles" else 1)[0]  # loading allocates unseen


@needs_a_real_device
def test_sparse_state_is_updated_at_once():
    def scenario(side):
        model = Model(optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9), depth=3)
        model.net.embed.sparse = True
        model.on_before_optimizer_step = lambda _: [p.grad.mul_(0.5) for p in model.parameters()]
        return side.fit(model, batches(5))

    assert deferred(scenario, within=1.1)[0]  # a sparse result's size is known only afterwards


def test_deferring_is_off_unless_asked_for():
    assert not deferred(lambda side: side.fit(Model(), batches(4), gradient_clip_val=0.5), defer_update=None)[
        0
    ]


def test_a_plan_may_send_away_what_a_deferred_operator_has_just_made(monkeypatch):
    plan_for = Session.plan_for

    def with_more_moves(session, trace, recompute):
        plan = plan_for(session, trace, recompute)
        ops = plan.reordered(trace).ops
        made = [(slot, at) for at, op in enumerate(ops) if op.deferrable for slot in op.outputs]
        assert made and plan.delays
        return replace(plan, moves=(*plan.moves, *(Move(slot, at, None, at + 9, "ssd") for slot, at in made)))

    monkeypatch.setattr(Session, "plan_for", with_more_moves)
    watch = compare(
        lambda side: side.fit(Model(depth=2), gradient_clip_val=0.1),
        memory_budget=2 * MIB,
        recompute=False,
        defer_update=True,
    )
    assert watch.session.engine.deferred.done
