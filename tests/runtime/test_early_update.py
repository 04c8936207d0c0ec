"""Moving the optimizer's update into backward is invisible."""

from functools import partial

import lightning as L
import pytest
import torch
from support import (
    MIB,
    Model,
    batches,
    compare,
    exported,
    moved_update,
    state_of,
)

pytestmark = pytest.mark.any_device


@pytest.fixture(autouse=True)
def _always_moved():
    with moved_update():
        yield


def early_slices(scenario, **options):
    watch = compare(scenario, **{"memory_budget": 2.5 * MIB, "recompute": False} | options)
    return watch.session.stats.early_slices, watch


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
    assert done == 3 * len(watch.session.stats.plan.early_slices) > 0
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
