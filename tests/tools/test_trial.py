"""`teraio run --stop-after`, and estimates from the plan file of a real run."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import MIB, ROOT, run_python

from teraio_lightning import ConfigError, estimate
from teraio_lightning.planner.files import load_trace

RUN = ("-m", "teraio_lightning", "run", "--min-tensor-size=16KiB", "--offload-dirs=ssd")
SLOW_DRIVE = ("--memory-budget=3MiB", "--ssd-bandwidth=50MB/s")
SCRIPT = """
import atexit, sys, torch

net = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
optimizer, log = torch.optim.AdamW(net.parameters()), open("log", "w")
atexit.register(lambda: open("saved at exit", "w"))
try:
    for step, x in enumerate(torch.utils.data.DataLoader(torch.randn(int(sys.argv[1]), 256), num_workers=1)):
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(step, file=log)
finally:
    open("saved finally", "w")
"""


def test_a_trial_ends_after_its_steps_without_saving_and_its_plan_file_can_be_estimated():
    Path("train.py").write_text(SCRIPT)
    said = run_python(*RUN, *SLOW_DRIVE, "--stop-after=4", "train.py", 100).stderr
    assert Path("log").read_text().split() == ["0", "1", "2", "3"] and not list(Path().glob("saved*"))
    for part in ("plan frozen after step 2", "s a step, predicted", "of host RAM", "teraio-plan.json`"):
        assert part in said
    predicted = json.loads(Path("teraio-plan.json").read_text())["plan"]["prediction"]
    as_it_ran = estimate("teraio-plan.json")
    assert as_it_ran.step_seconds == pytest.approx(predicted["seconds"], rel=0.2)
    assert as_it_ran.demand == predicted["demand"] and as_it_ran.tokens_per_second is None
    for better in ({"host_memory": "16MiB"}, {"ssd_bandwidth": "1GB/s"}, {"memory_budget": "16MiB"}):
        assert estimate("teraio-plan.json", **better).step_seconds < 0.5 * as_it_ran.step_seconds
    assert not estimate("teraio-plan.json", memory_budget="512KiB").fits


def test_a_script_that_ends_sooner_gets_the_advice_too_and_a_stored_trace_is_not_trusted():
    Path("train.py").write_text(SCRIPT)
    for _ in range(2):
        said = run_python(*RUN, *SLOW_DRIVE, "--stop-after=9", "--plan-file=plan.json", "train.py", 3).stderr
        assert "stopping after step 3" in said and "What would help" in said and "Traceback" not in said
        assert "profiling step 2" in said and Path("saved finally").exists()


def test_a_job_that_fitted_can_be_estimated_for_a_smaller_card():
    Path("train.py").write_text(SCRIPT)
    run_python(*RUN, "--memory-budget=1GiB", "--stop-after=2", "train.py", 9)
    assert estimate("teraio-plan.json").share_of_ideal == 1
    smaller = estimate("teraio-plan.json", memory_budget="4MiB")
    assert smaller.fits and smaller.demand > 8 * MIB and smaller.terabytes_written_a_day > 0
    assert smaller.step_seconds < 1


@pytest.mark.parametrize("released", ["plan-v1.json", "plan-v1-deferred.json"])
def test_released_plan_files_can_be_estimated(released):
    path = ROOT / "tests/data" / released
    assert (
        estimate(path).fits and estimate(path, memory_budget=8 * load_trace(path).budget).share_of_ideal == 1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "rtx4090"}, "no other card"),
        ({"lora_rank": 8}, "Change them in the script"),
        ({"devices": 2}, "Change them in the script"),
        ({"memory_budget": "50%"}, "as a size"),
    ],
    ids=str,
)
def test_what_a_plan_file_cannot_tell_is_refused(options, message):
    shutil.copy(ROOT / "tests/data/plan-v1.json", "plan.json")
    with pytest.raises(ConfigError, match=message):
        estimate("plan.json", **options)


def test_a_script_is_never_run_by_an_estimate():
    Path("train.py").write_text("open('ran', 'w')")
    done = run_python("-m", "teraio_lightning", "estimate", "train.py", "--lr", "1", check=False)
    assert done.returncode == 1 and "teraio run --stop-after 5 train.py" in done.stderr
    assert not Path("ran").exists()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("special", ["pipe", "/dev/zero"])
def test_a_pipe_or_a_device_is_neither_read_nor_replaced(special):
    os.mkfifo("pipe")
    for attempt in (load_trace, estimate):
        with pytest.raises(ConfigError, match="not a regular file"):
            attempt(Path(special))
    with pytest.raises(ConfigError, match="not a regular file"):
        estimate(ROOT / "tests/data/plan-v1.json").save("pipe")
    assert Path("pipe").is_fifo()
