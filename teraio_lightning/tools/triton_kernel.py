"""The Triton kernel that `teraio doctor` trains with. It reaches its tensors without an operator."""

from typing import Any

import torch
import triton
import triton.language as tl

_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def _halve(source, target, count, block: tl.constexpr):  # type: ignore[no-untyped-def]
    places = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + places, tl.load(source + places, mask=places < count) / 2, mask=places < count)


class _Halve(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(x := x.contiguous())
        _halve[(triton.cdiv(x.numel(), _BLOCK),)](x, result, x.numel(), block=_BLOCK)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _Halve.forward(context, gradient)


halve = _Halve.apply
