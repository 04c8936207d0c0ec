"""One test for each thing that frontends/sharding/private.py takes for granted.

tests/gpu/test_two_ranks.py covers `use_the_training_stream`, and the checkpoint cases the last two functions.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._foreach_utils import _has_foreach_support

from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.tensor import ShardedTensor


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


def test_a_unit_shows_its_gathered_parameters_and_reduces_zeros_for_unused_ones(mesh):
    layer = nn.Linear(2, 2)
    layer.unused = nn.Parameter(torch.ones(2))
    fully_shard(layer, mesh=mesh)
    private.announce_collectives(layer, print)
    assert list(private.gathered_by_shard(layer).values()) == [None] * 3
    layer(torch.ones(2)).sum().backward()
    gathered = private.gathered_by_shard(layer)
    assert list(map(id, gathered)) == list(map(id, layer.parameters()))
    assert all(type(whole) is nn.Parameter for whole in gathered.values())
    assert private.local_of(layer.unused.grad).tolist() == [0, 0]


def test_the_root_can_be_chosen_before_any_forward(mesh):
    model = nn.Sequential(fully_shard(nn.Linear(2, 2), mesh=mesh))
    private.start_as_root(fully_shard(model, mesh=mesh))
    assert model(model[0](torch.ones(2))).shape == (2,)  # which raises once the layer has become a root


def test_parameters_keep_their_hooks_and_attributes(mesh):
    layer = nn.Linear(2, 2)
    layer.weight.rate, accumulated = 0.5, []
    layer.weight.register_hook(abs)
    layer.weight.register_post_accumulate_grad_hook(accumulated.append)
    with private.keeping_hooks(layer):
        fully_shard(layer, mesh=mesh).to("cpu")
    layer(torch.ones(2)).sum().backward()
    assert (
        layer.weight.rate == 0.5 and private.gradient_hooks(layer.weight) == [abs] and len(accumulated) == 1
    )


def test_sharded_tensors_get_foreach_kernels(mesh):
    weight = fully_shard(nn.Linear(2, 2), mesh=mesh).weight
    weight.__class__ = ShardedTensor
    assert ShardedTensor in _foreach_supported_types and _has_foreach_support([weight], weight.device)


def test_a_broadcast_of_buffers_leaves_graphs_valid(mesh):
    buffer, weight = torch.ones(2, 3).T, torch.ones(3, 2, requires_grad=True)
    loss = (buffer * weight).sum()
    private.broadcast_coalesced([buffer], mesh.get_group())
    loss.backward()
    assert weight.grad.equal(buffer)


def test_the_names_that_ddp_ignores():
    layer = nn.Linear(2, 2)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert private.names_that_ddp_ignores(layer) == {"bias"}


def test_the_backward_pass_of_a_unit_can_be_driven_from_outside(mesh):
    layer = fully_shard(nn.Linear(2, 2), mesh=mesh, reshard_after_forward=True)
    private.leave_the_graph_alone(layer)
    start, x = private.next_node_number(), torch.ones(1, 2, requires_grad=True)
    output = layer(x)
    assert start <= private.number_of(output.grad_fn) < private.next_node_number()
    assert output.grad_fn.next_functions[1][0].variable is x and not output._backward_hooks
    seen = []
    output.register_hook(lambda _: private.pre_backward(layer))
    x.register_post_accumulate_grad_hook(lambda _: seen.append(type(layer.weight)))
    output.sum().backward()
    private.post_backward(layer)  # which has nothing left to do
    assert seen == [nn.Parameter] and private.local_of(layer.weight.grad).tolist() == [[1, 1], [1, 1]]


def test_a_gather_in_inference_mode_and_a_replaced_parameter(mesh):
    layer = fully_shard(nn.Linear(2, 2), mesh=mesh)
    private.gather_outside_inference_mode(layer)
    with torch.inference_mode():
        layer(torch.ones(2))
    assert not any(whole.is_inference() for whole in private.gathered_by_shard(layer).values())
    assert private.replaced_parameter(layer) is None
    layer.bias = nn.Parameter(torch.ones(2))
    assert private.replaced_parameter(layer) == "bias"
