"""A Hugging Face config as a LightningModule without weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from omegaconf import OmegaConf
from torch.utils.checkpoint import checkpoint

from teraio_lightning.errors import ConfigError

_SHIPPED = files("teraio_lightning") / "configs" / "teraio" / "model"
_LOSS_CHUNK = 2048  # tokens

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adamw": partial(torch.optim.AdamW, fused=True),
    "adamw-8bit": partial(torch.optim.AdamW, fused=True),  # whose state then shrinks in the trace
    "adafactor": torch.optim.Adafactor,
    "sgd": partial(torch.optim.SGD, momentum=0.9, fused=True),
}


def shipped_models() -> list[str]:
    return sorted(
        path.name.removesuffix(".yaml") for path in _SHIPPED.iterdir() if path.name.endswith(".yaml")
    )


class Setup(NamedTuple):
    """How the model is trained."""

    optimizer: str = "adamw"
    lora_rank: int = 0
    chunked_loss: bool = False


class CausalLM(LightningModule):
    """A Hugging Face model on the meta device, with a loss and an optimizer."""

    def __init__(self, source: Any, setup: Setup = Setup(), *, half: bool = False) -> None:  # noqa: B008
        """`source` is a config, the name of a shipped one, or whatever `AutoConfig` can load.

        With `half`, LoRA's frozen base is in bf16.
        """
        super().__init__()
        self._setup = setup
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
            dtype = torch.bfloat16 if half and setup.lora_rank else torch.float32
            with torch.device("meta"):
                self.net = AutoModelForCausalLM.from_config(source, dtype=dtype)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise ConfigError(
                f"Cannot build a causal language model from that config: {str(error).splitlines()[0]} Give a "
                f"config.json, a model's directory or hub name, or one of {', '.join(shipped_models())}."
            ) from None
        if setup.lora_rank:
            self.net.requires_grad_(False)
            for parent in list(self.net.base_model.modules()):
                for name, child in parent.named_children():
                    if isinstance(child, torch.nn.Linear):
                        setattr(parent, name, _Lora(child, setup.lora_rank))

    def training_step(self, tokens: torch.Tensor, batch_idx: int) -> Any:
        if self._setup.chunked_loss:
            return chunked_loss(self.net, tokens)
        return self.net(input_ids=tokens, labels=tokens, use_cache=False).loss

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Lightning's own refuses a fused optimizer under autocast, although bf16 has nothing to unscale."""
        if gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return OPTIMIZERS[self._setup.optimizer](trained)


def chunked_loss(net: Any, tokens: torch.Tensor) -> Any:
    """Costs what the manual's recipe does. Its labels are not shifted."""

    def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = net.get_output_embeddings()(hidden)
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")

    hidden = net.base_model(input_ids=tokens, use_cache=False).last_hidden_state.flatten(0, 1)
    parts = zip(hidden.split(_LOSS_CHUNK), tokens.flatten().split(_LOSS_CHUNK), strict=True)
    return sum(checkpoint(summed, *part, use_reentrant=False) for part in parts) / len(hidden)


class _Lora(torch.nn.Module):
    """Owns a frozen linear layer, and the two small ones that are trained beside it."""

    def __init__(self, base: torch.nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False, device="meta")
        self.up = torch.nn.Linear(rank, base.out_features, bias=False, device="meta")

    def forward(self, hidden: torch.Tensor) -> Any:
        return self.base(hidden) + self.up(self.down(hidden))
