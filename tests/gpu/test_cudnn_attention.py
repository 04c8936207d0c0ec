"""Before PyTorch 2.14, cuDNN's attention backward goes on using the strides of its first gradient."""

import pytest
import torch
from support import KIB, MIB, needs_a_real_device, open_session
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from teraio_lightning.intercept import cudnn_attention
from teraio_lightning.torch_private import overriding_kernel

pytestmark = pytest.mark.small_budget
SHAPE = 1, 4, 64, 64


def gradients():
    """As Flux's single and double blocks give them, and as a sum and a mean over heads do."""
    values = torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda")
    wide = torch.full((1, 64, 5 * 256), torch.nan, dtype=torch.bfloat16, device="cuda")
    return [
        wide[..., :256].unflatten(-1, (4, 64)).transpose(1, 2).copy_(values),
        values.transpose(1, 2).contiguous().transpose(1, 2),
        values[:1, :1, :1, :1].expand(SHAPE),
        values[:, :1].expand(SHAPE),
    ]


@pytest.mark.parametrize("first", range(4))
def test_a_model_of_that_cache_reads_every_gradient_rightly(monkeypatch, first):
    def caching(_, gradient, query, key, value, output, *rest, **options):
        gradient = gradient if gradient.stride(-1) == 1 else torch.empty_like(output).copy_(gradient)
        strides = cache.setdefault(query.shape, gradient.stride())
        given.append(gradient.stride()[1:] == strides[1:])
        return (gradient.clone(),) * 3

    cache, given, name = {}, [], "_scaled_dot_product_cudnn_attention_backward"
    monkeypatch.setattr(cudnn_attention, "_first_strides", {})
    monkeypatch.setattr(cudnn_attention, "HAS_THE_BUG", True)
    with overriding_kernel(name, "CUDA", caching), open_session(memory_budget=2 * MIB, min_tensor_size=KIB):
        q, all_kinds = torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda"), gradients()
        for gradient in (all_kinds[first], *all_kinds):
            read, *_ = getattr(torch.ops.aten, name)(gradient, *[q] * 7, None, None, None, 64, 64, 0.0, False)
            assert torch.equal(read, gradient)
    assert given == [True] * 5


@needs_a_real_device
def test_cudnn_agrees_with_the_plain_formula_for_each_layout():
    torch.use_deterministic_algorithms(False)
    with open_session(memory_budget=64 * MIB):
        q = torch.randn(SHAPE, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for gradient in gradients():
            found = []
            for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH):
                with sdpa_kernel(backend):
                    found += torch.autograd.grad(F.scaled_dot_product_attention(q, q, q), q, gradient)
            assert (found[0] - found[1]).norm() < 0.05 * found[1].norm()
