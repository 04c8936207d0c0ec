"""A Hugging Face config as a LightningModule without weights."""

from __future__ import annotations

import os
from importlib.resources import files
from typing import Any

import torch
from lightning.pytorch import LightningModule
from omegaconf import OmegaConf

from teraio_lightning.errors import ConfigError

_SHIPPED = files("teraio_lightning") / "configs" / "teraio" / "model"


def shipped_models() -> list[str]:
    return sorted(
        path.name.removesuffix(".yaml") for path in _SHIPPED.iterdir() if path.name.endswith(".yaml")
    )


class CausalLM(LightningModule):
    """A Hugging Face model on the meta device, trained with fused AdamW."""

    def __init__(self, source: Any) -> None:
        """`source` is a config, the name of a shipped one, or whatever `AutoConfig` can load."""
        super().__init__()
        try:
            from transformers import AutoConfig, AutoModelForCausalLM
        except ImportError:
            raise ConfigError(
                "Estimating from a Hugging Face config needs `pip install transformers`."
            ) from None
        try:
            if source in shipped_models():
                values: Any = OmegaConf.to_container(
                    OmegaConf.create((_SHIPPED / f"{source}.yaml").read_text())
                )
                source = AutoConfig.for_model(**values)
            elif isinstance(source, (str, os.PathLike)):
                source = AutoConfig.from_pretrained(os.path.expanduser(source))
            with torch.device("meta"):
                self.net = AutoModelForCausalLM.from_config(source, dtype=torch.float32)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot build a causal language model from that config: {str(error).splitlines()[0]} Give a "
                f"config.json, a model's directory or hub name, or one of {', '.join(shipped_models())}."
            ) from None

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> Any:
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Lightning's own refuses a fused optimizer under autocast, although bf16 has nothing to unscale."""
        if gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), fused=True)
