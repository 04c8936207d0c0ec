"""Private Lightning API, apart from overridden strategy methods. Tested in tests/test_private_api.py."""

from __future__ import annotations

from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

from teraio_lightning.patching import replaced


def let_strategy_deny_being_distributed(kind: type) -> None:
    """Lightning takes every `DDPStrategy` for distributed, even on one device.

    It would then inject a sampler that shuffles, and refuse the Tuner's batch size search.
    """
    stock = vars(_AcceleratorConnector)["is_distributed"].fget

    def is_distributed(connector: Any) -> bool:
        strategy = connector.strategy
        return strategy.world_size > 1 if isinstance(strategy, kind) else stock(connector)  # type: ignore[attr-defined,no-any-return]

    _AcceleratorConnector.is_distributed = property(is_distributed)  # type: ignore[method-assign,assignment]


def let_strategy_take_any_precision(kind: type) -> None:
    """Lightning refuses "16-mixed" and "64-true" for every `ModelParallelStrategy`."""
    stock = _AcceleratorConnector._validate_precision_choice

    def validate(connector: Any) -> None:
        if isinstance(connector._strategy_flag, kind):
            with replaced(connector, "_strategy_flag", None):
                stock(connector)
        else:
            stock(connector)

    _AcceleratorConnector._validate_precision_choice = validate  # type: ignore[method-assign,assignment]


def materialize(module: torch.nn.Module, device: torch.device) -> None:
    """Gives a model that was built on the meta device memory and initial values."""
    _materialize_distributed_module(module, device)
