"""teraio_fsdp against DDP. Starting ranks is the main cost, so one job runs all cases."""

import re

from launching import loopback, with_lightning
from support import ROOT, run_python

SCRIPT = ROOT / "tests/run_sharding_cases.py"


def cases_in(*names):
    """Their public functions without arguments, in order."""
    sources = ((ROOT / "tests" / name).read_text() for name in names)
    return [case for source in sources for case in re.findall(r"^def ([a-z]\w+)\(\):", source, re.MULTILINE)]


def test_sharded_modules_train_save_and_resume_as_under_ddp():
    cases = cases_in(
        "sharding_cases.py", "sharded_graph_cases.py", "random_modules.py", "sharded_checkpoint_cases.py"
    )
    assert "random_mixes" in cases
    with_lightning(*cases, script=SCRIPT)
    with_lightning("resume_from_any_size_and_format", devices=1, script=SCRIPT)


def test_ranks_that_run_different_blocks_stop_with_the_way_out():
    done = run_python(SCRIPT, "cpu", "_ranks_that_run_different_blocks", check=False, WAIT="20", **loopback())
    assert done.returncode and re.search(r'gather of blocks.\d, where .*strategy="teraio"', done.stderr)
