"""A config of Transformers or Diffusers as a LightningModule without weights."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any, NamedTuple

import torch
import yaml
from lightning.pytorch import LightningModule
from torch.utils.checkpoint import checkpoint

from teraio_lightning.errors import ConfigError
from teraio_lightning.tools.estimation import diffusion
from teraio_lightning.tools.estimation.depth import refuse_absurd_depth

_SHIPPED = files("teraio_lightning.configs") / "teraio" / "model"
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
    gradient_checkpointing: bool = False
    load_in_4bit: bool = False


class Stepped(LightningModule):
    """Any module, with a function that gives its loss for a batch, and an optimizer."""

    def __init__(self, net: Any, step: Callable[[Any, Any], Any], optimizer: str = "adamw") -> None:
        super().__init__()
        self.net, self._step, self._optimizer = net, step, optimizer

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        return self._step(self.net, batch)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
    ) -> None:
        """Lightning's own refuses a fused optimizer under autocast, although bf16 has nothing to unscale."""
        if gradient_clip_val:
            torch.nn.utils.clip_grad_norm_(self.parameters(), gradient_clip_val)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return OPTIMIZERS[self._optimizer](trained)


def from_config(source: Any, setup: Setup = Setup(), *, half: bool = False) -> Stepped:  # noqa: B008
    """`source` is a config, the name of a shipped one, a file, a directory or a hub name.

    The model is on the meta device, and its batch is a tensor of tokens. With `half`, LoRA's base is in bf16.
    """
    dtype = torch.bfloat16 if half and setup.lora_rank else torch.float32
    try:
        with torch.device("meta"):
            denoiser = diffusion.build(source, dtype) if source not in shipped_models() else None
            net = denoiser or _language_model(source, dtype)
    except ImportError as error:
        raise ConfigError(f"Estimating from this config needs `pip install {error.name}`.") from None
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot build a model from that config: {str(error).splitlines()[0]} Give a run's plan file, a "
            f"config.json, a model's directory or hub name, or one of {', '.join(shipped_models())}."
        ) from None
    if setup.gradient_checkpointing:
        net.enable_gradient_checkpointing() if denoiser else net.gradient_checkpointing_enable(
            {"use_reentrant": False}
        )
    if setup.lora_rank:
        net.requires_grad_(False)
        for parent in list((denoiser or net.base_model).modules()):
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, name, _Lora(child, setup.lora_rank, packed=setup.load_in_4bit))
    step = diffusion.loss if denoiser else chunked_loss if setup.chunked_loss else _whole_loss
    return Stepped(net.train(), step, setup.optimizer)


def _language_model(source: Any, dtype: torch.dtype) -> Any:
    """A model for text and images is built whole, and sees only text."""
    transformers: Any = importlib.import_module("transformers")
    if source in shipped_models():
        values = yaml.safe_load((_SHIPPED / f"{source}.yaml").read_text())
        source = transformers.AutoConfig.for_model(**values)
    elif isinstance(source, (str, os.PathLike)):
        # Making the config already takes time and memory for each layer.
        refuse_absurd_depth(transformers.PreTrainedConfig.get_config_dict(os.path.expanduser(source))[0])
        source = transformers.AutoConfig.from_pretrained(os.path.expanduser(source))
    refuse_absurd_depth(source.to_dict())
    sees = type(source) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return kind.from_config(source, dtype=dtype)


def _whole_loss(net: Any, tokens: torch.Tensor) -> Any:
    return net(input_ids=tokens, labels=tokens, use_cache=False).loss


def chunked_loss(net: Any, tokens: torch.Tensor) -> Any:
    """Costs what the manual's recipe does. Its labels are not shifted."""

    def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = net.get_output_embeddings()(hidden)
        return torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")

    hidden = net.base_model(input_ids=tokens, use_cache=False).last_hidden_state.flatten(0, 1)
    parts = zip(hidden.split(_LOSS_CHUNK), tokens.flatten().split(_LOSS_CHUNK), strict=True)
    return sum(checkpoint(summed, *part, use_reentrant=False) for part in parts) / len(hidden)


class _Lora(torch.nn.Module):
    """Owns a frozen linear layer, in 4 bits if it is `packed`, and two small ones that train beside it."""

    def __init__(self, base: torch.nn.Linear, rank: int, *, packed: bool) -> None:
        super().__init__()
        self.base = _Packed(base) if packed else base
        self.down = torch.nn.Linear(base.in_features, rank, bias=False, device="meta")
        self.up = torch.nn.Linear(rank, base.out_features, bias=False, device="meta")

    def forward(self, hidden: torch.Tensor) -> Any:
        result = self.base(hidden)
        return result + self.up(self.down(hidden.to(self.down.weight.dtype))).to(result.dtype)


class _Packed(torch.nn.Module):
    """Costs what bitsandbytes' 4-bit layer does, which unpacks its weight for each of the two passes."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        bytes = torch.empty(layer.out_features, layer.in_features // 2, 1, dtype=torch.uint8, device="meta")
        self.weight = torch.nn.Parameter(bytes, requires_grad=False)

    def forward(self, hidden: torch.Tensor) -> Any:
        return _PackedProduct.apply(hidden.bfloat16(), self.weight).to(hidden.dtype)  # type: ignore[no-untyped-call]


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
        context.packed = packed
        return hidden @ packed.expand(-1, -1, 2).bfloat16().flatten(1).T

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return gradient @ context.packed.expand(-1, -1, 2).bfloat16().flatten(1), None
