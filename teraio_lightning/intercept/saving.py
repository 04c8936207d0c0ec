"""Lets a model be saved on the machine that could train it.

safetensors and `torch.distributed.checkpoint` copy all the tensors of a file into RAM, and hold them until it
is complete. A model that exceeds the card may exceed the RAM beside the host tier too. `torch.save` holds
one storage at a time, and needs no help.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from teraio_lightning.gate.library import is_watching
from teraio_lightning.memory.budget import slice_size
from teraio_lightning.patching import patched

_LENGTH = 8  # bytes, in which a safetensors file gives its header's length. The header is a multiple of that


@contextmanager
def saving_piecemeal() -> Iterator[None]:
    with patched("save_safetensors", _save_file), patched("write_dcp_item", _write_item):
        yield


def _save_file(
    original: Callable[..., Any], tensors: Any, filename: Any, metadata: Any = None, **more: Any
) -> Any:
    """Writes the same bytes as safetensors does. What it would refuse, or has room for, is left to it."""
    library = sys.modules["safetensors.torch"]
    if (
        more
        or not (is_watching() and isinstance(tensors, dict) and all(map(_is_plain, tensors.values())))
        or sum(tensor.nbytes for tensor in tensors.values() if tensor.is_cuda) <= slice_size()
        or any(len(names) > 1 for names in library._find_shared_tensors(tensors))
    ):
        return original(tensors, filename, metadata, **more)
    # For tensors without elements, the library gives their order, the names of their dtypes, and shapes.
    empty = {name: torch.empty(0, *t.shape, dtype=t.dtype, device="cpu") for name, t in tensors.items()}
    header, end = json.loads(library.save(empty, metadata)[_LENGTH:]), 0
    for name in (names := [name for name in header if name in tensors]):
        start, end = end, end + tensors[name].nbytes
        header[name] |= {"shape": header[name]["shape"][1:], "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _LENGTH)
    target = Path(
        os.fsdecode(filename)
    )  # which tensors may be mapping, so it is replaced and not overwritten
    partial = target.with_name(f".{target.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(len(text).to_bytes(_LENGTH, "little") + text)
            for tensor in filter(Tensor.numel, map(tensors.__getitem__, names)):
                file.write(
                    tensor.detach().cpu().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
                )
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return None


def _is_plain(tensor: object) -> bool:
    return (
        isinstance(tensor, Tensor)
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_meta)
    )


def _write_item(original: Callable[..., Any], transforms: Any, stream: Any, data: Any, *rest: Any) -> Any:
    """The writer keeps each tensor in case its format is safetensors. It has detached it from the user's."""
    result = original(transforms, stream, data, *rest)
    if type(data) is Tensor and rest[-1].name == "TORCH_SAVE":
        data.data = data.new_empty(0)
    return result
