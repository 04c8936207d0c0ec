"""Most operators of a steady step take the fast path, which must decide nothing differently."""

import pytest
import torch
from support import MIB, Model, batches, compare
from torch.overrides import TorchFunctionMode

from teraio_lightning.dispatch.mode import DECLINED, OffloadMode
from teraio_lightning.execution import launcher


@pytest.fixture
def taken(monkeypatch):
    outcomes, run = [], OffloadMode._fast_path

    def noting(*args):
        result = run(*args)
        outcomes.append(result is not DECLINED)
        return result

    monkeypatch.setattr(OffloadMode, "_fast_path", noting)
    return outcomes


def test_a_planned_step_stays_on_its_trace(taken):
    watch = compare(lambda side: side.fit(Model()), memory_budget=6 * MIB, recompute=False)
    assert sum(taken) > len(taken) / 2 and not watch.offloader._controller.training.prefetcher.matcher.misses
    assert not watch.steps[-1].unplanned_fetches


@pytest.mark.parametrize("budget", [16 * MIB, 64 * MIB])
def test_a_model_that_fits_needs_no_forecasts_once_it_is_profiled(taken, monkeypatch, budget):
    steps, forecast = set(), launcher.forecast
    model = None

    def noting(op, *args):
        steps.add(model.global_step if op.name == "aten.mm.default" else 0)
        return forecast(op, *args)

    def scenario(side):
        nonlocal model
        return side.fit(model := Model())

    monkeypatch.setattr(launcher, "forecast", noting)
    compare(scenario, memory_budget=budget, offloads=False)
    assert steps <= {0, 1} and sum(taken) > 0.95 * len(taken)


def test_the_budget_holds_when_a_model_that_fitted_outgrows_it():
    data = batches(rows=2, length=[48] * 4 + [240, 48, 240])
    watch = compare(lambda side: side.fit(Model(), data), memory_budget=16 * MIB)
    assert not watch.steps[3].written and watch.steps[4].written


def doubling(func, args, kwargs):
    with torch._C.DisableTorchFunction():
        result = func(*args, **kwargs or {})
        return result * 2 if func in (torch.mul, torch.Tensor.mm, torch.Tensor.t) else result


class DoublingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return doubling(func, args, kwargs)


class DoublingMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return doubling(func, args, kwargs)


def test_overrides_of_python_functions_do_not_reach_operators_called_from_cpp():
    class Overriding(Model):
        def training_step(self, tokens, batch_idx):
            loss = super().training_step(tokens, batch_idx)
            with DoublingMode():  # a traced graph runs in C++, as an extension's kernels do
                loss = squared(loss)
            return loss * torch.ones(()).as_subclass(DoublingTensor)

    squared = torch._C.parse_ir(
        "graph(%x : Tensor):\n  %y : Tensor = aten::mul(%x, %x)\n  return (%y)",
    )
    squared = torch._C._create_function_from_graph("squared", squared)
    compare(lambda side: side.fit(Overriding()), memory_budget=64 * MIB, offloads=False)
