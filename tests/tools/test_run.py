"""`teraio run` against `python`."""

import os
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from launching import loopback
from support import ACCELERATOR, run_python

RUN = ("-m", "teraio_lightning", "run")
TIGHT = ("--memory-budget", "3MiB" if ACCELERATOR == "cpu" else "160MiB", "--min-tensor-size=16KiB")
TRAINING = f"""
import atexit, hashlib, os, sys
assert "torch" not in sys.modules
import torch
assert not torch.cuda.is_initialized()
width = {256 if ACCELERATOR == "cpu" else 1280}
torch.manual_seed(0)
net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8))).to("{ACCELERATOR}")
optimizer, backward = torch.optim.AdamW(net.parameters()), torch.Tensor.backward
if "fabric" in sys.argv:
    from lightning.fabric import Fabric
    fabric = Fabric(accelerator="cpu", strategy=sys.argv[-1], devices=2)
    fabric.launch()
    (net, optimizer), backward = fabric.setup(net, optimizer), fabric.backward
elif "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(net)
torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
for x in torch.randn(4, 8, width):
    backward(net(x.to("{ACCELERATOR}")).square().mean())
    optimizer.step()
    optimizer.zero_grad()

@atexit.register
def show():
    assert all(p.isfinite().all() for p in net.parameters())
    data = b"".join(bytes(p.detach().cpu().numpy()) for p in net.parameters())
    os.write(1, f"{{hashlib.sha256(data).hexdigest()}}\\n".encode())
"""


def assert_offloaded_alike(ours, stock):
    assert ours.stdout == stock.stdout != "" and ours.stderr.count("plan frozen after step 2") == 1
    assert re.search(r"SSD reads per step.*: [\d.]+ MiB", ours.stderr) and "Traceback" not in ours.stderr


@pytest.mark.any_device
def test_a_training_script():
    Path("train.py").write_text(TRAINING)
    ours = run_python(*RUN, *TIGHT, "--offload_dirs", "ssd", "--report", "plan.html", "train.py")
    assert_offloaded_alike(ours, run_python("train.py"))
    assert (
        "s a step, predicted" in ours.stderr and Path("plan.html").exists() and not list(Path().glob("ssd/*"))
    )


def test_ddp_under_torchrun_and_the_fabric_strategy():
    def torchrun(script, before=()):
        port = f"--master-port={loopback()['MASTER_PORT']}"
        launcher = (*before, "torchrun") if before else ("-m", "torch.distributed.run")
        return run_python(*launcher, "--nproc-per-node=2", "--master-addr=127.0.0.1", port, script)

    Path("train.py").write_text(TRAINING)
    stock = torchrun("train.py")
    ours = torchrun("train.py", before=(*RUN, *TIGHT))
    assert_offloaded_alike(ours, stock)
    assert "s with DDP and" in ours.stderr and "no training" not in ours.stderr
    Path("train.py").write_text("import teraio_lightning" + TRAINING)
    variables = loopback() | {"TERAIO_MEMORY_BUDGET": "3MiB", "TERAIO_MIN_TENSOR_SIZE": "16KiB"}
    assert_offloaded_alike(run_python("train.py", "fabric", "teraio", **variables), stock)


@pytest.mark.parametrize("target", [("job/main.py",), ("-m", "job.main")], ids=str)
@pytest.mark.parametrize(
    "ending",
    ["pass", "sys.exit(3)", "sys.exit('why')", f"os.kill(os.getpid(), {signal.SIGTERM:d})", "1 / 0"],
)
def test_arguments_imports_output_and_status(target, ending):
    Path("job").mkdir()
    script = (
        f"import os, sys\nprint(__name__, sys.argv, sys.path[0], sys.modules[__name__].os is os)\n{ending}"
    )
    Path("job/main.py").write_text(script)
    arguments = (*target, "--memory-budget", "x", "-m", "--", "--help")
    ours, stock = (
        run_python(*prefix, *arguments, check=False, PYTHONUNBUFFERED="1")
        for prefix in ((*RUN, "--checksums"), ())
    )
    assert (ours.stdout, ours.returncode) == (stock.stdout, stock.returncode)
    told = [line for line in ours.stderr.splitlines() if "no training or inference was seen" not in line]
    assert told == [line for line in stock.stderr.splitlines() if "runpy" not in line]
    assert ("no training" in ours.stderr) == (ending == "pass")


