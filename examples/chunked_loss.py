"""Fully fine-tunes an 8B model on one 24 GB card, with 64 GB of RAM and one SSD. See docs/sizing.md."""

import argparse
from pathlib import Path

import lightning as L
import torch
from language_model import QUIET, CausalLM, Progress, Text
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from teraio_lightning import TeraIOStrategy


def chunked_loss(
    hidden: torch.Tensor, head: torch.nn.Module, labels: torch.Tensor, chunk: int = 2048
) -> torch.Tensor:
    """Cross entropy that holds the logits of `chunk` tokens at a time. Labels of -100 are ignored."""

    def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(head(hidden).float(), labels, reduction="sum")

    parts = zip(hidden.flatten(0, -2).split(chunk), labels.flatten().split(chunk), strict=True)
    return sum(checkpoint(summed, *part, use_reentrant=False) for part in parts) / (labels != -100).sum()


class ChunkedLM(CausalLM):
    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> torch.Tensor:
        hidden = self.net.base_model(input_ids=tokens, use_cache=False).last_hidden_state
        return chunked_loss(
            hidden, self.net.get_output_embeddings(), F.pad(tokens[:, 1:], (0, 1), value=-100)
        )

    def configure_gradient_clipping(self, *_: object, **__: object) -> None:
        # Lightning's own clipping refuses a fused optimizer under autocast.
        torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: the Python language reference")
    parser.add_argument("--model", default="meta-llama/Meta-Llama-3-8B")
    parser.add_argument("--host-memory", default="48GB")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--accumulate", type=int, default=32)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    trainer = L.Trainer(
        strategy=TeraIOStrategy(host_memory=options.host_memory),
        devices=1,
        precision="bf16-mixed",
        accumulate_grad_batches=options.accumulate,
        max_steps=options.steps,
        callbacks=[Progress()],
        **QUIET,
    )
    data = Text(options.text, options.model, options.batch_size, options.length)
    trainer.fit(ChunkedLM(options.model, learning_rate=1e-5), data)
