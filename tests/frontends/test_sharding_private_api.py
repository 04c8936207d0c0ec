"""One test for each thing that strategy/sharding/private.py takes for granted."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim.optimizer import _default_to_fused_or_foreach, _foreach_supported_types
from torch.utils.checkpoint import checkpoint

from teraio_lightning.frontends.sharding import private
from teraio_lightning.frontends.sharding.tensor import ShardedTensor


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield DeviceMesh.from_group(dist.group.WORLD, "cpu")
    dist.destroy_process_group()


def test_every_collective_is_announced(mesh, monkeypatch):
    for name, value in list(vars(dist.ProcessGroup).items()):
        if name.lstrip("_").startswith(private._COLLECTIVES) and not name.startswith("__"):
            monkeypatch.setattr(dist.ProcessGroup, name, value)  # to be restored
    monkeypatch.setattr(DTensor, "redistribute", DTensor.redistribute)
    private.before_collectives((sizes := []).append)
    x, y = torch.ones(2), torch.empty(2)
    for collective in (
        dist.barrier,
        lambda: dist.all_reduce(x),
        lambda: dist.reduce(x, 0),
        lambda: dist.broadcast(x, 0),
        lambda: dist.all_gather([y], x),
        lambda: dist.gather(x, [y]),
        lambda: dist.scatter(y, [x]),
        lambda: dist.all_to_all_single(y, x),
        lambda: private.all_gather_single(y, x),
        lambda: private.reduce_scatter_single(y, x),
        DTensor.from_local(x, mesh, [Shard(0)]).full_tensor,
    ):
        sizes.clear()
        collective()
        assert sizes == [1]


def test_a_dtensor_subclass_can_be_built_and_given_other_data(mesh):
    class Subclass(DTensor):
        pass

    first, second = torch.ones(2, 3), torch.tensor(5.0, dtype=torch.float64)
    tensor = private.wrap_local(Subclass, first, mesh, Shard(0), first.shape)
    private.mark_as_parameter(tensor)
    tensor.mul_(2)
    assert isinstance(tensor, nn.Parameter) and private.local_of(tensor) is first and first.sum() == 12
    private.set_data(tensor, private.wrap_local(Subclass, second, mesh, Replicate(), second.shape))
    assert (tensor.shape, tensor.dtype, (tensor + 1).full_tensor().item()) == ((), torch.float64, 6)


def test_broadcast_leaves_a_graph_valid(mesh):
    buffer = torch.ones(3, 2).T
    loss = (nn.Parameter(torch.ones(3)) * buffer).sum()
    version = private.version_of(buffer)
    private.broadcast_coalesced([buffer], mesh.get_group())
    loss.backward()
    assert private.version_of(buffer.add_(1)) == version + 1


def test_tables_of_modules_and_tensors():
    layer = nn.Linear(1, 1)
    private.own_parameters(layer)["weight"] = plain = torch.ones(1, 1)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert layer.weight is plain and private.names_that_ddp_ignores(layer) == {"bias"}
    assert not private.gradient_hooks(layer.bias) and not private.has_accumulation_hooks(layer.bias)
    layer.bias.register_hook(abs)
    layer.bias.register_post_accumulate_grad_hook(print)
    assert private.gradient_hooks(layer.bias) == [abs] and private.has_accumulation_hooks(layer.bias)


def test_optimizers_choose_foreach_by_a_list_of_types():
    private.allow_foreach(ShardedTensor)
    assert ShardedTensor in _foreach_supported_types
    assert "_foreach_supported_types" in str(_names_in(_default_to_fused_or_foreach.__code__))


def _names_in(code):
    return code.co_names, [_names_in(inner) for inner in code.co_consts if hasattr(inner, "co_names")]


def test_what_autograd_is_doing():
    seen = []

    def note(x):
        seen.append((private.in_backward(), private.may_hook_saved_tensors()))
        with private.outside_autograd():
            assert not torch._C._are_functorch_transforms_active()
        return x.sin()

    x = torch.ones((), requires_grad=True)
    note(x)
    torch.func.grad(note)(x)
    checkpoint(note, x, use_reentrant=False).backward()
    assert seen == [(False, True), (False, False), (False, False), (True, False)]


def test_tensors_made_outside_autograd_are_ordinary():
    with torch.inference_mode(), torch.autocast("cpu"), private.outside_autograd():
        product = torch.ones(2, 2) @ nn.Parameter(torch.ones(2, 2))
    assert (product.is_inference(), product.requires_grad, product.dtype) == (False, False, torch.float32)
    assert private.has_plain_storage(product) and not private.has_plain_storage(product.to_sparse())


def test_overrides_and_the_compiler_can_be_skipped():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError

    with private.without_overrides():
        assert torch.ones(2).as_subclass(Refusing).sum() == 2
    skipped = private.not_compiled(lambda: torch.compiler.is_compiling())
    assert torch.compile(lambda x: x + skipped(), backend="eager")(torch.zeros(())) == 0
