"""Measures this machine, for an estimate of training on it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial

import torch

from teraio_lightning.backends import Device, open_device
from teraio_lightning.backends.calibration import Speed
from teraio_lightning.backends.cpu import free_host_memory
from teraio_lightning.backends.host import measure_host_link
from teraio_lightning.backends.store import Store
from teraio_lightning.config import DEFAULT_HOST_SHARE, TeraIOConfig, resolve
from teraio_lightning.errors import ConfigError
from teraio_lightning.tools.estimation.roofline import GPUS, Gpu
from teraio_lightning.units import MIB

_SIDE = 4096  # of the matrices
_REPEATS = 8
_SUSTAINED = 0.8  # of a lone kernel's rate, over the shapes that training has


def measure_gpu() -> Gpu:
    if not torch.cuda.is_available():
        raise ConfigError(f'gpu="local" needs a GPU that PyTorch can use. Or choose from {", ".join(GPUS)}.')
    device = open_device(torch.device("cuda"))
    squares = (
        torch.randn(_SIDE, _SIDE, dtype=dtype, device="cuda") for dtype in (torch.float32, torch.bfloat16)
    )
    fp32, half = (_SUSTAINED * 2 * _SIDE**3 / _seconds(device, partial(torch.mm, s, s)) for s in squares)
    large = torch.zeros(256 * MIB, dtype=torch.uint8, device="cuda")
    bandwidth = 2 * large.nbytes / _seconds(device, large.clone)
    return Gpu(device.free_memory(1), fp32, half, bandwidth, measure_host_link(device, 16 * MIB).read)


def measure_tiers() -> tuple[Speed, int]:
    """The drives and the host RAM that training would use, by its variables and defaults."""
    config = TeraIOConfig.from_options()
    host = resolve(
        DEFAULT_HOST_SHARE if config.host_memory is None else config.host_memory, free_host_memory()
    )
    if not (directories := config.directories(0)):
        return Speed(0, 0, 0, 0), host
    with closing(
        Store(open_device(torch.device("cuda")), directories, bandwidth=config.ssd_bandwidth)
    ) as store:
        return store.share_of_speed(), host


def _seconds(device: Device, kernel: Callable[[], object]) -> float:
    kernel()
    start = device.stamp()
    for _ in range(_REPEATS):
        kernel()
    return device.seconds_between(start, device.stamp()) / _REPEATS
