"""What the runtime and the storage tiers need from the processor that computes."""

from __future__ import annotations

import torch

from teraio_lightning.backends.cpu import CpuDevice
from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.backends.device import Device, Fence
from teraio_lightning.errors import ConfigError

__all__ = ["Device", "Fence", "open_device"]


def open_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return CpuDevice()
    if device.type == "cuda":
        return CudaDevice(device)
    raise ConfigError(f'teraio does not support {device.type}. Use accelerator="cuda" or "cpu".')
