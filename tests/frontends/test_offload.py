"""`offload` around loops as people write them."""

import copy
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from support import (
    ACCELERATOR,
    MIB,
    QUIET,
    TIGHT,
    Model,
    Net,
    Side,
    adamw,
    batches,
    compare_loop,
    loss_of,
    needs_a_real_device,
)

from teraio_lightning import BudgetError, ConfigError, offload
from teraio_lightning.session import Session

pytestmark = pytest.mark.any_device


def data(count, **options):
    return (tokens.to(ACCELERATOR) for tokens in batches(count, **options))


def built(**options):
    net = Net(**{"depth": 3} | options).to(ACCELERATOR)
    return net, adamw(net.parameters())


def state(net, optimizer):
    return net.state_dict(), optimizer.state_dict()


def train(net, optimizer, count=6, window=1, after_step=lambda: None):
    for index, tokens in enumerate(data(count), 1):
        loss_of(net(tokens), tokens).backward()
        if index % window == 0:
            optimizer.step()
            optimizer.zero_grad()
            after_step()
    return state(net, optimizer)


def assert_planned(result, steps, window=1):
    stats, session = result
    assert (stats.steps, len(session.stats.trace.batch_starts)) == (steps, window)
    assert stats.planned and stats.step_seconds > 0
    assert session.stats.measured.unplanned_fetches <= 2


def test_accumulation_and_clipping(capsys):
    def loop(run):
        net, optimizer = built(dropout=0.1)
        optimizer.register_step_pre_hook(
            lambda *_: (torch.nn.utils.clip_grad_norm_(net.parameters(), 1), None)[1]
        )
        return train(net, optimizer, 15, window=3)

    assert_planned(compare_loop(loop, report="plan.html"), 5, 3)
    log = capsys.readouterr().err
    assert "plan frozen after step 2" in log and "s a step, predicted" in log and Path("plan.html").exists()


def test_a_model_from_before_and_a_stored_plan(capsys):
    net = Net(depth=3)
    for _ in range(2):
        copies = [copy.deepcopy(net) for _ in range(2)]

        def loop(run, copies=copies):
            ours = copies.pop().to(ACCELERATOR)
            return train(ours, adamw(ours.parameters()), 8, window=2)

        assert_planned(compare_loop(loop, plan_file="plan.json"), 4, 2)
    assert capsys.readouterr().err.count("profiling skipped") == 1


def test_a_loop_that_changes_gradients_and_skips_an_update_once_planned():
    def loop(run):
        net, optimizer = built()
        for index, tokens in enumerate(data(9)):
            loss_of(net(tokens), tokens).backward()
            if index == 4:
                net.head.weight.grad.mul_(2)
            if index != 6:
                optimizer.step()
                optimizer.zero_grad()
        return state(net, optimizer)

    assert compare_loop(loop, memory_budget=2.5 * MIB, recompute=False)[0].planned


def test_a_grad_scaler_that_skips_steps():
    def loop(run):
        (net, optimizer), scaler = built(), torch.amp.GradScaler(ACCELERATOR, 2.0**10)
        for index, tokens in enumerate(data(8)):
            loss = loss_of(net(tokens), tokens) * (torch.inf if index in (0, 2) else 1.0)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return state(net, optimizer), scaler.get_scale()

    assert_planned(compare_loop(loop), 6)


def test_evaluation_and_generation_between_steps():
    def loop(run):
        (net, optimizer), made = built(), []
        average = copy.deepcopy(net)

        @torch.no_grad()
        def generate():
            for model in (net, average) if len(made) < 4 else ():
                tokens = next(data(1, length=8))
                for _ in range(7):
                    tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
                made.append(tokens)

        return train(net, optimizer, 7, after_step=generate), made

    stats, session = compare_loop(loop)
    assert stats.steps == 7 and not any("argmax" in op.name for op in session.stats.trace.ops)


