"""Ordinary Lightning code that the examples share. Nothing here knows about offloading."""

from __future__ import annotations

import hashlib
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import lightning as L
import psutil
import torch
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
SMALL_LLAMA = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


class CausalLM(L.LightningModule):
    """Trains a pretrained model, or else a new one.

    Args:
        pretrained: A Hugging Face name or directory.
        architecture: Arguments of `AutoConfig.for_model`. Default: a small Llama.
        learning_rate: Of AdamW.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        architecture: dict[str, Any] | None = None,
        learning_rate: float = 1e-4,
    ) -> None:
        super().__init__()
        self.pretrained, self.architecture = pretrained, architecture or SMALL_LLAMA
        self.learning_rate = learning_rate
        self.net: Any = None

    def configure_model(self) -> None:
        # Built here and not in __init__, the model never has to fit in memory.
        if self.net is None:
            self.net = self.build().train()

    def build(self) -> Any:
        if self.pretrained:
            return AutoModelForCausalLM.from_pretrained(self.pretrained).to(
                self.trainer.strategy.root_device, torch.float32
            )
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**self.architecture))

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        loss = self.net(input_ids=tokens, labels=tokens, use_cache=False).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            [p for p in self.parameters() if p.requires_grad], self.learning_rate, fused=True
        )


class Text(L.LightningDataModule):
    """Cuts a text into sequences.

    Args:
        path: A UTF-8 file. Default: the Python language reference, which comes with Python.
        tokenizer: A Hugging Face name or directory. Default: each byte is a token.
        batch_size: Sequences in a batch.
        length: Tokens in a sequence.
    """

    def __init__(
        self, path: Path | None = None, tokenizer: str | None = None, batch_size: int = 2, length: int = 256
    ) -> None:
        super().__init__()
        try:
            text = Path(path).expanduser().read_text("utf-8-sig") if path else "\n".join(topics.values())
        except (OSError, UnicodeError) as error:
            raise SystemExit(f"Cannot read {path}: {error}. Give a UTF-8 text file.") from None
        ids = (
            AutoTokenizer.from_pretrained(tokenizer)(text, verbose=False).input_ids
            if tokenizer
            else [*text.encode()]
        )
        if len(ids) < batch_size * length:
            raise SystemExit(
                f"{path} has {len(ids)} tokens, and one batch takes {batch_size * length}. Give more text."
            )
        self.rows, self.batch_size = torch.tensor(ids).unfold(0, length, length), batch_size

    def train_dataloader(self) -> DataLoader[torch.Tensor]:
        return DataLoader(self.rows, self.batch_size, shuffle=True, drop_last=True)


def digest(model: torch.nn.Module) -> str:
    """Equal for two runs only if every weight has the same bits."""
    total = hashlib.sha256()
    for name, parameter in model.named_parameters():
        if not parameter.isfinite().all():
            raise SystemExit(f"Training has diverged: {name} is not finite.")
        total.update(parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return total.hexdigest()[:16]


class MemoryWatch:
    """Peak memory from now on, as the operating system or the GPU counts it."""

    def __init__(self) -> None:
        self.before = self.peak = self.held()
        threading.Thread(target=self.watch, daemon=True).start()

    @staticmethod
    def held() -> int:
        if torch.cuda.is_initialized():
            return torch.cuda.max_memory_reserved()
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared  # the kernel can drop mapped files whenever it likes

    def watch(self) -> None:
        while True:
            self.peak = max(self.peak, self.held())
            time.sleep(0.01)


class Progress(L.Callback):
    """Prints each step's loss, then peak memory and speed."""

    def __init__(self, memory: MemoryWatch | None = None) -> None:
        self.memory = memory or MemoryWatch()
        self.rates: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_batch_end(
        self, trainer: L.Trainer, _: Any, outputs: Any, tokens: torch.Tensor, __: int
    ) -> None:
        loss, seconds = float(outputs["loss"]), time.perf_counter() - self.start
        self.rates.append(tokens.numel() / seconds)
        trainer.print(f"step {trainer.global_step}: loss {loss:.6f}, {seconds:.1f} s", flush=True)

    def on_train_end(self, trainer: L.Trainer, _: Any) -> None:
        note = (
            ""
            if torch.cuda.is_initialized()
            else f" ({self.memory.before >> 20} MiB of it before the model was built)"
        )
        trainer.print(
            f"peak memory {self.memory.peak >> 20} MiB{note}, {median(self.rates):.0f} tokens a second"
        )
