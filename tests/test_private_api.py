"""Each of these fails when a private API that teraio relies on changes."""

import functools
import importlib.util
import inspect
import pickle
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from support import QUIET
from torch.testing._internal.two_tensor import TwoTensor

from teraio_lightning import ConfigError, offload
from teraio_lightning import torch_private as private
from teraio_lightning.patching import PATCHES, PERMANENT, patched
from teraio_lightning.runtime.operators import Operator


def test_storages():
    tensor = torch.ones(4)
    storage = private.storage_of(tensor)
    view = tensor[1:]
    assert storage is private.storage_of(view) and private.tensor_count(storage) == 2
    assert private.storage_at(view.data_ptr(), tensor.device, 4).tolist() == storage[4:8].tolist()
    assert private.address_of(storage) == tensor.data_ptr() and private.base_of(view) is tensor
    weak = torch.multiprocessing.reductions.StorageWeakRef(storage)
    assert weak.cdata == private.impl_of(storage) and private.storage_if_alive(weak.cdata) is storage
    del tensor, view, storage
    assert private.storage_if_alive(weak.cdata) is None


def test_allocating_and_pickling_storages(monkeypatch):
    assert private.new_storage(7, torch.device("cpu")).nbytes() == 7
    monkeypatch.setattr(private.Storage, "_write_file", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pickle.dumps(torch.ones(1))


def test_tensors():
    sparse, dense = torch.eye(3).to_sparse(), torch.ones(1)
    assert not private.is_held_by_cpp(dense)
    _exported = torch.from_dlpack(dense)
    assert private.is_held_by_cpp(dense) or private.tensor_count(private.storage_of(dense)) == 2
    assert [part.shape for part in private.parts_of(sparse)] == [(2, 3), (3,)]
    conjugate = torch.arange(6.0).cfloat().mul(1j).view(2, 3).conj()[:, 1:]
    assert torch.equal(private.tensor_on(private.storage_of(conjugate), conjugate), conjugate)
    wrapper = TwoTensor(torch.ones(2), torch.ones(2))
    assert private.is_wrapper(wrapper) and not private.is_wrapper(wrapper.a)
    assert private.wrapper_like(wrapper, torch.device("meta")).is_meta
    with private.FakeTensorMode():
        assert private.is_faking()
    assert not private.is_faking()


def test_operators():
    mm, x = torch.ops.aten.mm.default, torch.ones(2, 2)
    assert private.schema_of(mm).name == "aten::mm" and private.kernel_of(mm)(x, x).sum() == 8
    assert private.flops_of(mm, (x, x), {}, x) == 16


def test_cudnns_dropout_state_counts_as_written():
    assert (
        len(private.schema_named("aten::_cudnn_rnn").arguments) - 1
        in Operator.named("aten::_cudnn_rnn").written
    )


def test_custom_functions():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * 2

    x = torch.ones(2, requires_grad=True)
    result = Twice.apply(x)
    assert private.forward_class(result.grad_fn) is Twice and private.saved_tensors_of(result.grad_fn)[0] is x


def test_what_offload_patches_sees_every_call(monkeypatch):
    seen = []

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (seen.append((a, k)), original(*a, **k))[1])

    watch(torch.nn.Module, "_call_impl")
    watch(torch.autograd, "_engine_run_backward")
    loss = (layer := torch.nn.Linear(1, 1))(torch.ones(1))
    loss.register_hook(lambda _: seen.append(private.in_backward()))
    torch.autograd.grad(loss, layer.weight, create_graph=True)
    (forward, _), (backward, options), in_backward = seen
    assert forward[0] is layer and backward[3] is True and options["accumulate_grad"] is False
    assert in_backward and not private.in_backward()
    assert private.version_of(torch.ones(1).add_(1)) == 1


def test_ddp_sizes_its_buckets_through_the_functions_that_are_patched():
    assert "dist._compute_bucket_assignment_by_size(" in inspect.getsource(
        torch.nn.parallel.DistributedDataParallel
    )
    assert "dist._broadcast_coalesced(" in inspect.getsource(torch.distributed.utils)


def test_the_raw_cuda_stream_getter_exists():
    assert "_cuda_getCurrentRawStream" in inspect.getsource(torch._dynamo.device_interface)


def test_a_cuda_stream_can_be_kept_busy():
    assert list(inspect.signature(torch.cuda._sleep).parameters) == ["cycles"]


