"""Loops that call no `backward`, or no `step` of their own, get a plan too."""

import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ACCELERATOR, TIGHT, WIDTH, Net, batches, compare_loop, loss_of
from torch.utils.checkpoint import checkpoint

from teraio_lightning import offload
from teraio_lightning.planner.files import load_trace
from teraio_lightning.session import Session

pytestmark = pytest.mark.any_device


def test_optimizers_stepped_in_backward_hooks():
    def loop(_):
        net = Net(depth=2).to(ACCELERATOR)
        optimizers = {weight: torch.optim.AdamW([weight]) for weight in net.parameters()}

        def update(weight):
            optimizers[weight].step()
            weight.grad = None

        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(update)
        for tokens in batches(5):
            loss_of(net(tokens.to(ACCELERATOR)), tokens.to(ACCELERATOR)).backward()
        return net.state_dict()

    stats, _ = compare_loop(loop)
    assert stats.steps == 5 and stats.planned


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_gradients_from_torch_func(with_optimizer):
    def loop(_):
        net = Net(depth=2).to(ACCELERATOR)
        weights, optimizer = dict(net.named_parameters()), torch.optim.AdamW(net.parameters())
        gradient = torch.func.grad(
            lambda w, tokens: loss_of(torch.func.functional_call(net, w, tokens), tokens)
        )
        for tokens in batches(5 if with_optimizer else 13):
            gradients = gradient({name: w.detach() for name, w in weights.items()}, tokens.to(ACCELERATOR))
            if with_optimizer:
                for name, weight in weights.items():
                    weight.grad = gradients[name]
                optimizer.step()
            else:
                weights = {name: w.detach() - 0.1 * gradients[name] for name, w in weights.items()}
        return weights

    stats, _ = compare_loop(loop)
    assert stats.steps == 5 and stats.planned


def test_the_summary_counts_generation_between_steps(capsys):
    net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).to(ACCELERATOR)
    optimizer, x = torch.optim.SGD(net.parameters()), torch.ones(256, device=ACCELERATOR)
    with offload(offload_dirs="ssd", **TIGHT):
        for _ in range(6):
            with torch.no_grad():
                for _ in range(4):
                    net(x)
            net(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert "s with the generation, evaluation and data loading" in capsys.readouterr().err


@pytest.mark.parametrize("reentrant", [False, True])
def test_hooks_that_update_the_weights_without_any_optimizer(reentrant):
    @torch.no_grad()
    def update(weight):
        weight.add_(weight.grad, alpha=-0.01)
        weight.grad = None

    def loop(_):
        net = Net(depth=3).to(ACCELERATOR).requires_grad_(not reentrant)
        if reentrant:  # which hides the weights from the outer backward pass
            net.run_block = lambda block, x: checkpoint(block, x.requires_grad_(), use_reentrant=True)
        for weight in net.blocks.requires_grad_(True).parameters():
            weight.register_post_accumulate_grad_hook(update)
        for tokens in batches(5):
            loss_of(net(tokens.to(ACCELERATOR)), tokens.to(ACCELERATOR)).backward()
        return net.state_dict()

    stats, session = compare_loop(loop)
    assert stats.steps == 5 and stats.planned and len(session.stats.trace.batch_starts) == 1


def test_adapters_outside_the_model_after_an_encoder_that_a_restart_skips(capsys):
    def loop(_):
        net, encoder = Net(depth=3).requires_grad_(False).to(ACCELERATOR), Net(depth=1).to(ACCELERATOR)
        adapters = [torch.nn.Linear(WIDTH, WIDTH).to(ACCELERATOR) for _ in net.blocks]
        for block, adapter in zip(net.blocks, adapters, strict=True):
            block.forward = lambda x, frozen=block.forward, adapter=adapter: frozen(x) + adapter(x)
        optimizer = torch.optim.AdamW(p for adapter in adapters for p in adapter.parameters())
        with torch.no_grad():
            for tokens in batches(encoded):
                encoder(tokens.to(ACCELERATOR))
        for index, tokens in enumerate(batches(10)):
            loss_of(net(tokens.to(ACCELERATOR)), tokens.to(ACCELERATOR)).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return [adapter.state_dict() for adapter in adapters]

    for encoded, message in ((6, "plan frozen after step 2"), (0, "profiling skipped")):
        stats, session = compare_loop(loop, plan_file="plan.json")
        trace, log = session.stats.trace, capsys.readouterr().err
        assert stats.steps == 5 and len(trace.batch_starts) == 2 and any(op.updates for op in trace.ops)
        assert (
            message in log and "profiling step 4" not in log and session.stats.measured.unplanned_fetches <= 2
        )
        assert ("inference planned for a pass of Net" in log) == bool(encoded)
        assert any(tensor.name == "the optimizer's parameter 0" for tensor in trace.tensors)


def test_a_recording_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr("teraio_lightning.runtime.recorder._MOST_OPERATORS", 1000)
    lengths = []

    def loop(run):
        net = Net(depth=3).to(ACCELERATOR)
        for tokens in batches(12):
            loss_of(net(tokens.to(ACCELERATOR)), tokens.to(ACCELERATOR)).backward()
            if run:
                lengths.append(sum(each.position for each in Session.current.executor.batch.recorders))
        return [weight.grad for weight in net.parameters()]

    compare_loop(loop)
    assert 0 < max(lengths) < 1500 and lengths[-1] == 0


def test_what_the_script_does_after_training_is_no_part_of_a_step(monkeypatch, capsys):
    clock = SimpleNamespace(late=0, process_time=time.process_time)
    clock.perf_counter = lambda: time.perf_counter() + clock.late
    monkeypatch.setattr("teraio_lightning.runtime.meter.time", clock)
    net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).to(ACCELERATOR)
    optimizer = torch.optim.AdamW(net.parameters())
    with offload(offload_dirs="ssd", plan_file="plan.json", **TIGHT) as run:
        for _ in range(5):
            net(torch.ones(3, 256, device=ACCELERATOR)).sum().backward()
            optimizer.step()
        clock.late = 1e6
    assert 0 < run.stats.step_seconds < 1e5 and 0 < load_trace(Path("plan.json")).measured.seconds < 1e5
    assert re.search(
        r"4 steps in [\d.]+ seconds: .* samples a second; \d+% of that time", capsys.readouterr().err
    )
