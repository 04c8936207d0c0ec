"""The strategies for the `pytorch_lightning` and `lightning_fabric` packages.

Those are copies of `lightning.pytorch` and `lightning.fabric`, with classes of their own. So each strategy is
a mixin, which this module puts on their classes.
"""

# The mixins are typed against `lightning`, whose classes mypy takes for unrelated ones.
# mypy: disable-error-code="misc"

from __future__ import annotations

from typing import Any

import lightning_fabric.strategies
import pytorch_lightning.strategies
from pytorch_lightning.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from pytorch_lightning.trainer.connectors import accelerator_connector

from teraio_lightning.frontends import ddp, fabric, fsdp
from teraio_lightning.frontends.lightning_private import let_strategy_take_any_precision


class _TakesDDPOptions(Strategy):
    """As in frontends/ddp.py."""

    def __init__(self, **kwargs: Any) -> None:
        vars(self).update(vars(DDPStrategy(**kwargs)))


class TeraIOStrategy(ddp.Replicating, _TakesDDPOptions):
    """`teraio_lightning.TeraIOStrategy`, for `pytorch_lightning`."""

    _strategies = pytorch_lightning.strategies


class TeraIOFSDPStrategy(fsdp.Sharding, ModelParallelStrategy):
    """`teraio_lightning.TeraIOFSDPStrategy`, for `pytorch_lightning`."""


class TeraIOFabricStrategy(fabric.Replicating, lightning_fabric.strategies.strategy.Strategy):
    """`teraio_lightning.TeraIOFabricStrategy`, for `lightning_fabric`."""

    _strategies = lightning_fabric.strategies


class TeraIOFabricFSDPStrategy(
    fabric.Sharding, lightning_fabric.strategies.model_parallel.ModelParallelStrategy
):
    """`teraio_lightning.TeraIOFabricFSDPStrategy`, for `lightning_fabric`."""


TeraIOStrategy.__abstractmethods__ = frozenset()
let_strategy_take_any_precision(TeraIOFSDPStrategy, accelerator_connector)
