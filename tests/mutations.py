"""Breaks a copy of the product on purpose, and checks that a test fails: python tests/mutations.py [WORD...]

Each test is first run on the unchanged copy, since one that fails there too has noticed nothing.
tests/gpu/test_streams.py does the same for the waits around transfers, on every run.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
RESIDENCY, BUDGET = "memory/test_residency.py", "memory/test_budget.py"
ACCESS, ADDRESSES = "intercept/test_direct_access.py", "intercept/test_addresses.py"
WEIGHTS, ENDING = "runtime/test_weights.py", "safety/test_ending.py"
RANDOM, SETTINGS = "test_random_programs.py", "runtime/test_settings.py"
STORED = "runtime/test_stored_plans.py"

# Name: the file, its code, what that becomes, and the tests that must notice.
MUTATIONS = {
    "a write leaves the copy clean": (
        "gate/acquire.h",
        "if (!exposes) residency.outdate(*entry);",
        "",
        RESIDENCY,
    ),
    "a write leaves the copy on the drive clean": (
        "gate/residency.h",
        'if (entry.watched) wake("outdate", &entry);',
        "",
        RANDOM,
    ),
    "the gate lets an absent input pass": (
        "gate/call.h",
        "if (is_alone) acquire(inputs_, written_, flags_, false);",
        "",
        RANDOM,
    ),
    "a write leaves the host copy clean": (
        "gate/residency.h",
        "    release_host_copy(entry);\n    if (entry.watched)",
        "    if (entry.watched)",
        RESIDENCY,
    ),
    "a cancelled write counts as a copy": (
        "memory/residency.py",
        "EVICTING and not succeeded:",
        "EVICTING and succeeded is None:",
        RESIDENCY,
    ),
    "memory is freed before its write ends": (
        "gate/residency.h",
        "entry.buffer = storage, entry.in_transit = true;",
        "entry.arrival = nullptr;",
        "gpu/test_streams.py::test_training",
    ),
    "a dead storage keeps its space": ("memory/residency.py", "if record.watched:", "if False:", RESIDENCY),
    "a failed read is taken for good": (
        "memory/residency.py",
        "        if transfer.error:\n            native",
        "        if False:\n            native",
        "test_faults.py::test_a_failed_read",
    ),
    "a read that failed early is not waited for": (
        "gate/acquire.h",
        "kFetching || entry->state == kEvicted)",
        "kFetching)",
        "test_faults.py -k has_failed_before",
    ),
    "the budget is ignored": (
        "memory/budget.py",
        "orders.limit = self.total - ",
        "orders.limit = 2 * self.total - ",
        BUDGET,
    ),
    "eviction stops at 1.5 times the budget": (
        "gate/room.h",
        "size <= orders->limit;",
        "size <= orders->limit * 3 / 2;",
        RANDOM,
    ),
    "fetched bytes are not counted": (
        "gate/residency.h",
        "status->resident += entry.size, status->ever",
        "status->resident += entry.size / 2, status->ever",
        BUDGET,
    ),
    "a breach of the budget is not reported": (
        "memory/manager.py",
        "budget.needed = max(budget.needed, unavoidable)",
        "pass",
        BUDGET,
    ),
    "a stale cast is reused": ("gate/casts.h", "cast.weight_version != weight.version || ", "", WEIGHTS),
    "a cast that is held is handed out again": (
        "gate/casts.h",
        "storage.use_count() > 1u",
        "storage.use_count() > 99u",
        WEIGHTS,
    ),
    "a write through a pointer is lost": ("memory/residency.py", "if record.exposed:", "if False:", WEIGHTS),
    "a refused operator keeps its random draws": (
        "gate/call.h",
        "if (random_state.defined()) exchange_random_state(random_state);",
        "",
        "gpu/test_allocator.py::test_a_repeated_operator_draws_the_same_numbers",
    ),
    "a refused foreach operator is repeated": (
        "runtime/shortfalls.py",
        "call.op.repeatable and allocator and",
        "allocator and",
        "gpu/test_allocator.py::test_a_foreach_operator_that_is_refused_memory_is_never_applied_twice",
    ),
    "cuDNN is given an error that it catches": (
        "gate/allocation.h",
        "OutOfMemoryError, !at::globalContext().benchmarkCuDNN()",
        "OutOfMemoryError, false",
        "gpu/test_allocator.py::test_a_convolution_has_its_workspace_or_stops",
    ),
    "a compiled kernel's writes are not seen": (
        "runtime/compiled.py",
        "(read if position in self._read_only else written)",
        "read",
        "runtime/test_compiled.py",
    ),
    "pins are ignored": ("memory/eviction.py", " or record.is_pinned", "", ACCESS),
    "a pointer is pinned for no time": (
        "intercept/pointers.py",
        "_OPERATORS = 16",
        "_OPERATORS = -1",
        "intercept/test_public_api.py::test_a_pointer_outlasts_an_operator_that_is_split",
    ),
    "an address that is held pins nothing": (
        "intercept/pointers.py",
        "(use.hashed or not held()) and over()",
        "over()",
        ADDRESSES,
    ),
    "a pointer that C++ takes is not seen": (
        "intercept/guards.py",
        'executor.handlers["pointer"] = self.pointers.for_cpp',
        "pass",
        ADDRESSES,
    ),
    "a custom function's results are not pinned": (
        "gate/call.h",
        "if (flags_ & kScoped) Scope",
        "if (false) Scope",
        RESIDENCY,
    ),
    "the running operator's inputs may be evicted": (
        "memory/eviction.py",
        "record.last_use < self._ranked_at and ",
        "",
        BUDGET,
    ),
    "a recipe's source may change": (
        "gate/acquire.h",
        "recipes.before_write(*entry);",
        "(void)entry;",
        RANDOM,
    ),
    "recomputation draws new random numbers": (
        "gate/recipes.h",
        "if (facts.random) recipe",
        "if (false) recipe",
        RANDOM,
    ),
    "a reused cast keeps the mode that it was made in": (
        "gate/casts.h",
        ": tensor_on(cast.tensor.storage(), cast.tensor)",
        ": cast.tensor",
        SETTINGS,
    ),
    "a recipe runs with the present settings": (
        "runtime/settings.py",
        "(now := read()) != then",
        "False",
        SETTINGS,
    ),
    "a recipe does not wait for the other streams": (
        "gate/link.h",
        "streams_.size() > kCompute + 1; ++at",
        "false; ++at",
        "gpu/test_streams.py::test_recomputing_what_layers_on_a_side_stream_make_and_use",
    ),
    "garbage is collected inside the runtime": (
        "gate/collector.h",
        "is_wanted_ = PyGC_Disable() ||",
        "is_wanted_ = PyGC_IsEnabled() ||",
        "safety/test_user_code.py -k whichever",
    ),
    "messages are logged under the lock": (
        "session.py",
        "partial(gate.postpone, log)",
        "log",
        "safety/test_user_code.py -k messages",
    ),
    "coalesced tensors are released at the launch": (
        "runtime/collectives.py",
        "if work is not None:",
        "if False:",
        "runtime/test_collectives.py",
    ),
    "on a GPU, fetched bytes are not counted": (
        "gate/residency.h",
        "status->resident += entry.size, status->ever",
        "status->resident += entry.size * 15 / 16, status->ever",
        "gpu:runtime/test_weights.py::test_a_weight_is_cast_once_a_step",
    ),
    "nothing is prefetched": ("gate/plan.h", "fetch_at < 0 ? kNever : base + until", "kNever", STORED),
    "a stored plan for another job is used": (
        "runtime/steps.py",
        "if stored.fingerprint != file.fingerprint:",
        "if False:",
        STORED,
    ),
    "checksums are not compared on the CPU": (
        "backends/store.py",
        "checks = self.device.reads_host and",
        "checks = False and",
        ENDING,
    ),
    "checksums are not compared on a GPU": (
        "runtime/executor.py",
        "if call.flags & TO_HOST:",
        "if False:",
        f"gpu:{ENDING}",
    ),
    "a forked child's space is reused": (
        "backends/forks.py",
        "return any(last",
        "return False and any(last",
        ENDING,
    ),
    "a signal handler runs inside the runtime": (
        "intercept/signals.py",
        "return native.is_busy() or self._is_updating()",
        "return False",
        "safety/test_interruptions.py",
    ),
    "nothing is rebuilt after an exception": (
        "memory/manager.py",
        "self.residency.recover()",
        "pass",
        "safety/test_interruptions.py --interruptions=200",
    ),
    "a cancelled copy is not waited for": (
        "gate/residency.h",
        "if (entry.arrival) await(entry);",
        "",
        "gpu/test_streams.py::test_a_cancelled_copy_is_waited_for",
    ),
    "a copy does not wait for compute": (
        "gate/link.h",
        ": wait_for_compute(streams_[track]);",
        ": void();",
        "gpu/test_streams.py::test_training",
    ),
    "a download that was held back does not wait for compute": (
        "gate/link.h",
        "start ? start->event->block(streams_[track])",
        "start ? void()",
        "gpu/test_streams.py::test_downloads_that_are_held_back_for_a_slow_link",
    ),
    "a kept region ignores later writes": (
        "intercept/second_pass.py",
        "and not self._writes.any_since(self._read, self._at_start)",
        "",
        "intercept/test_checkpointing.py",
    ),
    "a kept region ignores its modules": (
        "intercept/second_pass.py",
        "and not self.state.has_changed()",
        "",
        "intercept/test_checkpointing.py",
    ),
    "an audit finds all passes alike": (
        "intercept/checkpoints.py",
        "hashes[0] != hashes[1]",
        "False",
        "intercept/test_checkpointing.py",
    ),
    "a custom function overwrites the user's tensor": (
        "intercept/checkpoints.py",
        " and self._is_shared(tensor)",
        " and False",
        "intercept/test_checkpointing.py",
    ),
    "compute does not wait for a copy": (
        "gate/link.h",
        "end->event->block(streams_[at]);",
        "(void)end;",
        "gpu/test_streams.py::test_training",
    ),
}


def run_tests(tests, *change):
    """In a copy of the product, with that change if one is given. Returns pytest's exit status."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for name in ("teraio_lightning", "tests", "benchmarks", "docs", "examples"):
            shutil.copytree(ROOT / name, Path(folder, name))
        shutil.copy(ROOT / "pyproject.toml", folder)
        if change:
            module, old, new = change
            source = Path(folder, f"teraio_lightning/{module}")
            source.write_text(source.read_text().replace(old, new))
        command, environment = [sys.executable], os.environ | {"PYTHONPATH": folder}
        if tests.startswith("gpu"):
            python = ROOT / ".venv-cuda/bin/python"
            command = [python, ROOT / "tests/standin_gpu/run", "--memory", "4GiB", python]
            environment["TEST_ACCELERATOR"] = "cuda"
        command += ["-m", "pytest", "-x", "--timeout=90", *f"tests/{tests.removeprefix('gpu:')}".split()]
        return subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode


@cache
def passes_unchanged(tests):
    return run_tests(tests) == 0


def problem_with(module, old, new, tests):
    """None if the tests pass on the product as it is, and fail once it has been changed."""
    if (count := (ROOT / "teraio_lightning" / module).read_text().count(old)) != 1 or old == new:
        return f"OUTDATED, since {module} has its code {count} times"
    if not passes_unchanged(tests):
        return f"UNPROVEN, since {tests} fails without it too"
    status = run_tests(tests, module, old, new)
    return None if status == 1 or status < 0 else "MISSED"  # a test failed, or crashed the process


def main():
    problems = 0
    for name, mutation in MUTATIONS.items():
        if all(word in name for word in sys.argv[1:]):
            problem = problem_with(*mutation)
            print(f"{problem or 'noticed'}: {name}", flush=True)
            problems += bool(problem)
    if not sys.argv[1:]:
        control = problem_with("errors.py", "The errors that", "All errors that", RESIDENCY)
        print(f"{'as it should be' if control == 'MISSED' else 'WRONGLY NOTICED'}: a change to a comment")
        problems += control != "MISSED"
    return int(problems > 0)


if __name__ == "__main__":
    sys.exit(main())