def test_a_teacher_is_part_of_the_step():
    def loop(run):
        (net, optimizer), teacher = built(depth=2), Net(depth=2).to(ACCELERATOR)
        for tokens in data(5):
            with torch.no_grad():
                target = teacher(tokens)
            torch.nn.CrossEntropyLoss()(net(tokens), target.softmax(1)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return state(net, optimizer)

    assert_planned(result := compare_loop(loop), 5)
    assert [op.name for op in result[1].stats.trace.ops].count("aten.embedding.default") == 2


def test_optimizers_that_take_turns_make_one_step():
    def loop(run):
        pairs = built(depth=2), built(depth=1)
        for tokens in data(6):
            for net, optimizer in pairs:
                optimizer.zero_grad()
                loss_of(net(tokens), tokens).backward()
                optimizer.step()
        return [state(*pair) for pair in pairs]

    stats, session = compare_loop(loop)
    assert stats.steps == 6 and len(session.stats.trace.batch_starts) == 2


@pytest.mark.parametrize(
    "update",
    [lambda p: p.sub_(p.grad), lambda p: p.data.sub_(p.grad), lambda p: setattr(p, "data", p.data - p.grad)],
    ids=["in place", "through data", "rebinding"],
)
def test_hand_written_updates(update):
    def loop(run):
        net, _ = built()
        for index, tokens in enumerate(data(8)):
            (loss_of(net(tokens), tokens) / 100).backward()
            with torch.no_grad():
                for parameter in net.parameters() if index % 2 else ():
                    update(parameter)
                    parameter.grad = None
        return net.state_dict()

    stats, session = compare_loop(loop)
    assert stats.steps == 4 and len(session.stats.trace.batch_starts) == 2


def test_no_modules_at_all():
    def loop(run):
        weights = [torch.randn(256, 256).div(16).to(ACCELERATOR).requires_grad_() for _ in range(8)]
        for x in torch.randn(7, 64, 256):
            x = x.to(ACCELERATOR)
            for weight in weights:
                x = (x @ weight).tanh()
            for weight, gradient in zip(
                weights, torch.autograd.grad(x.square().mean(), weights), strict=True
            ):
                weight.data.sub_(gradient)
        return weights

    stats, _ = compare_loop(loop)
    assert stats.planned and stats.steps == 6


def test_marked_steps_outrank_what_is_seen():
    def loop(run):
        net, optimizer = built()
        for _ in range(4):
            result = train(net, optimizer, 2)
            run and run.mark_step()
        return result

    stats, session = compare_loop(loop, profile_steps=4)
    assert stats.steps == 5 and len(session.stats.trace.batch_starts) == 2


def test_a_stock_trainer_inside():
    def loop(run):
        return Side(None).fit(Model(depth=3), batches(10), batches(2), accumulate_grad_batches=2)

    assert_planned(compare_loop(loop), 5, 2)


def test_a_failing_update_leaves_the_optimizer_and_pytorch_as_they_were(monkeypatch):
    patched = [torch.nn.Module, torch.autograd, torch.autograd.profiler.record_function, torch.Tensor]
    before = [dict(vars(owner)) for owner in patched]
    with pytest.raises(ZeroDivisionError), offload(offload_dirs="ssd", **TIGHT):
        net, optimizer = built()
        groups = optimizer.param_groups
        train(net, optimizer, 3)
        monkeypatch.setattr(torch.Tensor, "lerp_", lambda *_: 1 / 0, raising=False)
        monkeypatch.setattr(torch, "_foreach_lerp_", lambda *_: 1 / 0)
        try:
            train(net, optimizer, 1)
        finally:
            assert len(optimizer.state_dict()["param_groups"]) == 1
    monkeypatch.undo()
    assert optimizer.param_groups is groups
    assert [dict(vars(owner)) for owner in patched] == before and not torch._C._len_torch_dispatch_stack()
    optimizer.zero_grad()
    train(*pickle.loads(pickle.dumps((net, optimizer))), 1)
    assert net.head.weight.device.type == ACCELERATOR


@needs_a_real_device
def test_compiled_blocks_stay_compiled_inside():
    def loop(run):
        net, optimizer = built(depth=2)
        net.blocks[0].compile()
        net.blocks[1] = torch.compile(net.blocks[1])
        return train(net, optimizer, 4)

    _, session = compare_loop(loop, memory_budget=2.5 * MIB)
    assert [op.name for op in session.stats.trace.ops].count("inductor_compiled_code") == 4


@pytest.mark.small_budget(beyond=MIB // 8)  # the operator that does not fit runs before the error comes
def test_too_small_a_budget():
    with (
        pytest.raises(BudgetError, match="Set memory_budget"),
        offload(memory_budget="64KiB", min_tensor_size=1024),
    ):
        train(*built())


def test_nesting_and_bad_options_are_refused():
    class Nesting(Model):
        def on_train_start(self):
            with offload():
                pass

    with offload(), pytest.raises(ConfigError, match="remove the inner"), offload():
        pass
    with offload(), pytest.raises(ConfigError, match="remove the inner"):
        L.Trainer(strategy="teraio", accelerator=ACCELERATOR, max_steps=1, **QUIET).fit(Model(), batches())
    with pytest.raises(ConfigError, match="Keep one of them"):
        Side(TIGHT).fit(Nesting())
    for options, message in [
        ({"memory_bugdet": 1}, "Did you mean 'memory_budget'"),
        ({"profile_epochs": 1}, "Set profile_steps"),
        ({"report": "."}, "it is a directory"),
    ]:
        with pytest.raises(ConfigError, match=message), offload(**options):
            pass
    assert Session.current is None and not torch._C._len_torch_dispatch_stack()
