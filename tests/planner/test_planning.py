"""Seeded properties of plans, on random layered networks."""

import random
import re
from dataclasses import replace
from math import inf

import highspy
import numpy as np
import pytest
from algorithm1 import algorithm1

from teraio_lightning.planner.folding import Folding
from teraio_lightning.planner.lifetimes import Lifetimes
from teraio_lightning.planner.plan import Machine
from teraio_lightning.planner.planner import make_plan, rough_seconds
from teraio_lightning.planner.program import Program
from teraio_lightning.planner.relaxation import HOST, SSD, STAY
from teraio_lightning.planner.schedule import from_moves, least_memory, make_fit
from teraio_lightning.planner.simulator import simulate
from teraio_lightning.planner.summary import advise_on_batch_size
from teraio_lightning.planner.timing import room_for_late_reads, time_reads
from teraio_lightning.planner.trace import Op, TensorRecord, Trace
from teraio_lightning.planner.variations import with_batches, with_largest_batch_throughout
from teraio_lightning.planner.wear import describe_remedies
from teraio_lightning.units import parse_size

pytestmark = pytest.mark.usefixtures("full_effort")


def network(seed, batches, frozen=False, clipped=False):
    choose, ops, tensors, starts = random.Random(seed), [], [], []
    layers = range(choose.randrange(12, 30))
    sizes = [[choose.randrange(1, 9) * 1000 for _ in layers] for _ in range(2)]
    seconds = [choose.uniform(0.5, 2) for _ in layers]

    def new(size, kind, mortal=True):
        tensors.append(TensorRecord(size, kind, "", True, *([len(ops)] * 2 if mortal else [])))
        return len(tensors) - 1

    def run(name, time, inputs, outputs=(), writes=(), replayable=False):
        for slot in inputs:
            if tensors[slot].born is not None:
                tensors[slot] = tensors[slot]._replace(dies=len(ops))
        ops.append(Op(name, time, inputs, outputs, writes, replayable, name == "update"))

    weights, states = (
        [new(size, kind, False) for size in sizes[0]] for kind in ("weights", "optimizer state")
    )
    gradients = {}
    for _ in range(batches):
        starts.append(len(ops))
        saved, x = [], ()
        for k in layers:
            run("mm", seconds[k], (*x, weights[k]), y := (new(sizes[1][k], "activations"),), replayable=True)
            run("gelu", seconds[k] / 20, y, x := (new(sizes[1][k], "activations"),), replayable=True)
            saved.append(y + x)
        for k in reversed(layers):
            if frozen or k in gradients:
                run(
                    "backward",
                    2 * seconds[k],
                    (*saved[k], weights[k], *(own := gradients.get(k, ()))),
                    (),
                    own,
                )
            else:
                gradients[k] = (new(sizes[0][k], "gradients"),)
                run("backward", 2 * seconds[k], (*saved[k], weights[k]), gradients[k])
    for k in gradients if clipped else ():
        run("clip", 0.01, gradients[k], (), gradients[k])
    for k in sorted(gradients):
        run("update", 0.02, (weights[k], states[k], *gradients[k]), (), (weights[k], states[k]))
    return Trace(tuple(ops), tuple(tensors), tuple(starts))


