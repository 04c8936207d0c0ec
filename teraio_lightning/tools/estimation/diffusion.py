"""Builds Diffusers' denoisers from their configs, and makes inputs of the right shapes for them."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from math import isqrt
from typing import Any

import torch

from teraio_lightning.tools.estimation.depth import refuse_absurd_depth

_TEXT = 512  # tokens of the prompt
_FRAME = 32  # patches along each side of a video's frame

Inputs = dict[str, Any]


def _flux(config: Any, rows: int, patches: int) -> Inputs:
    return {
        "hidden_states": (rows, patches, config.in_channels),
        "encoder_hidden_states": (rows, _TEXT, config.joint_attention_dim),
        "pooled_projections": (rows, config.pooled_projection_dim),
        "img_ids": (patches, 3),
        "txt_ids": (_TEXT, 3),
    } | ({"guidance": (rows,)} if config.guidance_embeds else {})


def _stable_diffusion_3(config: Any, rows: int, patches: int) -> Inputs:
    return {
        "hidden_states": (rows, config.in_channels, *[isqrt(patches) * config.patch_size] * 2),
        "encoder_hidden_states": (rows, _TEXT, config.joint_attention_dim),
        "pooled_projections": (rows, config.pooled_projection_dim),
    }


def _wan(config: Any, rows: int, patches: int) -> Inputs:
    counts = max(patches // _FRAME**2, 1), _FRAME, _FRAME
    sides = (count * size for count, size in zip(counts, config.patch_size, strict=True))
    return {
        "hidden_states": (rows, config.in_channels, *sides),
        "encoder_hidden_states": (rows, _TEXT, config.text_dim),
    }


# The shapes of the arguments of each class's forward.
_SHAPES: dict[str, Callable[[Any, int, int], Inputs]] = {
    "FluxTransformer2DModel": _flux,
    "SD3Transformer2DModel": _stable_diffusion_3,
    "WanTransformer3DModel": _wan,
}


def build(source: Any, dtype: torch.dtype) -> Any:
    """None if `source` is not from Diffusers. For a pipeline, this is its transformer."""
    if (config := _config_of(source)) is None:
        return None
    if (name := config["_class_name"]) not in _SHAPES:
        raise ValueError(f"The inputs of a {name} are not known, only those of {', '.join(_SHAPES)}.")
    refuse_absurd_depth(config)
    kind = getattr(importlib.import_module("diffusers"), name)
    return torch.nn.Module.to(kind.from_config(config), dtype)


def loss(net: Any, tokens: torch.Tensor) -> torch.Tensor:
    """`tokens` has a row for each image or video, and a column for each of its patches."""
    shapes = _SHAPES[type(net).__name__](net.config, *tokens.shape) | {"timestep": (len(tokens),)}
    inputs = {name: torch.zeros(shape, dtype=net.dtype) for name, shape in shapes.items()}
    prediction: torch.Tensor = net(**inputs).sample
    return prediction.float().square().mean()


def _config_of(source: Any) -> Any:
    if not isinstance(source, (str, os.PathLike)):
        return source if isinstance(source, dict) and "_class_name" in source else None
    path = os.path.expanduser(source)
    for name in ("config.json", "transformer/config.json"):
        with suppress(OSError, ValueError):  # then Transformers tries it, and says what is wrong
            file = os.path.join(path, name) if os.path.isdir(path) else path
            if not os.path.exists(path):
                file = importlib.import_module("huggingface_hub").hf_hub_download(path, name)
            with open(file) as text:
                config = json.load(text)
            return config if "_class_name" in config else None
    return None
