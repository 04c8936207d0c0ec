"""Shards a model over two devices, and offloads what is idle on each."""

import lightning as L
from language_model import QUIET, CausalLM, Progress, Text

from teraio_lightning import TeraIOFSDPStrategy

if __name__ == "__main__":
    L.seed_everything(0)
    # Sized for a CPU. On a GPU, leave both options out, or pass strategy="teraio_fsdp".
    strategy = TeraIOFSDPStrategy(memory_budget="40MiB", min_tensor_size="64KiB")
    trainer = L.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_steps=3, callbacks=[Progress()], **QUIET
    )
    trainer.fit(CausalLM(), Text(length=64))
