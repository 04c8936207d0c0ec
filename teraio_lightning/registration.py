"""Makes teraio known to Lightning under both its names, now or whenever one is imported."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from wrapt import register_post_import_hook, when_imported, wrap_function_wrapper

from teraio_lightning.errors import ConfigError

_FOR_LIGHTNING, _FOR_PL = "teraio_lightning.frontends", "teraio_lightning.pl"


class Entry(NamedTuple):
    """Where a strategy is defined, and its line in Lightning's registry."""

    module: str
    kind: str
    description: str

    def load(self, package: str) -> Any:
        return getattr(import_module(f"{package}.{self.module}"), self.kind)


STRATEGIES = {
    "teraio": Entry("ddp", "TeraIOStrategy", "Offloads idle tensors; DDP on several devices"),
    "teraio_fsdp": Entry("fsdp", "TeraIOFSDPStrategy", "Shards the model and offloads idle tensors"),
}
_FABRIC_STRATEGIES = {
    name: STRATEGIES[name]._replace(module="fabric", kind=kind)
    for name, kind in (("teraio", "FabricStrategy"), ("teraio_fsdp", "FabricFSDPStrategy"))
}


def register_with_lightning() -> None:
    for trainer, fabric, package in (
        ("lightning.pytorch", "lightning.fabric", _FOR_LIGHTNING),
        ("pytorch_lightning", "lightning_fabric", _FOR_PL),
    ):
        for owner, registry, entries in (
            (trainer, "StrategyRegistry", STRATEGIES),
            (fabric, "STRATEGY_REGISTRY", _FABRIC_STRATEGIES),
        ):
            register_post_import_hook(partial(_register, registry, entries, package), f"{owner}.strategies")

    @when_imported("lightning.pytorch.cli")
    def define_classes(_: Any) -> None:
        """LightningCLI finds a class by its short name only once that class exists."""
        for entry in STRATEGIES.values():
            entry.load(_FOR_LIGHTNING)

    @when_imported("pytorch_lightning.cli")
    def define_classes_for_pl(_: Any) -> None:
        """There it must also accept the public names, which `_for_pl` then converts."""
        for entry in STRATEGIES.values():
            entry.load(_FOR_PL)
            import_module("pytorch_lightning.strategies").Strategy.register(entry.load(_FOR_LIGHTNING))

    @when_imported("pytorch_lightning.trainer.connectors.accelerator_connector")
    def accept_instances(connector: Any) -> None:
        wrap_function_wrapper(connector, "_AcceleratorConnector.__init__", _for_pl)


def _register(registry: str, entries: dict[str, Entry], package: str, strategies: Any) -> None:
    """Lightning may be only half imported, so the classes wait until one is asked for."""
    for name, entry in entries.items():
        new = partial(_new_strategy, entry, package)
        getattr(strategies, registry).register(name, new, entry.description, override=True)


def _new_strategy(entry: Entry, package: str, **options: Any) -> Any:
    return entry.load(package)(**options)


def _for_pl(connect: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Turns a strategy that was made for `lightning.pytorch` into its like for `pytorch_lightning`."""
    strategy: Any = kwargs.get("strategy")
    bases = [(kind.__module__, kind.__name__) for kind in type(strategy).__mro__]
    for entry in STRATEGIES.values():
        if (ours := (f"{_FOR_LIGHTNING}.{entry.module}", entry.kind)) not in bases:
            continue
        if ours != bases[0]:
            raise ConfigError(
                f"{bases[0][1]} is for lightning.pytorch, and this Trainer is from pytorch_lightning. "
                f"Derive it from {_FOR_PL}.{entry.kind}."
            )
        type(strategy).register(entry.load(_FOR_PL))  # so that `isinstance` stays true
        strategy.__class__ = entry.load(_FOR_PL)
    return connect(*args, **kwargs)
