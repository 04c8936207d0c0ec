"""Measures what interception costs: for each tiny operator, and for Llamas that fit their budget.

python benchmarks/overhead.py [operators] [fits]
"""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from statistics import quantiles
from typing import Any

import lightning as L
import torch
from experiments import chosen
from training import SHAPE
from turns import in_turns

from teraio_lightning import TeraIOStrategy
from teraio_lightning.torch_private import OperatorMode, unobserved

STEPS = 100


class Tiny(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            *(kind for _ in range(200) for kind in (torch.nn.Linear(8, 8), torch.nn.Tanh()))
        )
        # Frozen weights beyond the budget, so that there is a plan to follow.
        self.ballast = torch.nn.ParameterList(
            torch.nn.Parameter(torch.ones(1 << 18), False) for _ in range(3)
        )

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.layers(batch * sum(weight[0] + 0 for weight in self.ballast)).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.layers.parameters())


class Counting(OperatorMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return func(*args, **(kwargs or {}))


class Twin(L.Callback):
    """Repeats each step in plain PyTorch. Lightning's own time therefore counts against teraio."""

    def __init__(self) -> None:
        self.model = Tiny()
        self.optimizer = self.model.configure_optimizers()
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, trainer: L.Trainer, _: Any, __: Any, batch: torch.Tensor, ___: int) -> None:
        self.seconds["teraio"].append(time.perf_counter() - self.start)
        self.counting = Counting()
        self.step("plain", nullcontext(), batch)
        self.step("counting", self.counting, batch)

    def step(self, name: str, mode: AbstractContextManager[Any], batch: torch.Tensor) -> None:
        with unobserved(), mode:
            start = time.perf_counter()
            loss = self.model.training_step(batch, 0)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.seconds[name].append(time.perf_counter() - start)

    def added_microseconds(self, name: str) -> float:
        return (min(self.seconds[name][4:]) - min(self.seconds["plain"][4:])) / self.counting.count * 1e6


def operators() -> None:
    torch.set_num_threads(1)
    for title, budget in (("planned step", "2.9MiB"), ("model that fits", "1GiB")):
        twin, strategy = Twin(), TeraIOStrategy(memory_budget=budget)
        trainer = L.Trainer(
            strategy=strategy, accelerator="cpu", max_steps=STEPS, callbacks=[twin], barebones=True
        )
        trainer.fit(Tiny(), iter([torch.ones(4, 8)] * STEPS))
        print(
            f"CPU, {title}: {twin.added_microseconds('teraio'):.1f} us for each of {twin.counting.count} "
            f"operators; a dispatch mode that only counts adds {twin.added_microseconds('counting'):.1f} us"
        )


def fits() -> None:
    common = {"directory": "/var/tmp"}
    small = SHAPE | {"steps": 27}
    large = small | {"hidden": 1024, "layers": 6, "vocabulary": 8192, "rows": 4, "accumulate": 1, "steps": 15}
    for title, shape in (("27 M", small), ("92 M", large)):
        stock, ours = in_turns([common | shape, common | shape | {"method": "teraio", "budget": 6 << 30}])
        assert ours["losses"] == stock["losses"]
        low, middle, high = quantiles(a / b for a, b in zip(ours["steady"], stock["steady"], strict=True))
        print(
            f"CPU, a Llama of {title} parameters that fits: {middle - 1:+.1%} on a step of "
            f"{stock['seconds']:.1f} s (quartiles {low - 1:+.1%} and {high - 1:+.1%})"
        )


if __name__ == "__main__":
    for experiment in chosen(operators, fits):
        experiment()
