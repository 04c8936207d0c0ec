"""Loops that call no `backward`, or no `step` of their own, get a plan too."""

import pytest
import torch
from support import ACCELERATOR, TIGHT, Net, batches, compare_loop, loss_of

from teraio_lightning import offload

pytestmark = pytest.mark.any_device


def test_optimizers_stepped_in_backward_hooks():
    def loop(_):
        net = Net(depth=2).to(ACCELERATOR)
        optimizers = {weight: torch.optim.AdamW([weight]) for weight in net.parameters()}

        def update(weight):
            optimizers[weight].step()
            weight.grad = None

        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(update)
        for tokens in batches(5):
            loss_of(net(tokens.to(ACCELERATOR)), tokens.to(ACCELERATOR)).backward()
        return net.state_dict()

    stats, _ = compare_loop(loop)
    assert stats.steps == 5 and stats.planned


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_gradients_from_torch_func(with_optimizer):
    def loop(_):
        net = Net(depth=2).to(ACCELERATOR)
        weights, optimizer = dict(net.named_parameters()), torch.optim.AdamW(net.parameters())
        gradient = torch.func.grad(
            lambda w, tokens: loss_of(torch.func.functional_call(net, w, tokens), tokens)
        )
        for tokens in batches(5 if with_optimizer else 13):
            gradients = gradient({name: w.detach() for name, w in weights.items()}, tokens.to(ACCELERATOR))
            if with_optimizer:
                for name, weight in weights.items():
                    weight.grad = gradients[name]
                optimizer.step()
            else:
                weights = {name: w.detach() - 0.1 * gradients[name] for name, w in weights.items()}
        return weights

    stats, _ = compare_loop(loop)
    assert stats.steps == 5 and stats.planned


def test_the_summary_counts_generation_between_steps(capsys):
    net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8))).to(ACCELERATOR)
    optimizer, x = torch.optim.SGD(net.parameters()), torch.ones(256, device=ACCELERATOR)
    with offload(offload_dirs="ssd", **TIGHT):
        for _ in range(6):
            with torch.no_grad():
                for _ in range(4):
                    net(x)
            net(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert "s with the generation, evaluation and data loading" in capsys.readouterr().err
