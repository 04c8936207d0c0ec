import logging
import os
import signal

import pytest
import torch
from late_device import LateDevice

from teraio_lightning.devices import Device
from teraio_lightning.devices.cpu import CpuDevice
from teraio_lightning.devices.cuda import CudaDevice
from teraio_lightning.runtime.session import Session

pytest.register_assert_rewrite("support")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic algorithms require

from support import ACCELERATOR  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=24, help="random programs in the property test")


def pytest_collection_modifyitems(items):
    """The long tests go first, so that no worker is left alone with them at the end."""
    long = ("test_distributed", "test_examples", "test_install", "test_never_fits", "test_random_programs")
    items.sort(key=lambda item: item.path.stem not in long)


@pytest.fixture(scope="session", autouse=True)
def _prepare_the_process(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch.accelerators").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def _no_session_is_left_open(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    left, Session.current = Session.current, None
    if left:
        left.close()
    assert left is None


@pytest.fixture(autouse=True)
def _small_models_on_a_gpu(request, monkeypatch):
    """Their budgets are below cuBLAS's workspace, so only tensors count. tests/gpu caps the allocator."""
    if ACCELERATOR != "cuda" or request.path.parent.name == "gpu":
        return
    monkeypatch.setenv("TERAIO_HOST_MEMORY", "0")
    monkeypatch.setattr(CudaDevice, "start", Device.start)
    monkeypatch.setattr(CudaDevice, "overhead", Device.overhead)
    torch.use_deterministic_algorithms(True)


@pytest.fixture
def quick_operators(monkeypatch):
    """For tests of what a plan chooses, which a busy machine's timings must not decide."""
    for kind in (CpuDevice, CudaDevice):
        monkeypatch.setattr(kind, "seconds_between", lambda *_: 25e-6)


@pytest.fixture
def late_device(monkeypatch):
    """Makes the strategies of this test run on the simulated device."""
    if ACCELERATOR == "cuda":  # the real thing
        yield None
        return
    device = LateDevice(delay=0.0002)
    monkeypatch.setattr("teraio_lightning.strategy.offloading.open_device", lambda _: device)
    monkeypatch.setenv("TERAIO_HOST_MEMORY", "0")
    with device.kernels:
        yield device
