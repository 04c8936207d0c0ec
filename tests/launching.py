"""Starts distributed_cases.py in the ways that users start jobs, always on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import ROOT, run_python

SCRIPT = ROOT / "tests/distributed_cases.py"


def loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}


def assert_passed(output, cases, ranks):
    assert all(output.count(f"passed {case}\n") == ranks for case in cases), output
    assert not list(Path().glob("ssd*/*"))


def with_lightning(*cases, accelerator="cpu", devices=2, ranks=None, script=SCRIPT):
    done = run_python(script, accelerator, *cases, DEVICES=str(devices), **loopback())
    assert_passed(done.stdout, cases, ranks or devices)


def with_one_process_each(environments, *cases, command=(SCRIPT, "cpu")):
    address = loopback()
    with ThreadPoolExecutor() as pool:
        jobs = pool.map(lambda variables: run_python(*command, *cases, **variables, **address), environments)
        assert_passed("".join(job.stdout for job in jobs), cases, len(environments))
