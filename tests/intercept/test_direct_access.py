"""Access that bypasses the dispatcher. On CUDA, whatever is not guarded faults or reads poison."""

import copy
import io
import pickle

import lightning as L
import numpy as np
import pytest
import torch
from support import ACCELERATOR, MIB, TIGHT, Model, Net, Side, batches, compare, exported

from teraio_lightning.gate.library import unseen
from teraio_lightning.torch_private import storage_at

pytestmark = pytest.mark.any_device


def raw_view(tensor, address=None):
    """What a kernel behind pybind sees: memory, with no call that could be intercepted."""
    address = address or torch._C.TensorBase.data_ptr(tensor)
    memory = storage_at(address, tensor.device, tensor.nbytes)
    return unseen(lambda: tensor.new_empty(0).set_(memory, 0, tensor.shape))


def saved_and_loaded(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


READERS = {
    "numpy": lambda w: w.numpy(force=True).tobytes(),
    "asarray": lambda w: np.asarray(w.data.cpu()).tobytes(),
    "tolist": lambda w: repr(w.tolist()),
    "print": str,
    "data_ptr": lambda w: raw_view(w, w.data_ptr()).tolist(),
    "deepcopy": copy.deepcopy,
    "dlpack": lambda w: (np if w.is_cpu else torch).from_dlpack(w.detach()).tolist(),
    "to_dlpack": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w.detach())).clone(),
}
SAVERS = {"pickle": lambda w: pickle.loads(pickle.dumps(w)), "save": saved_and_loaded}


def reading(readers):
    def scenario(side):
        seen, model = [], Model()
        weights = [p for p in model.parameters() if p.dim() == 2]

        def read(*_):
            seen.extend(
                reader(weights[(len(seen) + 5 * index) % len(weights)])
                for index, reader in enumerate(readers.values())
            )

        model.net.blocks[2].register_forward_hook(read)
        model.net.blocks[1].qkv.weight.register_hook(read)
        model.on_train_batch_end = lambda outputs, batch, batch_idx: read()
        return side.fit(model, batches(4)), seen

    return scenario


def test_reads_in_forward_backward_and_callbacks():
    compare(reading(READERS))


def test_pickling_and_saving():
    compare(reading(SAVERS))


def test_saving_the_whole_state():
    class Saver(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            self.state = saved_and_loaded([model.state_dict(), trainer.optimizers[0].state_dict()])

    def scenario(side):
        saver = Saver()
        return side.fit(Model(), batches(3), callbacks=[saver]), saver.state

    compare(scenario)


def test_safetensors_export():
    from safetensors.torch import load, save

    class Export(L.Callback):
        def on_train_epoch_end(self, trainer, model):
            self.state = dict(sorted(load(save(model.state_dict())).items()))

    def scenario(side):
        export = Export()
        return side.fit(Model(), batches(3), callbacks=[export]), export.state

    compare(scenario, within=1.35 if ACCELERATOR == "cpu" else 1)  # see the manual's limits


def test_writes_through_views_and_pointers():
    class Meddler(L.Callback):
        def on_train_start(self, trainer, model):
            self.view = exported(model.net.blocks[0].out.weight.detach())

        def on_train_batch_end(self, trainer, model, *_):
            self.view *= 0.5
            model.net.blocks[1].out.weight.data.mul_(0.5)
            exported(model.net.blocks[2].out.weight.detach())[:] += 0.01
            weight = model.net.blocks[3].out.weight
            raw_view(weight, weight.data_ptr())[0].zero_()

    def scenario(side):
        meddler = Meddler()
        return side.fit(Model(), callbacks=[meddler]), meddler.view.tolist()

    compare(scenario)


def test_custom_functions_with_invisible_kernels():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            out = torch.empty_like(x)
            for _ in range(20):
                x.new_ones(40_000).sum()  # pressure between the allocation and the kernel
            unseen(lambda out, x: out.copy_(x**3), raw_view(out), raw_view(x))
            return out

        @staticmethod
        def backward(context, gradient):
            (x,), gradient = context.saved_tensors, gradient.contiguous()
            out = torch.empty_like(x)
            unseen(lambda out, x, g: out.copy_(3 * x**2 * g), *map(raw_view, (out, x, gradient)))
            return out

    cube = Cube.apply

    def scenario(side):
        net = Net()
        net.run_block = lambda block, x: cube(block(x).tanh())
        return side.fit(Model(net), batches(4))

    compare(scenario)


def test_a_storage_that_its_owner_resizes():
    class Resizer(L.Callback):
        def on_train_batch_start(self, _, model, *__):
            self.scratch = torch.rand(20_000, device=model.device)

        def on_train_batch_end(self, *_):
            storage = self.scratch.untyped_storage()
            storage.resize_(2 * storage.nbytes())
            sums.append(self.scratch.sum().item())
            storage.resize_(0)

    def scenario(side):
        sums.clear()
        return side.fit(Model(), callbacks=[Resizer()]), list(sums)

    sums = []
    compare(scenario)


def test_an_activation_that_was_dropped_can_be_read(quick_operators):
    def scenario(side):
        model, kept, seen = Model(), [], []
        model.net.blocks[0].mlp[1].register_forward_hook(lambda _, __, out: kept.append(out.detach()))

        def look(loss):
            activation, step = kept.pop(), model.global_step
            if step > 2:
                seen.append((READERS["tolist"], saved_and_loaded, READERS["numpy"])[step % 3](activation))

        model.on_before_backward = look
        return side.fit(model, batches(6, rows=4)), seen

    watch = compare(scenario, memory_budget=6 * MIB, ssd_bandwidth="40MB/s")
    assert watch.session.stats.recomputed


@pytest.mark.small_budget(beyond=MIB)  # which is what the warning says
def test_holding_more_than_the_budget_warns():
    class Hoarder(L.Callback):
        def on_train_start(self, trainer, model):
            self.views = [exported(p.detach()) for p in model.parameters()]

    with pytest.warns(UserWarning, match="outside PyTorch's operators"):
        compare(lambda side: side.fit(Model(), batches(2), callbacks=[Hoarder()]), within=1.7)


def test_patches_are_undone_at_teardown():
    from torch.autograd.function import BackwardCFunction, _SingleLevelFunction

    owners = [torch.Tensor, torch.UntypedStorage, torch.utils.dlpack, BackwardCFunction, _SingleLevelFunction]

    def snapshot():
        patched = [{k: v for k, v in vars(owner).items() if k != "__annotations__"} for owner in owners]
        return patched, torch.to_dlpack, torch._inductor.config.wrap_inductor_compiled_regions

    before = snapshot()
    Side(TIGHT).fit(Model(), batches(1))
    assert snapshot() == before
    assert torch._C._len_torch_dispatch_stack() == 0
