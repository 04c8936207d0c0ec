"""Lets a model and a checkpoint be loaded on the machine that could train and save them."""

from __future__ import annotations

import ctypes
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from teraio_lightning.backends.integrity import guard_mapping, host_sums
from teraio_lightning.errors import ConfigError
from teraio_lightning.gate.library import is_watching
from teraio_lightning.libc import Mapping, trim_heap
from teraio_lightning.memory.budget import slice_size
from teraio_lightning.patching import patched
from teraio_lightning.torch_private import Storage, address_of, is_loading_with_mmap
from teraio_lightning.units import GIB, MIB


class Loading:
    """Guards `torch.load` and Hugging Face's `from_pretrained`."""

    def __init__(self, directory: Callable[[], Path], device: Callable[[], torch.device]) -> None:
        self._directory, self._device = directory, device
        self._in_ram: weakref.WeakSet[Storage] = weakref.WeakSet()  # the large storages that were loaded
        self.has_spilled = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        with patched("restore_location", self._restore_location), patched("device_map", self._device_map):
            yield

    def _restore_location(self, original: Callable[..., Any], map_location: Any) -> Any:
        """`torch.load` calls the result with each storage, just after reading it."""
        restore = original(map_location)
        if is_loading_with_mmap(sys._getframe(2)):  # such storages take no RAM
            return restore

        def restore_and_spill(storage: Any, location: Any) -> Any:
            restored = restore(storage, location)
            # The legacy format, which allocates first and reads later, is left alone.
            is_read = restored is storage and type(storage) is Storage and not storage.resizable()
            if not (is_read and is_watching() and storage.device.type == "cpu" and storage.nbytes() >= MIB):
                return restored
            return self._spill(storage)

        return restore_and_spill

    def _spill(self, storage: Storage) -> Storage:
        """A little may stay in RAM, such as a data set's cached samples. The rest becomes a mapped file.

        The checkpoint itself cannot be mapped: the next save may overwrite it under the tensors.
        """
        size, address = storage.nbytes(), address_of(storage)
        if size + sum(each.nbytes() for each in self._in_ram) > (slice_size() or GIB):
            with suppress(OSError), tempfile.TemporaryFile(dir=self._directory()) as file:  # no space, so RAM
                file.write((ctypes.c_char * size).from_address(address))
                file.flush()
                ours, unchanged = Mapping(size), Mapping(size)
                for mapping in (ours, unchanged):
                    mapping.show_file(0, size, file.fileno(), 0)
                guard_mapping(spilled := ours.storage(), unchanged, host_sums(address, size))
                self.has_spilled = True
                trim_heap()  # or malloc keeps the memory of the storages that were spilled before this one
                return spilled
        self._in_ram.add(storage)
        return storage

    def _device_map(
        self, original: Callable[..., Any], model: Any, device_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Every automatic choice becomes the one device that teraio serves."""
        if isinstance(device_map, str):
            device = self._device()
            device_map = {"": "cpu" if device.type == "cpu" else device.index}
        return original(model, device_map, *args, **kwargs)


def refuse_accelerates_offload(modules: Iterable[torch.nn.Module], optimizer: torch.optim.Optimizer) -> None:
    """Its hooks give a layer weights only for the length of a forward pass, so those get no update."""
    absent = sum(p.is_meta and p.requires_grad for group in optimizer.param_groups for p in group["params"])
    if absent and any(hasattr(child, "_hf_hook") for module in modules for child in module.modules()):
        raise ConfigError(
            f"{absent} of the optimizer's parameters would never train, because a device_map or cpu_offload "
            'has given them to Accelerate\'s inference offload. Load the model with device_map="auto" or '
            "none, inside offload() or under `teraio run`: teraio then offloads it."
        )
