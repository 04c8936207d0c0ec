"""Train an unchanged LightningModule beyond device memory. Importing this registers the strategies."""

from lightning.pytorch.strategies import StrategyRegistry

from teraio_lightning.callbacks import LifetimeProfiler, OffloadMonitor, PlanReport
from teraio_lightning.errors import BudgetError, ConfigError, OffloadError, TeraIOError
from teraio_lightning.estimation.estimate import Estimate, estimate
from teraio_lightning.strategy.ddp import TeraIOStrategy
from teraio_lightning.strategy.exporting import export
from teraio_lightning.strategy.fsdp import TeraIOFSDPStrategy

__all__ = [
    "BudgetError",
    "ConfigError",
    "Estimate",
    "LifetimeProfiler",
    "OffloadError",
    "OffloadMonitor",
    "PlanReport",
    "TeraIOError",
    "TeraIOFSDPStrategy",
    "TeraIOStrategy",
    "estimate",
    "export",
]

TeraIOStrategy.register_strategies(StrategyRegistry)
TeraIOFSDPStrategy.register_strategies(StrategyRegistry)
