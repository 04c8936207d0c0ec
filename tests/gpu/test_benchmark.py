"""The GPU benchmark works when a GPU comes."""

import json
import re

import pytest
from launching import loopback
from support import MIB, ROOT, run_python


@pytest.mark.slow
def test_at_a_tiny_size():
    job = {"model": "tiny", "rows": 1, "length": 16, "steps": 4, "budget": 400 * MIB, "trainer": {}}
    table = run_python(
        ROOT / "benchmarks/gpu.py",
        *("1b-24g", "--deterministic", "--methods", "stock", "teraio", "--job", json.dumps(job)),
        *(
            "--options",
            json.dumps({"offload_dirs": "ssd", "host_memory": "1GiB", "min_tensor_size": "64KiB"}),
        ),
        **loopback(),
    ).stdout
    assert re.search(r"teraio \|.*same bits", table)
