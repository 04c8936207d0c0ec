"""Steps that differ from the one that was profiled."""

import copy
import logging
import random

import lightning as L
import pytest
import torch
from support import MIB, WIDTH, Model, Net, batches, compare, loss_of
from torch import nn


class Plans(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        session = getattr(trainer.strategy, "session", None)
        plan = session and session.stats.plan
        if plan and not any(plan is known for known in self.seen):
            self.seen.append(plan)


def test_lengths_that_change_every_batch():
    lengths, plans = random.Random(0).choices(range(24, 64), k=30), Plans()
    compare(lambda side: side.fit(Model(depth=2), batches(length=lengths), callbacks=[plans]))
    assert 1 <= len(plans.seen) <= 3


def test_a_longer_batch_late_in_a_run_that_fitted():
    lengths = [4] * 4 + [200] + [4]
    watch = compare(lambda side: side.fit(Model(), batches(length=lengths)), memory_budget=10 * MIB)
    assert sum(step.written for step in watch.steps[:4]) == 0


@pytest.mark.parametrize(
    ("first", "reason"),
    [(24, "again, since its operators or sizes have changed"), (12, "steps of another size")],
)
def test_a_lasting_change_is_planned_for(caplog, first, reason):
    caplog.set_level(logging.INFO)
    plans = Plans()
    watch = compare(
        lambda side: side.fit(Model(depth=2), batches(length=[first] * 3 + [64] * 12), callbacks=[plans])
    )
    assert len(plans.seen) == 2 and plans.seen[1].prediction.demand > plans.seen[0].prediction.demand
    assert watch.steps[-1].unplanned_fetches == 0
    assert reason in caplog.text


def test_an_unchanged_step_is_not_profiled_again_although_tensors_move_outside_its_plan():
    class Evict(L.Callback):
        def on_before_backward(self, trainer, *_):
            if session := getattr(trainer.strategy, "session", None):
                session.memory.exclusively(session.memory.evict_all)

    plans = Plans()
    watch = compare(lambda side: side.fit(Model(depth=2), batches(11), callbacks=[Evict(), plans]))
    assert len(plans.seen) == 1 and watch.session.memory.counters.unplanned_bytes > 11 * MIB


def test_one_plan_serves_every_length():
    lengths, plans = [40, 40, 52, 44, 52, 48, 50, 51], Plans()
    watch = compare(lambda side: side.fit(Model(depth=2), batches(length=lengths), callbacks=[plans]))
    assert len(plans.seen) == 1 and watch.session.memory.counters.misses == 0


def test_an_operator_in_the_place_of_a_namesake_does_not_change_its_sizes():
    class Namesake(Model):
        def training_step(self, tokens, batch_idx):
            loss = super().training_step(tokens, batch_idx)
            small, large = torch.ones(4), torch.ones(MIB // 16)
            (large if batch_idx == 3 else small).cos()
            return loss

    class Sizes(L.Callback):
        def on_train_end(self, trainer, _):
            if session := getattr(trainer.strategy, "session", None):
                prefetcher = session.executor.batch.prefetcher
                found.extend(
                    prefetcher.table.sizes[op.outputs[0]]
                    for op in prefetcher.matcher.trace.ops
                    if "cos" in op.name
                )

    found = []
    compare(lambda side: side.fit(Namesake(depth=2), batches(5), callbacks=[Sizes()]))
    assert found == [16]


@pytest.mark.any_device
@pytest.mark.parametrize("budget", [1.25, 2, 4])
def test_a_step_moves_what_its_plan_says(budget):
    watch = compare(lambda side: side.fit(Model(), batches(6)), memory_budget=int(budget * MIB))
    stats = watch.session.stats
    assert stats.measured.ssd_read <= 1.2 * sum(stats.plan.prediction.ssd_read.values())
    assert stats.measured.ssd_written <= 1.2 * sum(stats.plan.prediction.ssd_written.values())


def test_replay_resynchronises_after_a_detour():
    class Detour(Model):
        def training_step(self, tokens, batch_idx):
            if batch_idx == 4:
                with torch.no_grad():
                    self.net(tokens)
            return super().training_step(tokens, batch_idx)

    steps = compare(lambda side: side.fit(Detour(), batches(7))).steps
    assert steps[4].unplanned_fetches < steps[1].unplanned_fetches / 3
    assert steps[6].unplanned_fetches == 0


def test_expert_routing_and_dropped_layers():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(WIDTH, 6)
            self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

        def forward(self, x):
            weights, choice = self.router(x).softmax(-1).max(-1)
            out = torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                if (mask := choice == index).any():
                    out[mask] = expert(x[mask]) * weights[mask, None]
            return out

    def scenario(side):
        net = Net()
        for block in net.blocks[::2]:
            block.mlp = Experts()
        net.run_block = lambda block, x: block(x) if random.random() < 0.8 else x
        return side.fit(Model(net), batches(8))

    compare(scenario, within=1.03)  # the size of what a mask selects is known only afterwards


def test_skipped_batches_teacher_passes_and_unused_graphs():
    class Distilled(Model):
        def __init__(self):
            super().__init__(depth=2)
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        def training_step(self, tokens, batch_idx):
            logits = self.net(tokens)
            if batch_idx % 4 == 3:
                return None
            if batch_idx % 3 == 0:
                self.unused = self.net(tokens.flip(0))
            with torch.no_grad():
                target = self.teacher(tokens)
            return loss_of(logits, tokens) + (logits - target).square().mean()

    compare(lambda side: side.fit(Distilled(), batches(9)))


def test_layers_unfrozen_and_groups_added_later():
    class Thaw(L.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            if batch_idx == 4:
                thawed = model.net.blocks[:3].requires_grad_(True)
                trainer.optimizers[0].add_param_group({"params": list(thawed.parameters()), "lr": 1e-4})

    def scenario(side):
        model = Model()
        model.net.blocks[:3].requires_grad_(False)
        return side.fit(model, batches(15), callbacks=[Thaw()])

    assert compare(scenario).steps[-1].unplanned_fetches == 0
