"""The GPUDirect Storage path, through kvikio.

kvikio's `pread` and `pwrite` synchronise with the default stream and share one FIFO pool, so this uses
its stream-ordered calls from our own threads. Neither its compatibility mode nor cuFile's is used: the
staged path does that job without blocking on the default stream.

Tensors change their address at every fetch, and registering memory with cuFile is slow. So bytes pass through
a few device buffers that are registered once. That also keeps every transfer aligned, which cuFile needs
in order to bypass the host.
"""

from __future__ import annotations

import importlib
import os
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from teraio_lightning.backends import Device
from teraio_lightning.backends.cuda import CudaDevice
from teraio_lightning.backends.drive import Drive
from teraio_lightning.backends.extents import PAGE
from teraio_lightning.backends.io_threads import Chunk
from teraio_lightning.gate.library import unseen
from teraio_lightning.libc import Mapping
from teraio_lightning.patching import environment_default
from teraio_lightning.torch_private import Storage, address_of
from teraio_lightning.units import MIB, round_up

_BUFFERS, _BUFFER_SIZE = 8, 4 * MIB  # one for each I/O thread
_GPU_PAGE = 64 << 10
_PROBE_SIZE = MIB
_FIXED_AT_SUBMISSION = 0b111  # cuFile's flags for a transfer's two offsets and its size


class Unavailable(Exception):
    """Says what GDS lacks."""


