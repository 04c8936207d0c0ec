"""Two ranks on one card. Starting them is the main cost, so one job runs all cases."""

from launching import with_one_process_each
from support import ROOT

RANKS = [{"RANK": rank, "NODE_RANK": rank, "LOCAL_RANK": "0", "WORLD_SIZE": "2"} for rank in "01"]


def test_ddp_and_both_kinds_of_sharding():
    cases = "ddp", "automatic", "early_gathers", "fully_shard_by_hand"
    with_one_process_each(RANKS, *cases, command=[ROOT / "tests/gpu_ranks.py"])


def test_sharded_modules_whose_backward_pass_runs_on_autograds_thread():
    cases = "containers_that_blocks_change", "side_losses", "weights_that_are_handed_out", "checkpointing"
    with_one_process_each(RANKS, *cases, command=[ROOT / "tests/run_sharding_cases.py", "cuda"])