def random_case(seed):
    choose = random.Random(seed)
    trace = network(seed, choose.choice([1, 2, 4]), clipped=choose.random() < 0.3)
    workload = Lifetimes(trace).plain
    memory = max(int(workload.peak_demand * choose.uniform(0.25, 0.9)), 2 * least_memory(workload))
    rate = workload.peak_demand / trace.seconds * choose.choice([0.5, 1.5, 3, 8])
    return trace, Machine(
        memory, rate, rate * choose.uniform(0.5, 1), choose.choice([0, memory // 2]), 3 * rate
    )


@pytest.mark.parametrize("seed", range(12))
def test_no_plan_exceeds_a_limit_or_uses_what_is_away(seed):
    trace, machine = random_case(seed)
    plan = make_plan(trace, machine)
    workload, length = Lifetimes(trace).workload(plan.recipes), len(trace.ops)
    outcome = simulate(workload, machine, from_moves(workload, plan.moves))
    assert outcome.prediction.seconds == plan.prediction.seconds >= plan.bound_seconds * 0.99
    assert outcome.memory.max() <= machine.memory

    needs = [set(op.inputs) for op in trace.ops]
    for recipe in plan.recipes:
        needs[recipe.until].update(recipe.sources)
    in_host = np.zeros(length)
    for move in plan.moves:
        assert not any(
            move.tensor in needs[position % length] for position in range(move.after + 1, move.until)
        )
        in_host[np.arange(move.after + 1, move.until) % length] += trace.tensors[move.tensor].size * (
            move.tier == "host"
        )
    assert in_host.max() <= machine.host_memory
    absent = np.zeros((length + 1, len(trace.tensors)))
    for position, tensor, size in outcome.departures:
        absent[position:, tensor] += size
    assert not any(absent[position, list(slots)].any() for position, slots in enumerate(needs))

    for link, rate in enumerate((machine.ssd_write, machine.ssd_read, machine.host_link, machine.host_link)):
        free_at = -inf
        for _, tensor, start, end in (shipment for shipment in outcome.shipments if shipment.link == link):
            assert start >= free_at - 1e-9 and end - start == pytest.approx(trace.tensors[tensor].size / rate)
            free_at = end


@pytest.mark.slow
def test_algorithm_1_is_never_faster():
    ratios = [
        algorithm1(*case).seconds / make_plan(*case, recompute=False).prediction.seconds
        for case in map(random_case, range(24))
    ]
    assert min(ratios) >= 0.995 and np.mean(ratios) > 1.05


def test_planning_goes_on_where_interior_points_do_not_converge(monkeypatch):
    usual = make_plan(*random_case(0))
    monkeypatch.setattr("teraio_lightning.planner.program._MOST_INTERIOR_STEPS", 1)
    plan = make_plan(*random_case(0))
    assert plan.moves and plan.bound_seconds == pytest.approx(usual.bound_seconds)


def test_frozen_weights_are_never_written_again():
    trace = network(0, 1, frozen=True)
    plan = make_plan(trace, Machine(Lifetimes(trace).plain.peak_demand // 5, 1e4, 1e4))
    assert plan.prediction.ssd_read["weights"] > 0 == plan.prediction.ssd_written["weights"]


def test_a_fast_drive_needs_no_other_mechanism_and_writes_little():
    trace = network(1, 2)
    demand = Lifetimes(trace).plain.peak_demand
    plan = make_plan(trace, Machine(int(demand * 0.9), 1e9, 1e9))
    assert plan.prediction.share_of_ideal > 0.999 and not plan.recipes
    assert 0 < sum(plan.prediction.ssd_written.values()) < demand * 0.2


def test_recomputation_is_used_where_it_gains():
    trace = network(2, 2)
    demand = Lifetimes(trace).plain.peak_demand
    machine = Machine(demand // 3, *[1.0 * demand / trace.seconds] * 2)
    plain, recomputing = make_plan(trace, machine, recompute=False), make_plan(trace, machine)
    assert plain.prediction.seconds > recomputing.prediction.seconds
    assert not plain.recipes and recomputing.recipes


def test_what_is_unchanged_is_not_written_to_the_host_tier_again():
    trace = network(1, 4, frozen=True)
    demand = Lifetimes(trace).plain.peak_demand
    plan = make_plan(trace, Machine(demand // 4, 1, 1, 10 * demand, demand / trace.seconds), recompute=False)
    assert plan.prediction.host_read["weights"] > 0 == plan.prediction.host_written["weights"]


def test_the_ssd_adds_nothing_to_the_link_that_it_shares():
    trace = network(2, 2)
    demand = Lifetimes(trace).plain.peak_demand
    link = demand / trace.seconds
    slow, fast = (Machine(demand // 4, rate, rate, 10 * demand, link) for rate in (1, link))
    least = rough_seconds(Lifetimes(trace), slow)
    assert rough_seconds(Lifetimes(trace), fast) == pytest.approx(least, rel=1e-3)
    assert least > 1.1 * trace.seconds


def test_repeating_a_batch_equals_tracing_more_of_them():
    stretched, traced = with_batches(network(3, 3), 6), network(3, 6)
    assert stretched.batch_starts == traced.batch_starts
    assert np.array_equal(Lifetimes(stretched).plain.demand, Lifetimes(traced).plain.demand)


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_also_covers_recomputation(seed):
    trace, machine = random_case(seed)
    assert make_plan(trace, machine).bound_seconds <= rough_seconds(Lifetimes(trace), machine) * 1.005


def written(plan):
    return sum(plan.prediction.ssd_written.values())


@pytest.mark.parametrize("seed", range(3))
def test_a_long_step_is_planned_as_three_batches_and_stays_near_its_bound(seed):
    trace = network(seed, 24, clipped=True)
    workload = Lifetimes(trace).plain
    machine = Machine(workload.peak_demand // 2, *[20 * workload.peak_demand / trace.seconds] * 2)
    assert len(Folding(workload).workload.batch_starts) == 3
    plan, short = make_plan(trace, machine), Lifetimes(network(seed, 4, clipped=True))
    assert plan.moves and plan.bound_seconds * 0.99 <= plan.prediction.seconds < plan.bound_seconds * 1.1
    assert rough_seconds(short, machine, more_batches=20) == pytest.approx(plan.bound_seconds, rel=0.03)


def test_what_is_written_in_every_batch_goes_to_ram_and_what_is_only_read_to_the_ssd():
    trace = network(1, 8, clipped=True)
    state = sum(tensor.size for tensor in trace.tensors if tensor.kind == "weights")
    rate = 24 * state / trace.seconds
    plan = make_plan(trace, Machine(state, rate, rate, 2 * state, 8 * rate))
    assert plan.prediction.host_written["gradients"] > state
    assert 0 < written(plan) <= 2 * state


def test_a_cap_on_writes_is_kept_and_its_cost_is_known():
    trace = network(2, 2)
    demand = Lifetimes(trace).plain.peak_demand
    machine = Machine(demand // 3, *[3 * demand / trace.seconds] * 2)
    free = make_plan(trace, machine)
    rate = written(free) / free.prediction.seconds
    capped, loose = (make_plan(trace, replace(machine, write_cap=rate * share)) for share in (0.4, 2))
    assert written(capped) < written(free) and written(capped) <= 0.4001 * rate * capped.prediction.seconds
    assert capped.uncapped_seconds == free.prediction.seconds < capped.prediction.seconds
    assert loose.moves == free.moves and not loose.uncapped_seconds


def test_any_batch_of_a_step_may_be_as_long_as_the_longest():
    trace = network(0, 3)
    start, stop = trace.batch_starts[1:]
    doubled = [t.kind == "activations" and start <= t.born < stop for t in trace.tensors]
    tensors = [t._replace(size=t.size * (1 + twice)) for t, twice in zip(trace.tensors, doubled, strict=True)]
    even = with_largest_batch_throughout(replace(trace, tensors=tuple(tensors)))
    assert [t.size for t in even.tensors] == [t.size * (1 + (t.kind == "activations")) for t in trace.tensors]


def test_reads_and_writes_that_take_turns_are_planned_so_and_reads_alone_get_the_full_rate():
    trace = network(2, 2)
    demand = Lifetimes(trace).plain.peak_demand
    machine = Machine(demand // 4, *[demand / trace.seconds] * 2)
    both, turns = (make_plan(trace, replace(machine, ssd_duplex=d), recompute=False) for d in (2, 1))
    moved = written(turns) + sum(turns.prediction.ssd_read.values())
    assert turns.prediction.seconds >= 0.97 * moved / machine.ssd_read > 1.2 * both.prediction.seconds
    assert turns.bound_seconds > 1.2 * both.bound_seconds

    frozen = network(2, 2, frozen=True)
    frozen = replace(frozen, tensors=tuple(t._replace(movable=t.kind == "weights") for t in frozen.tensors))
    machine = replace(machine, memory=least_memory(Lifetimes(frozen).plain) + 20_000, ssd_read=100)
    both, turns = (make_plan(frozen, replace(machine, ssd_duplex=d), recompute=False) for d in (2, 1))
    assert turns.prediction.seconds == pytest.approx(both.prediction.seconds) != frozen.seconds


def test_a_frozen_weight_has_one_tier_and_keeps_its_room_there():
    trace = network(1, 2, frozen=True)
    weights = sum(tensor.size for tensor in trace.tensors if tensor.kind == "weights")
    rate = 8 * weights / trace.seconds
    plan = make_plan(trace, Machine(weights // 3, rate, rate, weights, 4 * rate), recompute=False)
    tiers = {(m.tensor, m.tier) for m in plan.moves if trace.tensors[m.tensor].kind == "weights"}
    assert len(tiers) == len(dict(tiers)) > 0 == plan.prediction.host_written["weights"]


def test_a_busy_host_is_given_fewer_moves_and_its_time_is_predicted():
    trace = network(2, 2)
    demand = Lifetimes(trace).plain.peak_demand
    machine = Machine(int(demand * 0.6), 0, 0, 2 * demand, 50 * demand / trace.seconds)
    busy = replace(trace, host_seconds=trace.seconds, launch_seconds=trace.seconds / len(trace.ops))
    idle, plan = (make_plan(each, machine, recompute=False) for each in (trace, busy))
    assert len(plan.moves) < len(idle.moves) and idle.prediction.host_seconds == 0
    assert plan.prediction.seconds == pytest.approx(
        trace.seconds + len(plan.moves) * busy.move_seconds, rel=0.1
    )


def test_a_plan_without_writes_is_preferred_if_it_is_nearly_as_fast():
    scale, trace = 1 << 20, network(2, 2, frozen=True)
    trace = replace(trace, tensors=tuple(t._replace(size=t.size * scale) for t in trace.tensors))
    activations = sum(t.size for t in trace.tensors if t.kind == "activations") // 2
    machine = Machine(activations // 2, 1e12, 1e12, activations // 4, 1e12)
    fastest, sparing = (make_plan(trace, replace(machine, sparing=factor)) for factor in (1, 1.1))
    assert written(fastest) > 0 == written(sparing) and sparing.recipes
    assert fastest.prediction.seconds < sparing.prediction.seconds < 1.1 * fastest.prediction.seconds
    assert sparing.uncapped_seconds < sparing.prediction.seconds
    assert written(make_plan(trace, replace(machine, sparing=1.1), recompute=False)) > 0


def test_the_ram_that_the_advice_names_avoids_the_writes():
    scale, trace = 1 << 20, network(1, 2, clipped=True)
    trace = replace(trace, tensors=tuple(t._replace(size=t.size * scale) for t in trace.tensors))
    machine = Machine(Lifetimes(trace).plain.peak_demand // 5, 1e12, 1e12, 0, 1e12, sparing=1.5)
    advice = describe_remedies(trace, machine, in_fp32=True, recompute=True)
    assert "with pure bf16" in advice and "with an 8-bit optimizer" in advice
    needed = parse_size(re.search(r"about ([\d.]+ \w+),", advice)[1])
    assert written(make_plan(trace, replace(machine, host_memory=needed))) == 0
    assert written(make_plan(trace, replace(machine, host_memory=needed // 2))) > 0


def test_a_simplex_that_does_not_end_gives_way_to_a_fresh_start(monkeypatch):
    """From an earlier solution it circled for ever on a 32B LoRA's program."""
    program, methods, run = Program(), [], highspy.Highs.run
    rows = [program.row(lower=1), program.row(lower=1)]
    for entries, cost in (({0: 1, 1: 1}, 3), ({0: 2, 1: 1}, 4), ({0: 1, 1: 3}, 4)):
        program.column(entries, cost)
    program.solve()

    def circling(solver):
        methods.append(solver.getOptionValue("solver")[1])
        assert solver.getOptionValue("simplex_iteration_limit")[1] < 10**6
        if len(methods) == 1:
            solver.setOptionValue("simplex_iteration_limit", 0)
        return run(solver)

    monkeypatch.setattr(highspy.Highs, "run", circling)
    program.set_bounds(rows[0], lower=100)
    assert program.solve().tolist() == [0, 50, 0] and methods == ["simplex", "ipm"]


def test_the_summary_gives_the_batch_size_that_would_hide_the_weights():
    weights = tuple(TensorRecord(10**9, "weights", str(n), True) for n in range(20))
    machine = Machine(5 * 10**9, 0, 0, 10**11, 10**10)

    def advice(seconds, *batch, trains=True):
        trace = Trace(tuple(Op("mm", seconds, (n % 20,), ()) for n in range(40)), weights)
        return "".join(advise_on_batch_size(trace, make_plan(trace, machine), *batch, trains=trains))

    # Over 3 s of reads, and 0.4 ms for each token
    assert (
        7500
        <= int(
            re.search(r"about ([\d,]+) tokens, where these have 80,", advice(0.01, 80, 1e14))[1].replace(
                ",", ""
            )
        )
        <= 10000
    )
    assert re.search(r"of (8|9|10) times the size .* prompts at once", advice(0.01, 0, 1e14, trains=False))
    assert advice(1.0, 80, 1e14) == ""


def streamed(sizes, peak, born, dies):
    """Frozen weights, each used once for a second, and one activation of `peak` bytes that cannot move."""
    tensors = [TensorRecord(size, "weights", "", True) for size in sizes]
    tensors.append(TensorRecord(peak, "activations", "", False, born, dies))
    ops = (Op("mm", 1.0, (slot,), (len(sizes),) * (slot == born)) for slot in range(len(sizes)))
    return Lifetimes(Trace(tuple(ops), tuple(tensors))).plain


def test_a_large_tensor_gets_the_room_to_be_read_ahead():
    """As an embedding, which is larger than the reserve. Its read alone takes six seconds."""

    def stalls(spare):
        fates = make_fit(workload, machine, np.where(workload.periods.size > 1000, SSD, STAY), spare)
        schedule = time_reads(workload, machine, fates, workload.seconds, 0.01)
        return fates, simulate(workload, machine, schedule).stalls

    workload = streamed([12_000] + [1000] * 59, 12_000, 50, 59)
    machine = Machine(60_000, 2000, 2000, 10**6, 20_000)  # the small ones do not compete for the drive
    fates, before = stalls(0)
    _, after = stalls(room_for_late_reads(workload, machine, fates, before))
    assert before.sum() >= 6 and after.sum() < 1


def test_the_host_tiers_reads_leave_gaps_for_the_drives_after_a_peak():
    def most_at_once(tier):
        fates = np.where(workload.periods.tensor % 8, HOST, tier)
        fates, fetch_at = time_reads(workload, machine, fates, workload.seconds, 0.01)
        return np.bincount(fetch_at[fates == HOST] % 400).max()

    workload, machine = streamed([1000] * 400, 100_000, 200, 200), Machine(102_000, 1000, 1000, 10**6, 2400)
    assert most_at_once(SSD) <= 2 and most_at_once(HOST) > 10
