"""Times each phase of a LoRA job's life through each entry point, on a GPU or the timed stand-in.

python benchmarks/phases.py 400m --budget 1GiB     # stock has the whole card

Loading builds the model on the card. Saving and resuming are of the adapters and their optimizer's state.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

ENTRIES = ("stock", "Trainer", "Fabric", "offload", "teraio run")
STEPS, FIRST_STEPS, TOKENS = 7, 4, 16
marks: list[tuple[str, float]] = []


def mark(phase: str) -> None:
    """That phase has just ended."""
    if (torch := sys.modules["torch"]).cuda.is_initialized():
        torch.cuda.synchronize()
    marks.append((phase, time.time()))


def live(entry: str, size: str, length: int) -> None:
    import lightning as L
    import torch
    from peft import LoraConfig, inject_adapter_in_model
    from trainer_loops import llama

    import teraio_lightning

    def load() -> Any:
        (net := llama(size)).gradient_checkpointing_enable({"use_reentrant": False})
        inject_adapter_in_model(LoraConfig(target_modules="all-linear"), net)
        mark("Loading")
        return net

    def optimizer_for(net: Any) -> Any:
        return torch.optim.AdamW([weight for weight in net.parameters() if weight.requires_grad], fused=True)

    def after_step(number: int) -> None:
        if number in (FIRST_STEPS, STEPS):
            mark(f"The first {number} steps" if number < STEPS else f"{STEPS - FIRST_STEPS} steady steps")

    @torch.no_grad()
    def after_training(net: Any, optimizer: Any) -> None:
        mark("Validation, 4 batches")
        for _ in range(TOKENS):
            net(tokens[:, :1].cuda()).logits.argmax(-1).tolist()
        mark(f"Generation, {TOKENS} tokens")
        adapters = {name: weight for name, weight in net.state_dict().items() if "lora" in name}
        torch.save((adapters, optimizer.state_dict()), "saved.pt")
        mark("Saving")
        adapters, state = torch.load("saved.pt")
        net.load_state_dict(adapters, strict=False)
        optimizer.load_state_dict(state)
        mark("Resuming")

    class Module(L.LightningModule):
        def configure_model(self) -> None:
            self.net = load()

        def training_step(self, batch: Any) -> Any:
            return self.net(batch, labels=batch).loss

        validation_step = training_step

        def configure_optimizers(self) -> Any:
            return optimizer_for(self.net)

        def on_train_batch_end(self, *_: Any) -> None:
            after_step(self.global_step)

        def on_train_end(self) -> None:
            after_training(self.net, self.trainer.optimizers[0])

    tokens = torch.zeros(1, length, dtype=torch.long)
    mark("Start-up")
    if entry == "Trainer":
        loaders = (torch.utils.data.DataLoader([tokens] * count, None) for count in (STEPS, 4))
        L.Trainer(strategy="teraio", max_epochs=1, barebones=True).fit(Module(), *loaders)
        return
    fabric = L.Fabric(strategy="teraio") if entry == "Fabric" else None
    with teraio_lightning.offload() if entry == "offload" else nullcontext():
        with fabric.init_module() if fabric else nullcontext():
            net = load()
        optimizer = optimizer_for(net)
        net, optimizer = fabric.setup(net, optimizer) if fabric else (net, optimizer)
        for number in range(1, STEPS + 1):
            (fabric or torch.autograd).backward(net(batch := tokens.cuda(), labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            after_step(number)
        with torch.no_grad():
            for _ in range(4):
                net(batch := tokens.cuda(), labels=batch)
        after_training(net, optimizer)


def measure(entry: str, settings: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        prefix = ["-m", "teraio_lightning", "run"] * (entry == "teraio run")
        script = [
            str(Path(__file__).absolute()),
            settings.size,
            f"--length={settings.length}",
            "--entry",
            entry,
        ]
        options = {"MEMORY_BUDGET": settings.budget, "HOST_MEMORY": "48GB", "PROFILE_STEPS": "2"}
        environment, start = os.environ | {f"TERAIO_{k}": v for k, v in options.items()}, time.time()
        subprocess.run([sys.executable, *prefix, *script], cwd=folder, env=environment, check=True)
        times = [
            ("", start),
            *json.loads(Path(folder, "marks.json").read_text()),
            ("Teardown and exit", time.time()),
        ]
    return {phase: end - begin for (_, begin), (phase, end) in pairwise(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("size", help="of a Llama in gpu_row.py")
    parser.add_argument("--budget", default="21GiB")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=ENTRIES)
    parser.add_argument("--entry", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.entry:
        live(settings.entry, settings.size, settings.length)
        Path("marks.json").write_text(json.dumps(marks))
        return
    columns = {entry: measure(entry, settings) for entry in settings.entries}
    print("| Seconds | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for phase in columns[settings.entries[0]]:
        print(f"| {phase} | " + " | ".join(f"{column[phase]:.1f}" for column in columns.values()) + " |")


if __name__ == "__main__":
    main()
