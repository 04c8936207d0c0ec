"""What an operator calls inside sees the dispatcher as it would without teraio."""

import pytest
import torch
from support import ACCELERATOR, VOCAB, WIDTH, Model, assert_same_bits, batches, compare, open_session
from torch import nn

pytestmark = pytest.mark.any_device


def same_as_stock(work):
    def seeded():
        torch.manual_seed(0)
        return work()

    stock = seeded()
    with open_session(memory_budget="64MiB"):
        assert_same_bits(seeded(), stock)
    return stock


def matrix(dtype=torch.float32):
    return torch.randn(32, 32, dtype=dtype).to(ACCELERATOR)


@torch.library.custom_op("teraio_tests::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("teraio_tests::with_views", mutates_args=())
def with_views(x: torch.Tensor) -> torch.Tensor:
    return x.conj() * x + x.conj().imag.exp() + torch._efficientzerotensor(1, device=x.device)


@torch.library.custom_op("teraio_tests::with_vmap", mutates_args=())
def with_vmap(x: torch.Tensor) -> torch.Tensor:
    return torch.func.vmap(torch.dot)(x, x)


@pytest.mark.parametrize("inference", [False, True])
def test_autocast_reaches_inside_an_operator(inference):
    def work():
        with torch.autocast(ACCELERATOR, torch.bfloat16), torch.inference_mode(inference):
            return square(matrix()), torch.einsum("ij,jk", matrix().bfloat16(), matrix())

    assert [result.dtype for result in same_as_stock(work)] == [torch.bfloat16] * 2


def test_autocast_stays_off_where_its_own_kernel_turned_it_off():
    def work():
        with torch.autocast(ACCELERATOR, torch.bfloat16):
            return torch.cdist(matrix(), matrix())  # which ends in a matrix product

    assert same_as_stock(work).dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float32], ids=str)
def test_conjugate_and_negative_views(dtype):
    def compute():
        x = matrix(dtype)
        views = [x.conj(), x.mH, x._neg_view(), x.conj()._neg_view().t()]
        return [
            (
                a @ b,
                torch.addmm(b, a, b),
                a[None] @ b[None],
                a.to(torch.complex128),
                a.sum(0),
                a.mean(),
                a[0, 0].item(),
            )
            for a in views
            for b in views
        ]

    same_as_stock(compute)


def test_conjugate_negative_and_zero_tensors_inside_an_operator():
    same_as_stock(lambda: with_views(matrix(torch.complex64)))


def test_torch_func_inside_an_operator():
    assert same_as_stock(lambda: with_vmap(matrix())).shape == (32,)


def test_the_dispatcher_is_pytorchs_again_afterwards():
    def registered():
        return [torch._C._dispatch_dump(f"aten::{name}") for name in ("mm", "empty.memory_format")]

    before = registered()
    with open_session(memory_budget="64MiB"):
        assert registered() != before
    assert registered() == before


@pytest.mark.cpu_only  # the stand-in GPU has no recurrent kernels
def test_layers_in_mixed_precision():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gru = nn.Embedding(VOCAB, WIDTH), nn.GRU(WIDTH, WIDTH, 3, batch_first=True)
            self.cell, self.bilinear = nn.LSTMCell(WIDTH, WIDTH), nn.Bilinear(WIDTH, 8, 8)
            self.head = nn.Parameter(torch.randn(8, VOCAB))

        def forward(self, tokens):
            x, _ = self.gru(self.embed(tokens))
            x = self.cell(x.flatten(0, 1))[0].view(x.shape).float()
            return torch.tensordot(self.bilinear(x, x[..., :8]).float(), self.head, 1)

    def scenario(side):
        model, data = Model(Layers()), batches(3, length=6)
        return side.fit(model, data, precision="bf16-mixed"), side.trainer(precision="bf16-mixed").predict(
            model, data
        )

    compare(scenario, memory_budget=768 << 10)