class _DeviceBytes:
    """kvikio takes arrays, not addresses."""

    def __init__(self, address: int, length: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (length,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


class GdsFile:
    """Owns a file's cuFile handle and the registered buffers that its bytes pass through."""

    def __init__(self, directory: Path, device: CudaDevice) -> None:
        self._device = device
        self._idle: queue.SimpleQueue[Storage] = queue.SimpleQueue()
        self._opened, self._streams = ExitStack(), set[int]()
        with self._opened:
            self.drive = Drive(directory, self._open)
            self._opened.callback(self.drive.close)
            self._register_buffers()
            self._opened = self._opened.pop_all()

    def _open(self, path: str) -> None:
        kvikio = importlib.import_module("kvikio")
        with importlib.import_module("kvikio.defaults").set("compat_mode", kvikio.CompatMode.OFF):
            try:
                self._file = kvikio.CuFile(path, "r+")
            except RuntimeError as error:
                raise Unavailable(f"cuFile cannot use this directory ({error})") from None
        self._opened.callback(self._file.close)

    def _register_buffers(self) -> None:
        # kvikio would register the allocator's whole segment.
        cufile = importlib.import_module("cuda.bindings.cufile")
        memory = self._device.allocate_for_io(_BUFFERS * _BUFFER_SIZE + _GPU_PAGE)
        first = -address_of(memory) % _GPU_PAGE
        for start in range(first, first + _BUFFERS * _BUFFER_SIZE, _BUFFER_SIZE):
            buffer = memory[start : start + _BUFFER_SIZE]
            try:
                cufile.buf_register(address_of(buffer), _BUFFER_SIZE, 0)
            except cufile.cuFileError as error:
                raise Unavailable(f"cuFile cannot register GPU memory ({error})") from None
            self._opened.callback(lambda kept: cufile.buf_deregister(address_of(kept)), buffer)
            self._idle.put(buffer)

    def _register_stream(self, stream: int) -> None:
        """Otherwise cuFile sets the stream up for each transfer, which is slower but works."""
        self._streams.add(stream)
        cufile = importlib.import_module("cuda.bindings.cufile")
        with suppress(cufile.cuFileError):
            cufile.stream_register(stream, _FIXED_AT_SUBMISSION)
            self._opened.callback(cufile.stream_deregister, stream)

    def write(self, storage: Storage, chunk: Chunk) -> None:
        with self._buffer() as buffer:
            for part in _parts(chunk):
                self._device.copy_within(buffer, 0, storage, part.start, part.length)
                self._move(self._file.raw_write_async, buffer, part)

    def read(self, storage: Storage, chunk: Chunk) -> None:
        with self._buffer() as buffer:
            for part in _parts(chunk):
                self._move(self._file.raw_read_async, buffer, part)
                self._device.copy_within(storage, part.start, buffer, 0, part.length)

    def close(self) -> None:
        self._opened.close()
        self._idle = queue.SimpleQueue()

    @contextmanager
    def _buffer(self) -> Iterator[Storage]:
        buffer = self._idle.get()
        try:
            yield buffer
        finally:
            self._idle.put(buffer)

    def _move(self, call: Callable[..., Any], buffer: Storage, part: Chunk) -> None:
        memory, stream = _DeviceBytes(address_of(buffer), _BUFFER_SIZE), self._device.io_stream_handle()
        if stream not in self._streams:
            self._register_stream(stream)
        done, length = 0, round_up(part.length, PAGE)
        while done < length:  # cuFile reports a short count without an error
            future = call(memory, stream, length - done, file_offset=part.offset + done, dev_offset=done)
            if (count := future.check_bytes_done()) <= 0:
                raise OSError(f"cuFile stopped after {done} of {length} bytes")
            done += count


def _parts(chunk: Chunk) -> Iterator[Chunk]:
    for at in range(0, chunk.length, _BUFFER_SIZE):
        yield Chunk(chunk.start + at, chunk.offset + at, min(_BUFFER_SIZE, chunk.length - at))


def open_file(directory: Path, device: Device) -> GdsFile:
    """A file that made a round trip with cuFile's POSIX fallback forbidden. Raises Unavailable otherwise."""
    if not isinstance(device, CudaDevice):
        raise Unavailable("training is not on a GPU")
    if "GeForce" in torch.cuda.get_device_name(device.torch_device):
        raise Unavailable("GeForce cards have none, so this is the right path for this card")
    try:
        driver = importlib.import_module("kvikio.cufile_driver")
        importlib.import_module("cuda.bindings.cufile")
    except (ImportError, OSError, RuntimeError) as error:
        extra = "cu" + (torch.version.cuda or "13").partition(".")[0]
        raise Unavailable(f"kvikio does not load ({error}); install teraio-lightning[{extra}]") from None
    if not any(map(os.path.exists, (os.environ.get("CUFILE_ENV_PATH_JSON", ""), "/etc/cufile.json"))):
        # Without one, kvikio quietly replaces its stream-ordered calls with blocking ones.
        raise Unavailable("there is no /etc/cufile.json; install NVIDIA's GDS package")
    with torch.cuda.device(device.torch_device), ExitStack() as on_failure:
        _open_driver(driver)
        file = GdsFile(directory, device)
        on_failure.callback(file.close)
        try:
            with ThreadPoolExecutor(1) as io_thread:
                intact = io_thread.submit(unseen, _round_trip, file, device).result()
        except (OSError, RuntimeError) as error:
            raise Unavailable(f"a test transfer through cuFile failed ({error})") from None
        if not intact:
            raise Unavailable("a test transfer through cuFile came back changed")
        on_failure.pop_all()
    return file


def _open_driver(driver: Any) -> None:
    """cuFile reads its settings once, when the process first opens it."""
    try:
        with environment_default("CUFILE_ALLOW_COMPAT_MODE", "false"):
            driver.driver_open()
        falls_back = type(driver.properties)().allow_compat_mode  # kvikio's own instance keeps old answers
    except RuntimeError as error:
        raise Unavailable(f"cuFile does not start ({error}); load nvidia-fs, or enable PCI P2PDMA") from None
    if falls_back:
        raise Unavailable("cuFile may fall back to POSIX unseen; set CUFILE_ALLOW_COMPAT_MODE=false")


def _round_trip(file: GdsFile, device: CudaDevice) -> bool:
    pattern, host = os.urandom(_PROBE_SIZE), Mapping(_PROBE_SIZE)
    memory = device.allocate_for_io(2 * _PROBE_SIZE)
    host.view()[:] = pattern
    device.upload(memory, 0, host.address, _PROBE_SIZE)()
    offset = file.drive.take(_PROBE_SIZE)
    file.write(memory, Chunk(0, offset, _PROBE_SIZE))
    file.read(memory, Chunk(_PROBE_SIZE, offset, _PROBE_SIZE))
    file.drive.extents.give_back(offset, _PROBE_SIZE)
    device.download(memory, _PROBE_SIZE, host.address, _PROBE_SIZE)
    return host.view() == pattern
