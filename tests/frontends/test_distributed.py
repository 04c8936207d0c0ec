"""Two gloo processes on loopback."""

from pathlib import Path

import pytest
from launching import SCRIPT, assert_passed, loopback, with_lightning, with_one_process_each
from support import run_python


def test_ddp():
    with_lightning("ddp", "ddp_options", "shared_drive")


@pytest.mark.slow
def test_ddp_under_spawn():
    with_lightning("spawn", ranks=1)


@pytest.mark.slow
def test_ddp_under_torchrun():
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={loopback()['MASTER_PORT']}"]
    assert_passed(
        run_python("-m", "torch.distributed.run", *launcher, SCRIPT, "cpu", "ddp").stdout, ["ddp"], 2
    )


@pytest.mark.slow
def test_two_nodes_under_slurm():
    job = {
        "DEVICES": "1",
        "NODES": "2",
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "1",
        "SLURM_JOB_NAME": "job",
        "SLURM_LOCALID": "0",
    }
    with_one_process_each(
        [job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank} for rank in "01"], "ddp", "fsdp"
    )


def test_fsdp_and_its_checkpoints_on_this_and_another_world_size():
    with_lightning(
        "fsdp", "fsdp_mixed_precision", "fsdp_shards_by_itself", "tensor_parallel", "fsdp_save", "fsdp_resume"
    )
    with_lightning("fsdp_resume", devices=1)


@pytest.mark.slow
def test_a_failing_rank_ends_the_job_with_its_error():
    done = run_python(SCRIPT, "cpu", "one_rank_fails", check=False, timeout=200, **loopback())
    assert done.returncode and "rank 1 has had enough" in done.stderr
    assert not list(Path().glob("ssd*/*"))
