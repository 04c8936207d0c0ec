"""Each of these fails when a private API that teraio relies on changes."""

import inspect
import pickle

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from support import QUIET

from teraio_lightning import torch_private as private
from teraio_lightning.operators.facts import describe


@pytest.mark.parametrize("swap", [private.swap_memory, private._swap_fields])
def test_swapping_memory(swap):
    first, second = torch.zeros(9), torch.from_numpy(torch.ones(9).numpy())
    view = first[2:]
    swap(first.untyped_storage(), second.untyped_storage())
    assert view.sum() == 7 and second.sum() == 0 and second.untyped_storage().resizable()


def test_storages():
    tensor = torch.ones(4)
    storage = private.storage_of(tensor)
    assert storage is private.storage_of(view := tensor[1:]) and private.tensor_count(storage) == 2
    assert private.storage_at(view.data_ptr(), tensor.device, 4).tolist() == storage[4:8].tolist()
    assert all(hasattr(storage, name) for name in private.STORAGE_REPLACERS)


def test_a_storage_is_finalized_after_its_last_tensor_and_still_has_its_memory():
    seen = []
    view = torch.full((4,), 7, dtype=torch.uint8)[1:]
    with private.before_storages_die(lambda dying: seen.append((private.tensor_count(dying), dying[0])), 1):
        private.storage_of(view)
        assert not seen
        del view
    assert seen == [(0, 7)] and not hasattr(private.Storage, "__del__")


def test_allocating_and_pickling_storages(monkeypatch):
    assert private.new_storage(7, torch.device("cpu")).nbytes() == 7
    monkeypatch.setattr(private.Storage, private.STORAGE_WRITER, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pickle.dumps(torch.ones(1))


@pytest.mark.any_device
@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build")
def test_forbidding_access():
    private.forbid_access(private.storage_of(tensor := torch.ones(4)))
    with pytest.raises(RuntimeError, match="lost this tensor"):
        tensor.sum()


def test_tensors():
    sparse = torch.eye(3).to_sparse()
    assert [part.shape for part in private.parts_of(sparse)] == [(2, 3), (3,)]
    assert private.is_zeros(torch._efficientzerotensor(1)) and not private.is_zeros(torch.zeros(1))
    assert private.any_dispatches_itself([private.FakeTensor]) and not private.any_dispatches_itself(
        [torch.nn.Parameter]
    )
    with private.FakeTensorMode():
        assert private.is_faking()
    assert not private.is_faking()


def test_operators():
    mm, x = torch.ops.aten.mm.default, torch.ones(2, 2)
    assert private.schema_of(mm).name == "aten::mm" and private.kernel_of(mm)(x, x).sum() == 8
    assert private.flops_of(mm, (x, x), {}, x) == 16


def test_cudnns_dropout_state_counts_as_written():
    assert "dropout_state" in [name for _, name in describe(torch.ops.aten._cudnn_rnn.default).written]


def calls_of(name):
    x, y, number = torch.ones(2, 2), torch.full((2, 2), 3.0), torch.tensor(2.0)
    binary = [(x, y), (x, number), (x, 2), (x, 0.1), (x.long(), True), (x.cfloat(), 1j)]
    base = name.split(".")[1]
    positional = {
        **dict.fromkeys(("add", "sub", "mul", "div"), (*binary[:4], (0.1, x), (2, number))),
        **dict.fromkeys(("add_", "mul_"), binary),
        **dict.fromkeys(("addmm", "addcmul_", "addcdiv_"), ((x, y, y),)),
        "div_": binary[:4],
        "view": [(x, [4]), (number, [])],
        "transpose": [(x, 0, 1)],
        "permute": [(x, [1, 0]), (number, [])],
        "unsqueeze": [(x, -1)],
        "mm": [(x, y)],
        "bmm": [(x[None], y[None])],
        "sum": [(x, [0]), (x, [], True), (x, None)],
        "lerp_": [(x, y, 0.1), (x, y, 1)],
    }.get(base, [(x,)])
    schema = private.schema_of(getattr(getattr(torch.ops.aten, base), name.split(".")[2]))
    keywords = [{a.name: torch.double if a.name == "dtype" else 3} for a in schema.arguments if a.kwarg_only]
    return [(args, kwargs) for args in positional for kwargs in ({}, *keywords)]


@pytest.mark.parametrize("name", private.BINDINGS)
def test_a_binding_reaches_its_operator_with_the_same_arguments(name):
    class Listing(private.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((str(func), repr((args, kwargs))))
            raise InterruptedError

    _, base, overload = name.split(".")
    for args, kwargs in calls_of(name):
        seen = []
        for call in (private.BINDINGS[name], getattr(getattr(torch.ops.aten, base), overload)):
            with Listing(), pytest.raises(InterruptedError):
                call(*args, **kwargs)
        assert seen[0] == seen[1] and seen[0][0] == name


def test_function_modes():
    with torch.device("cpu"):
        assert private.in_function_mode()
    assert not private.in_function_mode()


def test_modes():
    class Listing(private.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    seen, x = [], torch.ones(2, 2, requires_grad=True)
    with Listing(), torch.autocast("cpu"):
        with private.raw_kernels(), private.profiler_label("label"):
            product = x @ x
        x.sin()
    assert seen == [torch.ops.aten.sin.default] and product.dtype == x.dtype and not product.requires_grad


def test_custom_functions():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * 2

    x = torch.ones(2, requires_grad=True)
    result = Twice.apply(x)
    assert issubclass(Twice, private.FunctionBase) and isinstance(result.grad_fn, private.BackwardCFunction)
    assert private.forward_class(result.grad_fn) is Twice and private.saved_tensors_of(result.grad_fn)[0] is x


def test_optimizer_hooks():
    optimizer, order = torch.optim.SGD([torch.ones(1, requires_grad=True)]), []
    optimizer.register_step_post_hook(lambda *_: order.append("theirs"))
    private.run_hook_first(optimizer.register_step_post_hook(lambda *_: order.append("ours")))
    optimizer.step()
    assert order == ["ours", "theirs"] and private.takes_step_hooks(optimizer)


def test_what_offload_patches_sees_every_call(monkeypatch):
    seen = []

    def watch(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (seen.append((a, k)), original(*a, **k))[1])

    watch(torch.nn.Module, private.MODULE_CALL)
    watch(torch.autograd, private.RUN_BACKWARD)
    watch(torch.autograd.profiler.record_function, "__exit__")
    loss = (layer := torch.nn.Linear(1, 1))(torch.ones(1))
    loss.register_hook(lambda _: seen.append(private.in_backward()))
    torch.autograd.grad(loss, layer.weight, create_graph=True)
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(layer.parameters()).step(lambda: 1 / 0)
    (forward, _), (backward, options), in_backward, (label, _) = seen
    assert forward[0] is layer and backward[3] is True and options["accumulate_grad"] is False
    assert (
        in_backward and not private.in_backward() and label[0].name.startswith(private.OPTIMIZER_STEP_LABEL)
    )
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


def test_unobserved_gives_nested_modes_back_in_their_order():
    class Passing(private.OperatorMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(self)
            return func(*args, **kwargs or {})

    seen = []
    with Passing() as outer, Passing() as inner:
        with private.unobserved():
            torch.ones(1)
        torch.ones(1)
    assert seen == [inner, outer]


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
