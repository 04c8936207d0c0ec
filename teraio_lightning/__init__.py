"""Train an unchanged LightningModule beyond device memory. Importing this registers the strategies.

Nothing here imports Lightning or PyTorch: the core runs without the one, and `teraio --help` without both.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from teraio_lightning.errors import ConfigError, OffloadError, TeraIOError
from teraio_lightning.registration import register_with_lightning

if TYPE_CHECKING:
    from teraio_lightning.callbacks import LifetimeProfiler, OffloadMonitor, PlanReport
    from teraio_lightning.frontends.ddp import TeraIOStrategy
    from teraio_lightning.frontends.fabric import TeraIOFabricFSDPStrategy, TeraIOFabricStrategy
    from teraio_lightning.frontends.fsdp import TeraIOFSDPStrategy
    from teraio_lightning.frontends.offloading import offload
    from teraio_lightning.memory.budget import BudgetError
    from teraio_lightning.tools.estimation.estimate import estimate
    from teraio_lightning.tools.estimation.result import Estimate
    from teraio_lightning.tools.exporting import export

__version__ = "0.2.0"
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
    "TeraIOFabricFSDPStrategy",
    "TeraIOFabricStrategy",
    "TeraIOStrategy",
    "estimate",
    "export",
    "offload",
]

_MODULES = {
    **dict.fromkeys(("LifetimeProfiler", "OffloadMonitor", "PlanReport"), "callbacks"),
    **dict.fromkeys(("TeraIOFabricStrategy", "TeraIOFabricFSDPStrategy"), "frontends.fabric"),
    "BudgetError": "memory.budget",
    "Estimate": "tools.estimation.result",
    "estimate": "tools.estimation.estimate",
    "TeraIOStrategy": "frontends.ddp",
    "TeraIOFSDPStrategy": "frontends.fsdp",
    "export": "tools.exporting",
    "offload": "frontends.offloading",
}


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "pl"):
        return import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_with_lightning()
