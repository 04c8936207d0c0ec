"""Measures what interception costs: for each tiny operator, and for Llamas that fit their budget.

python benchmarks/overhead.py [operators] [fits]
"""

from __future__ import annotations

import time
from statistics import quantiles
from typing import Any

import lightning as L
import torch
from agreement import agreement
from experiments import chosen
from torch.utils._python_dispatch import TorchDispatchMode
from training import SHAPE
from turns import in_turns

from teraio_lightning import TeraIOStrategy

STEPS, ROUNDS = 40, 4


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


class Timer(L.Callback):
    """Times the steps of one run."""

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(self, *_: Any) -> None:
        self.seconds.append(time.perf_counter() - self.start)


def fastest_step(strategy: Any) -> float:
    timer = Timer()
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", max_steps=STEPS, callbacks=[timer], barebones=True
    )
    trainer.fit(Tiny(), iter([torch.ones(4, 8)] * STEPS))
    return min(timer.seconds[4:])


def count_operators() -> int:
    """Of one steady step, views included."""

    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.count += 1
            return func(*args, **(kwargs or {}))

    optimizer = (model := Tiny()).configure_optimizers()
    for _ in range(2):
        with Counting() as counting:
            optimizer.zero_grad()
            model.training_step(torch.ones(4, 8), 0).backward()
            optimizer.step()
    return counting.count


def operators() -> None:
    """Stock runs have no gate at all. They take turns with teraio's, since this machine's speed drifts."""
    torch.set_num_threads(1)
    for title, budget in (("planned step", "2.9MiB"), ("model that fits", "1GiB")):
        runs = [
            (fastest_step("auto"), fastest_step(TeraIOStrategy(memory_budget=budget))) for _ in range(ROUNDS)
        ]
        (stock, ours), count = map(min, zip(*runs, strict=True)), count_operators()
        print(f"CPU, {title}: {(ours - stock) / count * 1e6:.1f} us for each of {count} operators")


def fits() -> None:
    common = {"directory": "/var/tmp"}
    small = SHAPE | {"steps": 27}
    large = small | {"hidden": 1024, "layers": 6, "vocabulary": 8192, "rows": 4, "accumulate": 1, "steps": 15}
    for title, shape in (("27 M", small), ("92 M", large)):
        stock, ours = in_turns([common | shape, common | shape | {"method": "teraio", "budget": 6 << 30}])
        assert agreement(ours, stock) == "same losses"
        low, middle, high = quantiles(a / b for a, b in zip(ours["steady"], stock["steady"], strict=True))
        print(
            f"CPU, a Llama of {title} parameters that fits: {middle - 1:+.1%} on a step of "
            f"{stock['seconds']:.1f} s (quartiles {low - 1:+.1%} and {high - 1:+.1%})"
        )


if __name__ == "__main__":
    for experiment in chosen(operators, fits):
        experiment()
