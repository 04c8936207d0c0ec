"""Runs rows in turns, a step each, so that a machine whose speed drifts treats them all alike."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Result = dict[str, Any]


class Row:
    """A process of row.py. It stops itself after each step, I/O threads and all."""

    def __init__(self, folder: Path, **job: Any) -> None:
        environment = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"} | os.environ
        folder.mkdir()
        self.output, self.log = folder / "result.json", folder / "log"
        command = [sys.executable, Path(__file__).with_name("row.py"), json.dumps(job), self.output]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def end_turn(self) -> bool:
        """Waits until it stops or ends. Returns whether it has more to do."""
        event = os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        return event is not None and event.si_code == os.CLD_STOPPED

    def take_turn(self) -> bool:
        os.kill(self.process.pid, signal.SIGCONT)
        return self.end_turn()

    def result(self) -> Result:
        if self.process.wait():
            print(self.log.read_text()[-3000:], file=sys.stderr)
            return {"problem": "failed"}
        return json.loads(self.output.read_text())


def in_turns(jobs: Iterable[dict[str, Any]]) -> list[Result]:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            rows += (Row(Path(folder, str(number)), **job) for number, job in enumerate(jobs))
            running = [row for row in rows if row.end_turn()]
            while running:
                running = [row for row in running if row.take_turn()]
            return [row.result() for row in rows]
        finally:
            for row in rows:
                row.process.kill()
