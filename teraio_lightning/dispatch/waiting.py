"""The mode's place on PyTorch's stack, while it is not yet known which device will train."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from teraio_lightning.dispatch.mode import OffloadMode
from teraio_lightning.dispatch.runner import OperatorRunner
from teraio_lightning.torch_private import OperatorMode, any_dispatches_itself, is_faking


class WaitingMode(OperatorMode):
    """Runs operators as they are until one uses a GPU. Asking CUDA earlier would fix the choice of GPU."""

    def __init__(self, on_gpu: Callable[[torch.device], None]) -> None:
        """`on_gpu` must call `start`."""
        super().__init__()
        self._on_gpu = on_gpu

    def start(self, runner: OperatorRunner) -> None:
        """Becomes an `OffloadMode` where it stands, since other modes may lie above it."""
        vars(self).update(vars(OffloadMode(runner)) | vars(self))
        self.__class__ = OffloadMode  # type: ignore[assignment]

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if any_dispatches_itself(types) and not is_faking():
            return NotImplemented
        devices = (kwargs.get("device"), *(arg.device for arg in args if isinstance(arg, torch.Tensor)))
        gpu = next((device for device in devices if device and device.type == "cuda"), None)
        if gpu is None or is_faking():
            return func(*args, **kwargs)
        self._on_gpu(gpu)
        return self.__torch_dispatch__(func, types, args, kwargs)
