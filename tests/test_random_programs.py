"""Random tensor programs under random budgets and plans, against eager PyTorch.

`pytest tests/test_random_programs.py --programs 2000` is the long setting.
"""

import random
import weakref
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from support import ACCELERATOR, KIB, assert_same_bits, exported, open_session
from torch.utils.checkpoint import checkpoint

from teraio_lightning.planner.plan import Machine, Move, Recipe
from teraio_lightning.planner.planner import make_plan
from teraio_lightning.planner.variations import with_regions_kept
from teraio_lightning.runtime.plan_maker import PlanMaker

pytestmark = pytest.mark.any_device

SIDE, STEPS = 48, 7
UNARY = [
    torch.tanh,
    torch.sigmoid,
    lambda x: x.t(),
    lambda x: x.flip(0)[:, :].clone(),
    lambda x: x[:1].expand(SIDE, SIDE),
    lambda x: torch.native_dropout(x, 0.2, True)[0],
    lambda x: torch.nn.functional.layer_norm(x, (SIDE,)),
    lambda x: x.bfloat16().softmax(0).float(),
    lambda x: torch.cat([x, x])[SIDE // 2 : SIDE // 2 + SIDE],
]
BINARY = [
    torch.add,
    lambda a, b: a * b.tanh(),
    lambda a, b: a @ b / SIDE,
    torch.maximum,
    lambda a, b: a * b.sigmoid().prod(0),
]
CHANGES = [
    lambda x, y: x.mul_(0.9),
    lambda x, y: x[3:9].add_(y[:6].tanh()),
    lambda x, y: x.data.t().clamp_(-0.5, 0.5),
    lambda x, y: torch.sin(y.clone(), out=x),
    lambda x, y: exported(x).__imul__(0.5),
    lambda x, y: torch._foreach_mul_([x[:9], x[9:].t()], 0.99),  # CUDA would race on views that overlap
]


class InMemory:
    """Measures the budget from outside: only a storage that has memory of its own is resizable."""

    storages, most = weakref.WeakSet(), 0

    @classmethod
    def note(cls, tensors):
        cls.storages.update(tensor.untyped_storage() for tensor in tensors if tensor is not None)
        cls.most = max(cls.most, sum(storage.nbytes() for storage in cls.storages if storage.resizable()))


def choose_effect(seed, number, detour):
    """Most regions have none. Some always have one, and some only in a late step."""
    return (detour or random.Random(seed + number)).choice([None, None, None, "reads", "writes", "draws"])


def checkpointed(operation, weight, buffer, effect, x):
    """A buffer that it reads may also be written later in the step, before backward."""
    checkpointed.calls += 1
    hidden = operation[0](operation[1](x, weight)).sin()
    if effect == "writes":
        operation[2](buffer, hidden.detach())
    return (hidden * (random.random() if effect == "draws" else buffer.tanh() if effect else 1)).cos()


def run_step(weights, buffers, optimizer, seed, detour):
    """The same seed gives the same operators, apart from where `detour` adds or skips some."""
    choose, values, seen = random.Random(seed), [weights[0].tanh()], []
    for _ in range(40):
        kind, first, second = choose.random(), choose.randrange(99), choose.randrange(99)
        operation = choose.choice(UNARY), choose.choice(BINARY), choose.choice(CHANGES)
        if detour and detour.random() < 0.08:
            if detour.random() < 0.5:
                continue
            kind = detour.random()
        x, buffer = values[-1 - first % min(len(values), 4)], buffers[second % len(buffers)]
        if kind < 0.14:
            effect = choose_effect(seed, first, detour)
            region = partial(checkpointed, operation, weights[first % len(weights)], buffer, effect)
            values.append(checkpoint(region, x, use_reentrant=False, preserve_rng_state=bool(second % 5)))
        elif kind < 0.35:
            values.append(operation[0](x))
        elif kind < 0.7:
            values.append(operation[1](x, (weights + values)[second % (len(weights) + len(values))]))
        elif kind < 0.8:
            values.append(x * (buffer + 1))
        elif kind < 0.88:
            operation[2](buffer, x.detach())
        elif kind < 0.93:
            seen.append(values[second % len(values)][0].tolist())
        elif len(values) > 2:
            del values[second % (len(values) - 1)]
        InMemory.note(values[-1:])
    loss = sum(value.mean() for value in values[-5:])
    values.clear()
    optimizer.zero_grad()
    loss.backward()
    return loss.item(), seen


def run_program(seed, session=None):
    torch.manual_seed(seed), random.seed(seed)
    checkpointed.calls = 0
    choose = random.Random(seed)
    weights = [torch.randn(SIDE, SIDE, requires_grad=True, device=ACCELERATOR) for _ in range(8)]
    buffers = [torch.randn(SIDE, SIDE, device=ACCELERATOR) for _ in range(4)]
    optimizer = torch.optim.AdamW(weights, foreach=choose.random() < 0.5)
    results = []
    for step in range(STEPS):
        detour = random.Random(choose.random()) if step > 2 and choose.random() < 0.5 else None
        if session:
            session.start_batch(None, last=True)

        def closure(detour=detour):
            results.append(run_step(weights, buffers, optimizer, seed, detour))
            if detour:  # between backward and the update
                victim = detour.choice(weights)
                results.append(victim.tolist())
                state = optimizer.state.get(victim, {}).get("exp_avg")
                target = detour.choice(
                    [tensor for tensor in (victim.data, victim.grad, state) if tensor is not None]
                )
                detour.choice(CHANGES[:-1])(target, buffers[0])

        optimizer.step(closure)
        moments = [value for state in optimizer.state.values() for value in state.values() if value.dim()]
        InMemory.note([*weights, *(weight.grad for weight in weights), *buffers, *moments])
        if detour:
            results.append(detour.choice(weights).numpy(force=True).tobytes())
        if session:
            session.steps.end_batch(may_freeze=step > 0)
    return results, weights, buffers, optimizer.state_dict()["state"]


def wrong(plan, trace, choose):
    """Moves and recipes with no regard for when anything is used, or for what it is made from."""
    length, slots = len(trace.ops), range(len(trace.tensors))
    moves, recipes = [move for move in plan.moves if choose.random() < 0.5], list(plan.recipes)
    for _ in range(length // 2):
        after, fetch_at, until = sorted(choose.sample(range(length), 3))
        moves.append(
            Move(
                choose.choice(slots),
                after,
                choose.choice([fetch_at, None]),
                until,
                choose.choice(["ssd", "host"]),
            )
        )
    for position, op in enumerate(trace.ops[:-2]):
        if op.outputs and choose.random() < 0.5:
            after = choose.randrange(position, min(position + 8, length - 1))
            ops = tuple(range(max(position - choose.randrange(4), 0), position + 1))
            sources = tuple(slot for slot in op.inputs if choose.random() < 0.5)
            recipes.append(Recipe(op.outputs[0], after, choose.randrange(after + 1, length), ops, sources))
    moves = [move for move in moves if move.tensor in slots]
    return replace(plan, moves=tuple(moves), recipes=tuple(recipes))


def check(seed):
    choose = random.Random(-seed)
    budget, host = choose.randrange(130, 400) * KIB, choose.choice([0, 40 * KIB])

    def plan_for(_, trace, reason, training=True, keeps=False):
        """It may also keep regions that the trace does not offer, since their second passes mattered."""
        rate, kept = choose.choice([1e5, 1e7, 1e9]), tuple(choose.sample(range(8), 6 * keeps))
        trace = with_regions_kept(trace, kept)
        plan = replace(make_plan(trace, Machine(budget, rate, rate, host, 1e9)), kept=kept)
        return wrong(plan, trace, choose) if choose.random() < 0.6 else plan

    with (
        patch.object(PlanMaker, "plan", plan_for),
        open_session(memory_budget=budget, host_memory=host, min_tensor_size=KIB) as session,
    ):
        InMemory.storages, InMemory.most = weakref.WeakSet(), 0
        ours, calls = run_program(seed, session), checkpointed.calls
        assert budget * 0.4 < InMemory.most <= budget
    assert_same_bits(ours, run_program(seed))
    assert session.stats.traffic.ssd_read > 0
    return session.stats.recomputed, checkpointed.calls - calls


def test_random_programs(request):
    outcomes = []
    for seed in range(request.config.getoption("--programs")):
        try:
            outcomes.append(check(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    recomputed, second_passes_left_out = zip(*outcomes, strict=True)
    assert any(recomputed) and any(second_passes_left_out)
