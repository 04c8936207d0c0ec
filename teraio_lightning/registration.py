"""Makes teraio known to Lightning under both its names, now or whenever one is imported.

PyTorch runs this whenever it is imported, through an entry point, so that `strategy="teraio"` needs no
import. It therefore runs in programs that do not use teraio, and must neither slow them nor fail.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from teraio_lightning.errors import ConfigError

_FOR_LIGHTNING, _FOR_PL = "teraio_lightning", "teraio_lightning.pl"  # which have the same names


class _Names(NamedTuple):
    """Of one strategy's classes, with what Lightning's registries say about it."""

    trainer: str
    fabric: str
    description: str


STRATEGIES = {
    "teraio": _Names(
        "TeraIOStrategy", "TeraIOFabricStrategy", "Offloads idle tensors; DDP on several devices"
    ),
    "teraio_fsdp": _Names(
        "TeraIOFSDPStrategy", "TeraIOFabricFSDPStrategy", "Shards the model and offloads idle tensors"
    ),
}
_TRAINER_CLASSES = [names.trainer for names in STRATEGIES.values()]


@cache
def register_with_lightning() -> None:
    hooks = {
        "lightning.pytorch.strategies": partial(_register, "StrategyRegistry", _FOR_LIGHTNING, "trainer"),
        "lightning.fabric.strategies": partial(_register, "STRATEGY_REGISTRY", _FOR_LIGHTNING, "fabric"),
        "lightning.pytorch.cli": _define_classes,
        "pytorch_lightning.strategies": partial(_register, "StrategyRegistry", _FOR_PL, "trainer"),
        "lightning_fabric.strategies": partial(_register, "STRATEGY_REGISTRY", _FOR_PL, "fabric"),
        "pytorch_lightning.cli": _define_classes_for_pl,
        "pytorch_lightning.trainer.connectors.accelerator_connector": _accept_instances,
    }
    with suppress(Exception):
        for module, hook in hooks.items():
            import_module("wrapt").register_post_import_hook(_quietly(hook), module)


def _quietly(hook: Any) -> Any:
    """Whatever is broken raises again once a program asks for a strategy."""

    def run(module: Any) -> None:
        with suppress(Exception):
            hook(module)

    return run


def _load(package: str, kind: str) -> Any:
    return getattr(import_module(package), kind)


def _register(registry: str, package: str, user: str, strategies: Any) -> None:
    """Lightning may be only half imported, so the classes wait until one is asked for."""
    for name, names in STRATEGIES.items():
        new = partial(_new_strategy, package, getattr(names, user))
        getattr(strategies, registry).register(name, new, names.description, override=True)


def _new_strategy(package: str, kind: str, **options: Any) -> Any:
    return _load(package, kind)(**options)


def _define_classes(_: Any) -> None:
    """LightningCLI finds a class by its short name only once that class exists."""
    for kind in _TRAINER_CLASSES:
        _load(_FOR_LIGHTNING, kind)


def _define_classes_for_pl(_: Any) -> None:
    """There it must also accept the public names, which `_for_pl` then converts."""
    for kind in _TRAINER_CLASSES:
        _load(_FOR_PL, kind)
        import_module("pytorch_lightning.strategies").Strategy.register(_load(_FOR_LIGHTNING, kind))


def _accept_instances(connector: Any) -> None:
    import_module("wrapt").wrap_function_wrapper(connector, "_AcceleratorConnector.__init__", _for_pl)


def _for_pl(connect: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Turns a strategy that was made for `lightning.pytorch` into its like for `pytorch_lightning`."""
    strategy: Any = kwargs.get("strategy")
    bases = {(base.__module__.rpartition(".")[0], base.__name__) for base in type(strategy).__mro__}
    for kind in _TRAINER_CLASSES:
        if ("teraio_lightning.frontends", kind) not in bases:
            continue
        devices = import_module("teraio_lightning.frontends.devices")
        if (given := devices.users_class(strategy)) is not _load(_FOR_LIGHTNING, kind):
            raise ConfigError(
                f"{given.__name__} is for lightning.pytorch, and this Trainer is from pytorch_lightning. "
                f"Derive it from {_FOR_PL}.{kind}."
            )
        given.register(_load(_FOR_PL, kind))  # so that `isinstance` stays true
        devices.become(strategy, _load(_FOR_PL, kind))
    return connect(*args, **kwargs)
