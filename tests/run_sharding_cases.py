"""Run by every rank: python run_sharding_cases.py ACCELERATOR CASE... Each rank checks its own results."""

import sys

import random_modules
import sharded_checkpoint_cases
import sharded_graph_cases
import sharding_cases

if __name__ == "__main__":
    cases = (
        vars(sharding_cases)
        | vars(sharded_graph_cases)
        | vars(sharded_checkpoint_cases)
        | vars(random_modules)
    )
    for case in sys.argv[2:]:
        cases[case]()
        print(f"passed {case}\n", end="", flush=True)