@pytest.mark.parametrize("name", PATCHES)
def test_every_patch_has_its_target_and_is_undone(name):
    def values():
        found = []
        for target in PATCHES[name].targets.split():
            module, _, path = target.removesuffix("?").partition(":")
            if not module.startswith("diffusers") or importlib.util.find_spec("diffusers"):
                *owners, attribute = path.split(".")
                owner = functools.reduce(getattr, owners, importlib.import_module(module))
                found.append(inspect.getattr_static(owner, attribute, None))
        return found

    if name == "cuda_setting" and not torch.backends.cuda.is_built():
        pytest.skip("tests/gpu/test_cuda_training.py has this one")
    if name == "checkpoint_impl" and not private.CHECKPOINT_HAS_IMPL:
        pytest.skip("tests/intercept/test_checkpointing.py has this one, on the CUDA build")
    before = values()
    with patched(name, lambda original, *args, **kwargs: original(*args, **kwargs)):
        assert before[0] is not None and values()[0] is not before[0]
    assert values() == before


def test_torch_load_says_whether_it_maps(tmp_path):
    def guard(original, location):
        seen.append(private.is_loading_with_mmap(sys._getframe(2)))
        return original(location)

    seen = []
    torch.save(torch.ones(1), tmp_path / "file")
    with patched("restore_location", guard):
        for mmap in (True, False):
            torch.load(tmp_path / "file", mmap=mmap)
    assert seen == [True, False]


def test_lightning():
    for kind, names in {
        DDPStrategy(): ("_configure_launcher", "_setup_model", "_ddp_kwargs", "_checkpoint_io"),
        ModelParallelStrategy(): (
            "_data_parallel_size",
            "_tensor_parallel_size",
            "_save_distributed_checkpoint",
        ),
    }.items():
        assert all(hasattr(kind, name) for name in names)
    for strategy, distributed in (("teraio", False), ("ddp", True)):
        trainer = L.Trainer(strategy=strategy, accelerator="cpu", devices=1, **QUIET)
        assert trainer._accelerator_connector.is_distributed == distributed


def test_what_a_checkpoint_was_given(monkeypatch):
    name = "_checkpoint_without_reentrant_generator" + "_impl" * private.CHECKPOINT_HAS_IMPL
    original, seen = getattr(torch.utils.checkpoint, name), []

    def around(*args, **kwargs):
        next(frame := original(*args, **kwargs))
        seen.append(private.CheckpointCall.of(frame))
        with (
            private.quick_pack_hook(frame) as pack,
            torch.autograd.graph.saved_tensors_hooks(pack, private.saved_tensors_hooks_on_top()[1]),
        ):
            yield
        next(frame, None)

    def function(x, scale):
        seen.append(private.backward_pass_id())
        return x[: len(seen)].sin() * scale

    monkeypatch.setattr(torch.utils.checkpoint, name, around)
    x = torch.ones(4, requires_grad=True)
    result = torch.utils.checkpoint.checkpoint(function, x, scale=2, use_reentrant=False)
    with pytest.raises(torch.utils.checkpoint.CheckpointError, match="different metadata"):
        result.sum().backward()
    assert seen[:2] == [(function, (x, 2), True, True, ()), None] and seen[2] is not None
    assert private.saved_tensors_hooks_on_top() is None
    assert private.impls_under([x[1:]]) == [private.impl_of(private.storage_of(x))]
    assert [list(some) for some in private.members_of(torch.nn.Linear(1, 1))] == [[], ["weight", "bias"], []]


def test_a_newer_pytorch_is_checked_before_training(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.99.0.dev1+cu130")
    with offload():
        pass
    monkeypatch.setattr(private, "_DATA_OFFSET", 24)
    with pytest.raises(ConfigError, match=r"2\.99.* has changed a storage's address"), offload():
        pass


@pytest.mark.parametrize("name", PERMANENT)
def test_every_permanent_patch_has_its_target(name):
    source = (
        Path(private.__file__).with_name(name.partition("/")[0]).joinpath(*name.split("/")[1:]).read_text()
    )
    for target in PERMANENT[name].targets.split():
        module, _, path = target.partition(":")
        assert functools.reduce(getattr, path.split("."), importlib.import_module(module)) is not None
        assert path.rpartition(".")[2] in source
