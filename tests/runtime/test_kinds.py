"""Jobs whose steps are of several kinds: with other weights, or of very different sizes."""

import pytest
import torch
from support import ACCELERATOR, MIB, compare_loop
from torch import nn
from torch.utils.checkpoint import checkpoint

from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.store import Store
from teraio_lightning.runtime.history import History
from teraio_lightning.runtime.step_kind import State

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("quick_operators")]

DEPTH, WIDTH = 16, 256
EXPERT = DEPTH * WIDTH * WIDTH * 4


@pytest.fixture(autouse=True)
def _measured_times_decide_nothing(monkeypatch):
    """Plans are for a consumer SSD, and a busy machine's slow steps do not bring back the second passes."""
    monkeypatch.setattr(Store, "share_of_speed", lambda _: Speed(7e9, 6e9, 3.5e9, 3e9))
    monkeypatch.setattr(History, "is_other_way_faster", lambda *_, **__: False)


class Expert(nn.Sequential):
    def __init__(self, depth=DEPTH):
        super().__init__(*(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
        self.requires_grad_(False)

    def forward(self, x):
        for layer in self:
            x = checkpoint(lambda x, layer=layer: x + layer(x).tanh(), x, use_reentrant=False)
        return x


class Experts(nn.Module):
    """Which weights a batch uses shows only inside the module that is called."""

    def __init__(self, alike):
        super().__init__()
        self.experts, self.shift = (
            nn.ModuleDict({"A": Expert(), "B": Expert(DEPTH if alike else DEPTH + 1)}),
            nn.Parameter(torch.zeros(WIDTH)),
        )

    def forward(self, x, name):
        return self.experts[name](x + self.shift).square().mean()


def train(order, *, alike=False, swaps=False, window=1, rows=lambda name: 8, **options):
    """Returns the experts' worth of bytes that each batch read, its unplanned fetches, and the session."""
    seen = []

    def loop(run):
        model, active = Experts(alike).to(ACCELERATOR), "A"
        optimizer = torch.optim.AdamW([model.shift])
        idle = model.experts.pop("B").state_dict() if swaps else None
        for index, name in enumerate(order, 1):
            if swaps and name != active:
                previous = model.experts["A"].state_dict()
                model.experts["A"].load_state_dict(idle, assign=True)
                active, idle = name, previous
            before = run and run.stats
            model(torch.randn(rows(name), WIDTH).to(ACCELERATOR), "A" if swaps else name.upper()).backward()
            if index % window == 0:
                optimizer.step()
                optimizer.zero_grad()
            if run:
                read = run.stats.ssd_read_bytes - before.ssd_read_bytes
                seen.append((read / EXPERT, run.stats.unplanned_fetches - before.unplanned_fetches))
        return model.shift

    _, session = compare_loop(loop, **{"memory_budget": 3 * MIB} | options)
    return *zip(*seen, strict=True), session


def assert_beats_no_plan(order, **options):
    """In the last batches, which change experts at random."""
    unplanned_reads, unplanned_fetches, _ = train(order, profile_steps=99, **options)
    reads, fetches, session = train(order, **options)
    assert max(reads[-8:]) < 1.2 * max(unplanned_reads[-8:])
    assert sum(reads[-8:]) < 1.2 * sum(unplanned_reads[-8:])
    assert sum(fetches[-8:]) < sum(unplanned_fetches[-8:]) / 4
    return session


def planned_kinds(session):
    return [kind.name for kind in session.steps._kinds if kind.plan]


def test_each_expert_gets_a_plan(capsys):
    session = assert_beats_no_plan("AAAABABBABAABBABBA")
    assert planned_kinds(session) == ["the training step", "steps with other weights"]
    assert "for steps with other weights" in capsys.readouterr().err


@pytest.mark.parametrize("swaps", [False, True])
def test_experts_of_one_shape_share_a_plan_from_the_start(swaps, capsys):
    session = assert_beats_no_plan("AAABABBABAABBABBA", alike=True, swaps=swaps)
    main, other = session.steps._kinds
    assert other.plan is main.plan and other.state is State.FOLLOWING
    assert "this plan also serves steps that use the other 4.0 MiB" in capsys.readouterr().err
    _, fetches, _ = train("AAAB", alike=True, swaps=swaps, profile_steps=2)  # and so no stored trace
    assert fetches[3] < fetches[1] / 4


@pytest.mark.parametrize("alike", [False, True])
@pytest.mark.parametrize("first", ["AAAAAA", "AABABA"])
def test_experts_may_change_within_an_accumulated_step(first, alike, monkeypatch):
    """The slower the drive, the further ahead a plan reads, and the more a wrong guess wastes."""
    monkeypatch.setattr(Store, "share_of_speed", lambda _: Speed(1e9, 1e9, 0.5e9, 0.5e9))
    assert_beats_no_plan(first + "BAABABBABAABBABBABABAABB", window=3, alike=alike)


def test_both_experts_keep_a_share_of_a_host_tier_that_is_too_small_for_them():
    reads, _, session = train("AAABABABABAB", alike=True, host_memory=6 * MIB)
    assert session.stats.plan.machine.host_memory <= 3 * MIB
    assert 0 < max(reads[-4:]) < 1  # with the whole tier for one, the other would come from the drive


def test_an_expert_that_stays_away_is_not_waited_for():
    *_, session = train("AAAABB" + "A" * 6)
    assert [(kind.state, kind.recorder) for kind in session.steps._kinds][1] == (State.WAITING, None)


def test_small_batches_keep_the_weights_that_large_ones_have_no_room_for():
    reads, _, session = train(
        "AAAaAaAaAaaAaaAaa", rows={"A": 128, "a": 4}.get, memory_budget=6 * MIB, override_checkpointing=False
    )
    assert planned_kinds(session) == ["the training step", "steps of another size"]
    assert reads[-1] == 0 < reads[-3]


def test_one_odd_batch_gets_no_plan():
    *_, session = train("AAAAaAAA", rows={"A": 64, "a": 4}.get)
    assert planned_kinds(session) == ["the training step"]


def test_a_plan_serves_steps_that_drop_other_layers():
    def loop(_):
        layers = Expert().requires_grad_(True).to(ACCELERATOR)
        layers.forward = lambda x, step: nn.Sequential(
            *(each for at, each in enumerate(layers) if (at + step) % 4)
        )(x)
        optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
        for step in range(8):
            layers(torch.randn(8, WIDTH).to(ACCELERATOR), step).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return layers.state_dict()

    assert len(list(compare_loop(loop, memory_budget=3 * MIB)[1].steps._kinds)) == 1
