"""Two ranks on one card. Starting them is the main cost, so one job runs all cases."""

from launching import with_one_process_each
from support import ROOT


def test_ddp_and_both_kinds_of_sharding():
    ranks = [{"RANK": rank, "NODE_RANK": rank, "LOCAL_RANK": "0", "WORLD_SIZE": "2"} for rank in "01"]
    cases = "ddp", "automatic", "fully_shard_by_hand"
    with_one_process_each(ranks, *cases, command=[ROOT / "tests/gpu_ranks.py"])