def test_ctrl_c():
    Path("loop.py").write_text("import os, torch\nos.kill(os.getpid(), 2)\nwhile True: torch.ones(1)")
    done = run_python(*RUN, "loop.py", check=False)
    assert done.returncode == -signal.SIGINT and done.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "Name what to run"),
        (("missing.py",), "no script 'missing.py'"),
        (("-m", "missing.main"), "no module 'missing.main'"),
        (("--memory-budget", "20", "x.py"), 'such as "20GiB"'),
        (("--stop-after", "0", "x.py"), "--stop-after='0' is not valid"),
        (("--memory-bugdet", "20GiB", "x.py"), "--memory-bugdet"),
    ],
)
def test_bad_commands(arguments, message):
    done = run_python(*RUN, *arguments, check=False)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


def test_a_folder_with_a_main_module():
    Path("job").mkdir()
    Path("job/helper.py").write_text("NAME = 'found'")
    Path("job/__main__.py").write_text("import os; os.chdir('/'); import helper; print(helper.NAME)")
    assert run_python(*RUN, "job").stdout == "found\n"


def test_a_launcher_offloads_its_script_and_not_that_scripts_workers():
    Path("job").mkdir()
    Path("job/train.py").write_text("""
import sys, torch

def is_offloaded(_):
    return "teraio_lightning.session" in sys.modules

if __name__ == "__main__":
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
    print(*torch.utils.data.DataLoader([0], collate_fn=is_offloaded, **workers))
    net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(16)))
    with torch.no_grad():
        for _ in range(8):
            net(torch.ones(256))
    sys.exit(3)
""")
    Path("launch").write_text(f"#!/bin/sh\ncd job && {sys.executable} train.py")
    Path("launch").chmod(0o700)
    done = run_python(*RUN, *TIGHT, "--offload-dirs=ssd", "./launch", check=False)
    assert (done.stdout, done.returncode) == ("False\n", 3) and f"files in {Path.cwd()}/ssd" in done.stderr
    assert "inference planned" in done.stderr and "profiling" not in done.stderr


def test_a_command_takes_the_place_of_teraio_as_with_exec():
    """So each signal reaches it once, and nothing stands between it and its caller."""
    Path("show").write_text(  # without "#!", which a shell allows
        'echo $$; grep SigIgn /proc/self/status; cat /proc/$$/task/*/children >&2; echo "$1" >/dev/fd/$2\n'
        "kill -HUP $$"
    )
    Path("show").chmod(0o700)
    seen = []
    for prefix in (["sh"], [sys.executable, *RUN]):
        reader, writer = os.pipe()
        process = subprocess.Popen(
            [*prefix, "./show", "an argument", str(writer)],
            pass_fds=[writer],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        os.close(writer)
        output, errors = process.communicate()
        pid, ignored = output.splitlines()
        with open(reader) as inherited:
            children = len(errors.partition("teraio:")[0].split())
            seen.append((int(pid) == process.pid, ignored, children, inherited.read(), process.returncode))
    assert seen[1] == seen[0] and seen[0][::4] == (True, -signal.SIGHUP)
    assert "no training or inference was seen" in errors


def test_a_command_that_cannot_start_is_named():
    Path("launch").write_text("#!/no/such/python")
    Path("launch").chmod(0o700)
    done = run_python(*RUN, "./launch", check=False)
    assert done.returncode == 1 and "Cannot run ./launch" in done.stderr and "no training" not in done.stderr


def test_a_job_in_an_environment_without_teraio_says_so_even_if_it_fails():
    venv.create("other")
    Path("other/torch.py").write_text("")
    Path("other/train.py").write_text("import torch; raise MemoryError")
    done = run_python(*RUN, "other/bin/python", "other/train.py", check=False, PYTHONPATH="")
    assert done.returncode == 1 and "other/bin/python, whose environment lacks teraio" in done.stderr
