"""Samples of PyTorch's own operator database, on evicted tensors, against the same calls without teraio.

`pytest tests/dispatch/test_opinfo.py --operators 1000` runs them all.
"""

import random
import warnings
from contextlib import ExitStack
from itertools import islice
from unittest.mock import patch

import torch
from support import bits, evict_everything, open_session
from torch.utils._pytree import tree_leaves, tree_map_only

# Their kernels call other operators that are autocast, or work on conjugate views.
ALWAYS = """einsum tensordot nn.functional.bilinear cdist pinverse linalg.pinv linalg.multi_dot
linalg.matrix_power matrix_exp linalg.vecdot cov corrcoef cholesky_inverse fft.hfft fft.ihfft
nn.functional.cosine_similarity nn.functional.multi_head_attention_forward
nn.functional.scaled_dot_product_attention""".split()  # noqa: SIM905
# PyTorch computes these by another formula under any Python dispatch mode, which the gate is not.
DELICATE = {"prod", "masked.prod", "cumprod", "masked_fill", "linalg.svdvals", "linalg.eigvalsh", "maximum"}
UNUSABLE = ("empty", "resize", "jiterator")  # results that nobody has written, and CUDA alone


def copy_of(tensor):
    """The same layout over new memory, which teraio can evict."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).clone().untyped_storage()
    copy = torch.empty(0, dtype=tensor.dtype).set_(
        memory, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.conj() if tensor.is_conj() else copy


def outcome(info, sample, autocast, inference, evict):
    def prepared(tensor):
        return copy_of(tensor).requires_grad_(tensor.requires_grad)

    first, args, kwargs = tree_map_only(torch.Tensor, prepared, (sample.input, sample.args, sample.kwargs))
    leaves = [leaf for leaf in tree_leaves((first, args, kwargs)) if isinstance(leaf, torch.Tensor)]
    evict()
    torch.manual_seed(0)
    try:
        with ExitStack() as contexts:
            contexts.enter_context(torch.autocast("cpu", enabled=autocast))
            contexts.enter_context(torch.inference_mode(inference))
            result = info.op(first, *args, **kwargs)
        outputs = [out for out in tree_leaves(result) if isinstance(out, torch.Tensor) and out.requires_grad]
        gradients = ()
        if outputs and not inference:
            evict()
            seeds = [torch.ones_like(out) * 0.7 for out in outputs]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            gradients = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
    except Exception as error:
        return type(error)
    evict()
    with torch.inference_mode():
        return bits((result, leaves, gradients))


def cases_of(info):
    for dtype in (torch.float32, torch.complex64):
        if dtype in info.supported_dtypes("cpu"):
            differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
            samples = list(islice(info.sample_inputs("cpu", dtype, requires_grad=differentiable), 40))
            for sample in random.Random(0).sample(samples, min(len(samples), 3)):
                for autocast in (False, True) if dtype == torch.float32 else (False,):
                    yield from ((sample, autocast, inference) for inference in (False, True))


def test_operators_on_evicted_tensors(request):
    with patch.object(torch.backends, "disable_global_flags"):  # which would outlast this test
        from torch.testing._internal.common_methods_invocations import op_db

    usable = [
        info
        for info in op_db
        if not (info.has_nondeterministic_output or any(word in info.name for word in UNUSABLE))
    ]
    chosen = random.Random(0).sample(usable, min(request.config.getoption("--operators"), len(usable)))
    chosen += [info for info in usable if info.name in {*ALWAYS, *DELICATE} and info not in chosen]
    with warnings.catch_warnings(action="ignore"):
        cases = [(info, *case) for info in chosen for case in cases_of(info)]
        expected = [outcome(*case, evict=tuple) for case in cases]
        with open_session(memory_budget="1GiB", min_tensor_size=1, host_memory="64MiB") as session:
            found = [outcome(*case, evict=lambda: evict_everything(session)) for case in cases]
            moved = session.stats.traffic.host_read
    different = {
        (info.name, str(getattr(sample.input, "dtype", "")), autocast, inference)
        for (info, sample, autocast, inference), ours, stock in zip(cases, found, expected, strict=True)
        if ours != stock and not isinstance(stock, type)
    }
    assert not different, "\n".join(map(str, sorted(different)))
    assert moved > len(cases) > sum(isinstance(result, type) for result in expected) * 4
