"""Run by every rank: python run_sharding_cases.py ACCELERATOR CASE... Each rank checks its own results."""

import sys
from contextlib import nullcontext

import random_modules
import sharded_checkpoint_cases
import sharded_graph_cases
import sharding_cases
from cuda_support import share_the_card, with_small_budgets
from sharding_support import ACCELERATOR, SHARE_A_CARD

if __name__ == "__main__":
    cases = (
        vars(sharding_cases)
        | vars(sharded_graph_cases)
        | vars(sharded_checkpoint_cases)
        | vars(random_modules)
    )
    if SHARE_A_CARD:
        share_the_card()
    for case in sys.argv[2:]:
        with with_small_budgets() if ACCELERATOR == "cuda" else nullcontext():
            cases[case]()
        print(f"passed {case}\n", end="", flush=True)
