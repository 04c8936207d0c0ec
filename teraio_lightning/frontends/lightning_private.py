"""Private Lightning API, apart from overridden strategy methods. Tested in tests/test_private_api.py."""

from __future__ import annotations

from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch.trainer.connectors import accelerator_connector

from teraio_lightning.patching import replaced


def let_strategy_take_any_precision(kind: type, connectors: Any = accelerator_connector) -> None:
    """Lightning refuses "16-mixed" and "64-true" for every `ModelParallelStrategy`."""
    stock = connectors._AcceleratorConnector._validate_precision_choice

    def validate(connector: Any) -> None:
        if isinstance(connector._strategy_flag, kind):
            with replaced(connector, "_strategy_flag", None):
                stock(connector)
        else:
            stock(connector)

    connectors._AcceleratorConnector._validate_precision_choice = validate


def materialize(module: torch.nn.Module, device: torch.device) -> None:
    """Gives a model that was built on the meta device memory and initial values."""
    _materialize_distributed_module(module, device)
