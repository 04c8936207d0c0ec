"""What is reused, replayed or split runs under the settings that the user's call had."""

from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
from support import ACCELERATOR, KIB, MIB, SLOW, WIDTH, Model, Net, batches, compare, open_session
from torch import nn

from teraio_lightning.gate.library import native
from teraio_lightning.torch_private import KERNEL_SETTINGS, overriding_kernel

pytestmark = [pytest.mark.any_device, pytest.mark.usefixtures("quick_operators")]
matmul = torch.backends.cuda.matmul


def attribute(owner, name):
    return partial(getattr, owner, name), partial(setattr, owner, name)


def reduction(kind):
    name = f"allow_{kind}_reduced_precision_reduction"
    return lambda: (getattr(matmul, name), getattr(matmul, f"{name}_split_k")), partial(setattr, matmul, name)


def flushes_denormals():
    return torch.tensor([1e-40]).mul(2).item() == 0


# Each with its value for the forward pass, and for the rest of the time.
SETTINGS = [
    (*reduction("bf16"), (False, True), (False, False)),
    (*reduction("fp16"), (True, True), (False, False)),
    (*attribute(matmul, "allow_fp16_accumulation"), True, False),
    (*attribute(torch.backends.mkldnn, "deterministic"), True, False),
    (*attribute(torch.backends.cudnn, "deterministic"), True, False),
    (torch.backends.cuda.preferred_blas_library,) * 2
    + (torch._C._BlasBackend.Cublaslt, torch._C._BlasBackend.Cublas),
    (flushes_denormals, torch.set_flush_denormal, True, False),
    (torch.get_num_threads, torch.set_num_threads, 2, 1),
]
if ACCELERATOR == "cpu":  # where PyTorch may be built without cuBLASLt
    del SETTINGS[5]


@contextmanager
def having(which):
    with ExitStack() as undo:
        for read, write, *values in SETTINGS:
            undo.callback(write, read())
            write(values[which])
        yield


class Waves(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        x = self.linear(x)
        for _ in range(6):
            x = x.sin()
        return x


def test_a_recipe_has_the_settings_of_its_forward_pass_and_leaves_the_present_ones():
    def noting(original, *args):
        if torch._C._current_graph_task_id() != -1:
            in_backward.append([read() for read, *_ in SETTINGS])
        return original(*args)

    def run_block(block, x):
        between.append([read() for read, *_ in SETTINGS])
        with having(0):
            return block(x)

    def scenario(side):
        net = Net(depth=0)
        net.blocks, net.run_block = nn.ModuleList(Waves() for _ in range(8)), run_block
        with having(1), overriding_kernel("sin", ACCELERATOR.upper(), noting):
            return side.fit(Model(net), batches(5, rows=4))

    in_backward, between = [], []
    watch = compare(scenario, memory_budget=3 * MIB, **SLOW)
    assert watch.session.stats.recomputed and in_backward  # the derivative of sin has no sin
    assert all(seen == [setting[2] for setting in SETTINGS] for seen in in_backward)
    assert all(seen == [setting[3] for setting in SETTINGS] for seen in between)


def test_the_parts_of_a_split_operator_are_under_autocast_if_the_whole_was():
    def noting(original, *args):
        if native.is_busy():
            seen.append(torch.is_autocast_enabled(ACCELERATOR))
        return original(*args)

    seen = []
    with open_session(memory_budget=2 * MIB, min_tensor_size=KIB):
        tensors = [torch.ones(16 * KIB, device=ACCELERATOR) for _ in range(12)]
        with overriding_kernel("_foreach_exp", ACCELERATOR.upper(), noting):
            for enabled in (True, False):
                seen.clear()
                with torch.autocast(ACCELERATOR, torch.bfloat16, enabled=enabled):
                    torch._foreach_exp(tensors)
                    assert torch.is_autocast_enabled(ACCELERATOR) == enabled
                assert len(seen) > 1 and set(seen) == {enabled}


@pytest.mark.parametrize("first", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_a_reused_cast_cannot_be_told_from_a_fresh_one(first):
    class Peeking(Model):
        def training_step(self, tokens, batch_idx):
            for mode in (first, torch.enable_grad, torch.inference_mode):
                with mode():
                    cast = self.net.head.weight.bfloat16()
                    seen.append((cast.is_inference(), cast.requires_grad, cast._is_view()))
                    seen.append(None if cast.is_inference() else cast._version)
                del cast
            return super().training_step(tokens, batch_idx)

    def scenario(side):
        seen.clear()
        model = Peeking(depth=2)
        return side.fit(model, batches(8), precision="bf16-mixed", accumulate_grad_batches=2), [*seen]

    seen = []
    trace = compare(scenario).session.stats.trace
    assert any(tensor.name == "net.head.weight in 16 bits" for tensor in trace.tensors)


# The settings of `torch._C` that no operator in a recipe reads: they choose among operators above the gate,
# or concern convolutions, linear algebra, quantisation, autograd or diagnostics.
IRRELEVANT = """autograd_fallback_mode backcompat_broadcast_warn backcompat_keepdim_warn cudnn_allow_tf32
cudnn_benchmark cudnn_depthwise_kernel dispatch_mode dtensor_allow_implicit_replication graph_exec_group
graph_executor_optimize linalg_preferred_backend math_sdp_allow_fp16_bf16_reduction miopen_immediate
nnpack_enabled onednn_allow_tf32 qengine sdp_priority_order tensor_metadata thread_name torch_function_state
tracing_state value_trace warnAlways cublaslt_prefer_grouped_gemm"""
SET_OTHERWISE = "cublas_allow_tf32 float32_matmul_precision deterministic_algorithms"


def test_every_setting_that_pytorch_has_is_accounted_for():
    names = {
        name[5:] for name in dir(torch._C) if name[:5] == "_get_" and hasattr(torch._C, f"_set_{name[5:]}")
    }
    assert names - {*KERNEL_SETTINGS, *IRRELEVANT.split(), *SET_OTHERWISE.split()} == set()
    assert "blas_preferred_backend" in names


@pytest.mark.cpu_only
def test_denormals_that_the_forward_pass_flushed_stay_flushed():
    class Tiny(Waves):
        def forward(self, x):
            torch.set_flush_denormal(True)
            small = (self.linear(x) * 1e-20 * 1e-20).sin().sin().sin()
            torch.set_flush_denormal(False)
            return x + (small * 1e20 * 1e20).sin() * x.sin()

    def scenario(side):
        net = Net(depth=0)
        net.blocks = nn.ModuleList(Tiny() for _ in range(8))
        return side.fit(Model(net), batches(5, rows=4))

    assert compare(scenario, memory_budget=3 * MIB, **SLOW).session.stats.recomputed
