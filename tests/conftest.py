import gc
import logging
import os
import shutil
import signal
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from teraio_lightning.backends.cpu import CpuDevice
from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.gate.build import find_or_build
from teraio_lightning.runtime.timer import OperatorTimer
from teraio_lightning.session import Session

pytest.register_assert_rewrite("support", "cuda_support")
# 8 MiB, as on a GeForce card. An H100's default of 32 MiB for each thread would dwarf the tests' budgets.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:2")
os.environ["USE_HUB_KERNELS"] = "0"  # or transformers downloads kernels on a GPU

from cuda_support import with_small_budgets  # noqa: E402
from support import ACCELERATOR, FULL_EFFORT, STANDIN  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=8, help="random programs in the property test")
    parser.addoption("--interruptions", type=int, default=4, help="of each kind, at random lines")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")
    parser.addoption("--operators", type=int, default=30, help="of PyTorch's OpInfo database to sample")


def pytest_configure(config):
    if not config.getoption("--slow"):  # only the README's example needs the hub
        os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_collection_modifyitems(config, items):
    """tests/gpu runs on CUDA, tests marked `any_device` on both, and the others on the CPU."""

    def runs(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "slow" in marks and not config.getoption("--slow"):
            return False
        if ACCELERATOR == "cpu":
            return item.path.parent.name != "gpu"
        return (item.path.parent.name == "gpu" or "any_device" in marks) and "cpu_only" not in marks

    items[:] = filter(runs, items)
    # The long tests go first, so that no worker is left alone with them at the end.
    long = (
        "test_sharding",
        "test_distributed",
        "test_two_ranks",
        "test_pretrained",
        "test_opinfo",
        "test_examples",
        "test_install",
        "test_never_fits",
        "test_random_programs",
    )
    items.sort(key=lambda item: item.path.stem not in long)


@pytest.fixture(scope="session", autouse=True)
def _prepare_the_process(tmp_path_factory):
    gate, cache = find_or_build().parent, tmp_path_factory.mktemp("cache")
    (cache / "teraio").mkdir()
    (cache / "teraio/gate").symlink_to(gate)  # the rest of the cache starts empty, but this is built once
    os.environ["XDG_CACHE_HOME"] = str(cache)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch.accelerators").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _no_session_is_left_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(Path(os.environ["XDG_CACHE_HOME"], "teraio/traces"), ignore_errors=True)
    yield
    Session.make_way()  # one that only serves the graph in a failed run's traceback
    if left := Session.current:
        left.close()
    assert left is None


@pytest.fixture(autouse=True)
def _accelerate_starts_afresh():
    """It keeps its precision and device for the whole process, partly in environment variables."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
        for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
            del os.environ[name]


@pytest.fixture(autouse=True)
def _prepare_the_gpu(request, monkeypatch):
    """Outside tests/gpu, budgets are below cuBLAS's workspace. See `with_small_budgets`."""
    if ACCELERATOR != "cuda":
        yield
        return
    gc.collect()  # or earlier tests' tensors would count as this one's overhead
    torch._C._cuda_clearCublasWorkspaces()  # which an earlier test may have left in the middle of the pool
    monkeypatch.setenv("TERAIO_HOST_MEMORY", "0")
    torch.use_deterministic_algorithms(not STANDIN)  # which would hide the stand-in's poison
    if STANDIN:
        STANDIN.reseed(zlib.crc32(request.node.nodeid.encode()))
    mark = request.node.get_closest_marker("small_budget")
    is_small = mark or request.path.parent.name != "gpu"
    with with_small_budgets(**mark.kwargs if mark else {}) if is_small else nullcontext():
        yield


@pytest.fixture
def full_effort(monkeypatch):
    for setting in FULL_EFFORT:
        monkeypatch.setattr(*setting)


@pytest.fixture
def quick_operators(monkeypatch):
    """For tests of what a plan chooses, which a busy machine's timings must not decide."""
    for kind in (CpuDevice, CudaDevice):
        monkeypatch.setattr(kind, "seconds_between", lambda *_: 25e-6)
    add = OperatorTimer.add
    monkeypatch.setattr(
        OperatorTimer, "add", lambda timer, stamps: add(timer, stamps._replace(host_gap=1e-5))
    )
