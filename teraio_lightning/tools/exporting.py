"""Turns a checkpoint into an ordinary file or a Hugging Face folder, without holding the model in RAM."""

from __future__ import annotations

import copy
import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from teraio_lightning.errors import ConfigError
from teraio_lightning.frontends.checkpoints import StreamingCheckpointIO, mapped_empty
from teraio_lightning.frontends.sharding import layout, loading

_HUGGING_FACE_SHARD = "2GB"


def export(
    checkpoint: str | Path,
    destination: str | Path,
    *,
    model: torch.nn.Module | str | Path | None = None,
    attribute: str | None = None,
    weights_only: bool = True,
) -> None:
    """Writes a checkpoint as one ordinary file or, given `model`, as a folder for `from_pretrained`.

    It needs no GPU, and disk space for twice the result. In a distributed job only rank 0 does anything.

    Args:
        checkpoint: A checkpoint of any strategy, sharded or not.
        destination: The local file or folder to write.
        model: The Transformers model, or the hub name or directory that it came from. Only its class and
            configuration are used.
        attribute: Where the LightningModule keeps that model, such as "student". Needed only if it has
            several that match.
        weights_only: As in `torch.load`. False runs any code in the checkpoint.
    """
    if dist.is_initialized() and dist.get_rank():
        return
    if "://" in str(destination):
        raise ConfigError(f"{destination} is a URL. Export to a local path, and upload the result.")
    target = Path(destination).expanduser()
    if target.is_dir() if model is None else target.is_file():
        raise ConfigError(f"{target} is a {'directory' if model is None else 'file'}. Choose another name.")
    empty = None if model is None else _without_weights(model)
    try:
        contents = _read(checkpoint, target.parent, weights_only, everything=empty is None)
    except FileNotFoundError:
        raise ConfigError(f"There is no checkpoint at {checkpoint}.") from None
    except pickle.UnpicklingError as error:
        raise ConfigError(
            f"{checkpoint} is no checkpoint, or holds objects whose loading runs code. If you trust it, pass "
            "weights_only=False or --no-weights-only."
        ) from error
    if empty is None:
        StreamingCheckpointIO().save_checkpoint(contents, target)
        return
    saved = contents.get("state_dict", {})
    weights = _weights_of(empty, {layout.canonical(name): value for name, value in saved.items()}, attribute)
    empty.load_state_dict(weights, assign=True)
    empty.save_pretrained(target, max_shard_size=_HUGGING_FACE_SHARD)


def _read(checkpoint: str | Path, scratch: Path, weights_only: bool, *, everything: bool) -> dict[str, Any]:
    if not loading.is_directory(checkpoint):
        return StreamingCheckpointIO().load_checkpoint(checkpoint, weights_only=weights_only)
    return loading.load_directory(
        checkpoint,
        lambda _, saved: mapped_empty(saved.shape, saved.dtype, scratch),
        weights_only,
        lambda entry: everything or entry == "state_dict",
    )


def _without_weights(model: torch.nn.Module | str | Path) -> Any:
    try:
        import transformers
    except ImportError:
        raise ConfigError("A Hugging Face folder needs transformers: pip install transformers") from None
    if isinstance(model, transformers.PreTrainedModel):
        kind, config = type(model), copy.deepcopy(model.config)
        generation = getattr(model, "generation_config", None)
    elif isinstance(model, (str, Path)):
        try:
            config = transformers.AutoConfig.from_pretrained(model)
            kind = getattr(transformers, (config.architectures or [""])[0])
        except (OSError, ValueError, AttributeError) as error:
            raise ConfigError(
                f"{model} has no config.json that names a Transformers class: {error}"
            ) from None
        try:
            generation = transformers.GenerationConfig.from_pretrained(model)
        except OSError:
            generation = None
    else:
        raise ConfigError(
            f"model is a {type(model).__name__}, not a Transformers model. For PEFT adapters, call the "
            "model's own save_pretrained."
        )
    with torch.device("meta"):
        empty = kind(config)
    if generation:
        empty.generation_config = generation
    return empty


def _weights_of(model: torch.nn.Module, saved: dict[str, Any], attribute: str | None) -> dict[str, Any]:
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    first = next(iter(shapes))
    prefixes = [f"{attribute}."] if attribute else [n.removesuffix(first) for n in saved if n.endswith(first)]
    matches = [
        prefix
        for prefix in prefixes
        if all(getattr(saved.get(prefix + name), "shape", None) == shape for name, shape in shapes.items())
    ]
    if not matches:
        raise ConfigError(
            f"The checkpoint does not hold every weight of this {type(model).__name__}"
            f"{f' under {attribute}' if attribute else ''}. Name the model that was trained."
        )
    if len(matches) > 1:
        choices = ", ".join(prefix.removesuffix(".") for prefix in matches)
        raise ConfigError(f"The checkpoint holds several such models. Set attribute to one of: {choices}.")
    return {name: saved[matches[0] + name] for name in shapes}
