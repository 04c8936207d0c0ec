"""A whole compiled model, whose tensors come and go between Inductor's kernels."""

import re
from types import ModuleType, SimpleNamespace

import pytest
import torch
from support import (
    ACCELERATOR,
    KIB,
    MIB,
    Model,
    batches,
    compare,
    evict_everything,
    needs_a_real_device,
    open_session,
)

from teraio_lightning import BudgetError
from teraio_lightning.runtime import compiled, generated
from teraio_lightning.runtime.generated import GeneratedCode

pytestmark = pytest.mark.any_device


def whole(side, lengths=48, **settings):
    torch.compiler.reset()
    model = Model(depth=3, dropout=0.1)
    model.net.compile()
    return side.fit(model, batches(4, length=lengths), **settings)


@needs_a_real_device
@pytest.mark.parametrize(("lengths", "precision"), [(48, "32"), ([48, 4, 40, 3, 44], "bf16-mixed")])
def test_the_bits_are_those_of_stocks_whole_compile(lengths, precision):
    watch = compare(lambda side: whole(side, lengths, precision=precision), memory_budget=2 * MIB)
    assert lengths != 48 or "inductor_kernel" in {op.name for op in watch.session.stats.trace.ops}


@needs_a_real_device
def test_a_graph_that_fits_stays_one_operator():
    names = {op.name for op in compare(whole, memory_budget=7 * MIB).session.stats.trace.ops}
    assert "inductor_compiled_code" in names and "inductor_kernel" not in names


@needs_a_real_device
def test_a_graph_with_an_unknown_launch_stays_closed_and_says_what_to_do(monkeypatch):
    monkeypatch.setattr(generated, "_HARMLESS", re.compile("nothing"))
    with pytest.raises(BudgetError, match="blocks one by one"):
        compare(whole, memory_budget=2 * MIB)


# In the form that Inductor writes for a GPU.
SOURCE = """
triton_poi_0 = async_compile.triton("triton_poi_0", "", device_str="cuda")

def call(args):
    arg0_1, arg1_1 = args
    args.clear()
    s7 = arg0_1
    assert_size_stride(arg1_1, (s7,), (1,))
    buf0 = empty_strided_cuda((s7,), (1,), torch.float32)
    triton_poi_0.run(arg1_1, buf0, s7, stream=0)
    buf1 = reinterpret_tensor(buf0, (s7,), (1,), 0); del buf0
    buf2 = empty_strided_cuda((s7,), (1,), torch.float32)
    triton_poi_0.run(buf1, buf2, s7, stream=0)
    del buf1
    buf3 = empty_strided_cuda((s7,), (1,), torch.float32)
    triton_poi_0.run(buf2, buf3, s7, stream=0)
    buf4 = empty_strided_cuda((s7,), (1,), torch.float32)
    triton_poi_0.run(buf3, buf4, s7, stream=0)
    return (buf2, buf3, buf4)
"""


def test_the_peak_of_generated_code_is_read_off_its_source():
    assert GeneratedCode.read(SOURCE).most_allocated([1000, None]) == 3 * 4000


@pytest.mark.parametrize(
    "launch", ["multi_kernel_0.run(buf4)", "triton.tools.describe(buf4)", "subgraph_0([buf4])"]
)
def test_other_launches_are_not_recognised(launch):
    assert GeneratedCode.read(SOURCE.replace("    return", f"    {launch}\n    return")) is None


def test_a_triton_launch_gets_its_tensors(monkeypatch):
    """With a model of Triton's launcher, which sees its tensors as a real kernel does: past the gate."""

    def run(source, target, count, stream):
        torch.add(source, 1, out=target)

    kernel = SimpleNamespace(
        run=run,
        inductor_meta={"mutated_arg_names": []},
        triton_meta={"signature": dict.fromkeys(("in_ptr0", "out_ptr0", "xnumel"))},
    )
    guards, module = torch._C._dynamo.guards, ModuleType("generated")
    vars(module).update(
        torch=torch,
        async_compile=SimpleNamespace(triton=lambda *_, **__: kernel),
        assert_size_stride=guards.assert_size_stride,
        reinterpret_tensor=guards._reinterpret_tensor,
        **{f"empty_strided_{ACCELERATOR}": getattr(guards, f"_empty_strided_{ACCELERATOR}")},
    )
    exec(source := SOURCE.replace("_cuda(", f"_{ACCELERATOR}("), vars(module))
    monkeypatch.setattr(compiled, "generated_modules", lambda _: [module])
    with open_session(memory_budget=MIB, min_tensor_size=KIB) as session:
        graphs, graph = (
            compiled.CompiledGraphs(session.memory),
            SimpleNamespace(source_code=source, constants=None, fx_kwargs={"is_backward": False}),
        )
        with graphs.installed():
            inputs = [100 * KIB, torch.zeros(100 * KIB, device=ACCELERATOR)]
            results = graphs.run(lambda _, inputs: module.call(inputs), graph, inputs)
        assert [result.cpu().numpy().mean() for result in results] == [2, 3, 4]
        assert session.stats.traffic.ssd_read and session.stats.peak <= MIB and module.triton_poi_0 is kernel


def test_a_launch_outdates_the_copy_of_what_it_writes():
    """A buffer that has been away keeps its copy, which would come back in place of the kernel's result."""
    with open_session(memory_budget=MIB, min_tensor_size=KIB) as session:
        source, target = (torch.zeros(10 * KIB, device=ACCELERATOR) for _ in range(2))
        launch = compiled._Launcher(
            lambda source, target: torch.add(source, 1, out=target), {0}, target.device
        )
        evict_everything(session)
        launch(source, target)
        evict_everything(session)
        assert target.cpu().numpy().mean() == 1
        assert session.stats.traffic.ssd_written == 3 * target.nbytes  # the source's copy is still good
