"""The budget by PyTorch's own count of what it allocates, with the planner at full effort."""

import ctypes
import gc
import re
from contextlib import contextmanager
from itertools import accumulate

import lightning as L
import pytest
import torch
from support import (
    ACCELERATOR,
    KIB,
    MIB,
    ROOT,
    TIGHT,
    WIDTH,
    Model,
    Net,
    Side,
    adamw,
    batches,
    compare,
    compare_loop,
    loss_of,
    open_session,
)

from teraio_lightning import BudgetError

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("full_effort")]


@contextmanager
def counting(peaks):
    """Appends the most that was allocated meanwhile, beyond what was there before."""
    gc.collect()  # or earlier tests' tensors would be freed meanwhile
    if ACCELERATOR == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        yield
        peaks.append(torch.cuda.max_memory_allocated() - before)
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        yield
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peaks.append(max(accumulate(event.nbytes() for event in events if event.name() == "[memory]")))


class Growing(Model):
    """Its fifth step needs far more, which nothing in its batch shows."""

    def training_step(self, tokens, batch_idx):
        loss, x = super().training_step(tokens, batch_idx), self.net.embed.weight.repeat(4, 1)
        for _ in range(100 * (batch_idx == 4)):
            x = x.tanh()
        return loss + x.mean()


@pytest.mark.parametrize(
    ("kind", "lengths", "budget", "settings"),
    [
        (Model, [48] * 4, 3 * MIB, {}),
        (Model, [48] * 8, 3 * MIB, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}),
        (Model, [24] * 3 + [96, 24], 4 * MIB, {}),
        (Model, [8] * 3 + [240], 12 * MIB, {}),
        (Growing, [8] * 6, 24 * MIB, {}),
    ],
    ids=["steady", "accumulating", "a longer batch", "a model that fitted", "growing halfway"],
)
def test_training_stays_within_it(kind, lengths, budget, settings):
    peaks = []

    def scenario(side):
        L.seed_everything(0, verbose=False)
        trainer, data = side.trainer(**settings), batches(length=lengths)
        with counting(peaks):
            trainer.fit(model := kind(depth=3), data)
        return model.state_dict()

    compare(scenario, memory_budget=budget)
    # Kernels' own scratch, and the weights before `fit`, are not tensors that could be moved.
    assert peaks[1] < budget * 1.1 + 256 * KIB < peaks[0], peaks


@pytest.mark.cpu_only
def test_an_operators_inputs_never_leave_to_make_room_for_its_result():
    with open_session(memory_budget=1.5 * MIB, min_tensor_size=KIB) as session:
        given = torch.ones(MIB // 4)
        result = given + 2
        assert not session.stats.traffic.ssd_read and result[0].item() == 3
        with pytest.raises(BudgetError, match=r"one operator needs 2\.0 MiB"):
            session.check_budget()


@pytest.mark.cpu_only
def test_an_update_that_cannot_fit_is_finished_and_then_reported():
    with open_session(memory_budget=1.5 * MIB, min_tensor_size=KIB) as session:
        weights = [torch.ones(MIB // 4) for _ in range(2)]
        for weight in weights:
            weight.grad = torch.full([MIB // 4], 2.0)
        session.register(None, [optimizer := torch.optim.SGD(weights, lr=1)])
        with (
            pytest.raises(BudgetError, match=r"one operator needs 2\.0 MiB"),
            session.batch(None),
        ):
            optimizer.step()
        assert [ctypes.c_float.from_address(weight.data_ptr()).value for weight in weights] == [-1, -1]


@pytest.mark.cpu_only
def test_the_error_comes_in_the_first_forward_pass_and_its_advice_works():
    def fit(rows, budget):
        (model := Model(depth=1)).net.head = torch.nn.Linear(WIDTH, 32_000, bias=False)
        model.net.head.requires_grad_(False)
        model.on_before_backward = lambda _: reached.append("backward")
        Side(TIGHT | {"memory_budget": budget}).fit(model, batches(3, rows=rows))

    reached = []
    with pytest.raises(BudgetError) as caught:
        fit(8, "48MiB")
    text = str(caught.value)
    assert not reached and "mm on 384 x 96, 96 x 32000, at or after net.head" in text
    assert 'see "A chunked loss"' in text and "## A chunked loss" in (ROOT / "docs/sizing.md").read_text()
    fit(8, re.search(r'memory_budget="(\w+)"', text)[1])
    fit(int(re.search(r"batches of at most (\d+), not 8", text)[1]), "48MiB")
    with pytest.raises(BudgetError, match=r"net\.blocks.*A chunked loss") as caught:
        fit(128, "14MiB")  # which ends long before the logits
    assert int(re.search(r'memory_budget="(\d+)MiB"', str(caught.value))[1]) > 3 * 128 * 48 * 32_000 * 4 / MIB


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("caller", "switch"), [("trl.trainer", "SFTTrainer"), ("transformers.trainer", "use_liger")]
)
def test_wide_logits_are_met_with_the_switch_of_the_library_that_trains(caller, switch):
    names = {"__name__": caller, "torch": torch}
    with (
        open_session(memory_budget=8 * MIB) as session,
        pytest.raises(BudgetError, match=switch),
        session.batch(None),
    ):
        exec("torch.ones(128, 8) @ torch.ones(8, 32_000)", names)


def test_the_budget_that_is_advised_for_a_load_is_enough():
    def load(budget):
        with open_session(memory_budget=budget) as session:
            torch.nn.Embedding(1 << 13, 1024).to(ACCELERATOR)(
                torch.arange(8, device=ACCELERATOR)
            ).sum().backward()
            session.check_budget()

    with pytest.raises(BudgetError) as caught:
        load(4 * MIB)
    assert "batches" not in str(caught.value)
    load(re.search(r'memory_budget="(\w+)"', str(caught.value))[1])


@pytest.mark.any_device
def test_a_loop_may_skip_the_batches_that_do_not_fit(capsys):
    def loop(run):
        net = Net().to(ACCELERATOR)
        optimizer = adamw(net.parameters())
        for index, tokens in enumerate(batches(6)):
            tokens, is_huge = tokens.to(ACCELERATOR), index in (2, 4)
            try:
                if run or not is_huge:
                    loss_of(net(tokens := tokens.repeat(1000 if is_huge else 1, 1)), tokens).backward()
                    optimizer.step()
            except torch.OutOfMemoryError:
                skipped.append(index)
            optimizer.zero_grad()
        return net.state_dict()

    skipped = []
    compare_loop(loop)
    assert skipped == [2, 4] and capsys.readouterr().err.count("Set memory_budget") == 1
