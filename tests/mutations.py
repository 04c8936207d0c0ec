"""Breaks a copy of the product on purpose, and checks that a test fails: python tests/mutations.py [WORD...]

Each test is first run on the unchanged copy, since one that fails there too has noticed nothing.
tests/gpu/test_streams.py does the same for each wait between streams, on every run.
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
        "runtime/executor.py",
        "(self._residency.expose if call.exposes else self._residency.mark_dirty)(record)",
        "pass",
        RESIDENCY,
    ),
    "the gate lets a first write pass": (
        "gate/call.h",
        "if (entry->watched) return false;",
        "if (!entry) return false;",
        RANDOM,
    ),
    "the gate lets an absent input pass": (
        "gate/call.h",
        "if (entry->state != kResident) return false;",
        "if (!entry) return false;",
        RANDOM,
    ),
    "a write leaves the host copy clean": (
        "memory/residency.py",
        "None, False\n        self.host_copies.release(record)",
        "None, False",
        RESIDENCY,
    ),
    "a cancelled write counts as a copy": (
        "memory/residency.py",
        "not self._cancel_transfer(record):",
        "self._cancel_transfer(record) is None:",
        RESIDENCY,
    ),
    "memory is freed before its write ends": (
        "memory/residency.py",
        "            record.buffer, self._downloading[record] = storage, None\n",
        "            pass\n        transfer.cancel()\n        self._finish(record)\n",
        RESIDENCY,
    ),
    "a dead storage keeps its space": ("memory/residency.py", "if record.watched:", "if False:", RESIDENCY),
    "a failed read is taken for good": (
        "memory/residency.py",
        "FETCHING and not transfer.error:",
        "FETCHING:",
        "test_faults.py::test_a_failed_read",
    ),
    "the budget is ignored": (
        "memory/budget.py",
        "shared.limit = self.total - ",
        "shared.limit = 2 * self.total - ",
        BUDGET,
    ),
    "eviction stops at 1.5 times the budget": (
        "memory/manager.py",
        "(excess := shared.resident + size - shared.limit)",
        "(excess := shared.resident + size - shared.limit * 3 // 2)",
        RANDOM,
    ),
    "fetched bytes are not counted": (
        "memory/residency.py",
        "FETCHING\n        shared.resident += record.size",
        "FETCHING\n        shared.resident += record.size // 2",
        BUDGET,
    ),
    "a breach of the budget is not reported": (
        "runtime/executor.py",
        "        if self._shortage:",
        "        if False:",
        BUDGET,
    ),
    "a stale cast is reused": ("runtime/casts.py", "source = weight.version, ", "source = 0, ", WEIGHTS),
    "a cast that is held is handed out again": (
        "runtime/casts.py",
        "if tensor_count(storage) == 1",
        "if True",
        WEIGHTS,
    ),
    "a write through a pointer is lost": ("memory/residency.py", "if record.exposed:", "if False:", WEIGHTS),
    "a refused operator keeps its random draws": (
        "runtime/workspaces.py",
        "        if op.random:",
        "        if False:",
        "gpu/test_allocator.py::test_a_repeated_operator_draws_the_same_numbers",
    ),
    "a refused foreach operator is repeated": (
        "runtime/executor.py",
        "if not (call.undo or call.op.repeatable):",
        "if False:",
        "gpu/test_allocator.py::test_a_foreach_operator_that_is_refused_memory_is_never_applied_twice",
    ),
    "pins are ignored": ("memory/eviction.py", " or record.pins", "", ACCESS),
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
        "executor.on_pointer = self.pointers.for_cpp",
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
        "runtime/recompute.py",
        "if records and (changing",
        "if False and (changing",
        RANDOM,
    ),
    "recomputation draws new random numbers": (
        "runtime/recompute.py",
        "[] if call.random_state is None else",
        "[] if True else",
        RANDOM,
    ),
    "a reused cast keeps the mode that it was made in": (
        "runtime/casts.py",
        "tensor_on(storage, cast.tensor)",
        "_alias(cast.tensor)",
        SETTINGS,
    ),
    "a recipe runs with the present settings": (
        "runtime/settings.py",
        "(now := read()) != then",
        "False",
        SETTINGS,
    ),
    "a recipe runs on whichever stream needs it": (
        "backends/cuda.py",
        "self._between_joins() if has_others else nullcontext()",
        "nullcontext()",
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
        "memory/residency.py",
        "FETCHING\n        shared.resident += record.size",
        "FETCHING\n        shared.resident += record.size * 15 // 16",
        "gpu:runtime/test_weights.py::test_a_weight_is_cast_once_a_step",
    ),
    "nothing is prefetched": (
        "runtime/prefetcher.py",
        "record.due = base + move.until\n",
        "return\n",
        STORED,
    ),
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
        "backends/host.py",
        "        self.wait()\n        return True",
        "        return True",
        "gpu/test_streams.py::test_a_cancelled_copy_is_waited_for",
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
