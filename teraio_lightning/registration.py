"""Makes teraio known to Lightning, now or whenever that is imported."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from wrapt import when_imported

# The class behind each name, and its description.
STRATEGIES = {
    "teraio": ("TeraIOStrategy", "Offloads idle tensors; DDP on several devices"),
    "teraio_fsdp": ("TeraIOFSDPStrategy", "Shards the model and offloads idle tensors"),
}


def register_with_lightning(load: Callable[[str], Any]) -> None:
    """`load` imports one of the package's public classes by its name."""

    def new_strategy(kind: str, **options: Any) -> Any:
        return load(kind)(**options)

    @when_imported("lightning.pytorch.strategies")
    def register(strategies: Any) -> None:
        """Lightning may be only half imported, so the classes wait until a Trainer asks for one."""
        for name, (kind, description) in STRATEGIES.items():
            strategies.StrategyRegistry.register(
                name, partial(new_strategy, kind), description, override=True
            )

    @when_imported("lightning.pytorch.cli")
    def define_classes(_: Any) -> None:
        """LightningCLI finds a class by its short name only once that class exists."""
        for kind, _ in STRATEGIES.values():
            load(kind)
