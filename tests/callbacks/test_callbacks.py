"""OffloadMonitor, PlanReport and the labels in torch.profiler."""

import csv
import json
import os
import shutil
import subprocess
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from support import MIB, TIGHT, Model, Side, batches, compare

from teraio_lightning import ConfigError, OffloadMonitor, PlanReport

HOSTILE = '<img src=x onerror="document_title=1"><script>alert(1)</script>{{ 7*7 }}$x^$'


def test_the_monitor_logs_what_moved(capsys):
    def scenario(side):
        monitor = [OffloadMonitor()] if side.options else []
        logger = CSVLogger(".", "", "ours" if side.options else "stock")
        return side.fit(
            Model(depth=2), callbacks=monitor, logger=logger, log_every_n_steps=1, enable_progress_bar=True
        )

    steps = compare(scenario).steps
    rows = list(csv.DictReader(Path("ours/metrics.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(5))
    assert int(rows[-1]["teraio/ssd_read_bytes"]) == pytest.approx(steps[-1].read, rel=0.2)
    assert int(rows[0]["teraio/unplanned_fetches"]) > 0 == int(rows[-1]["teraio/unplanned_fetches"])
    assert all(MIB < int(row["teraio/peak_bytes"]) <= TIGHT["memory_budget"] for row in rows)
    assert 0 < float(rows[0]["teraio/stall_seconds"]) < float(rows[0]["teraio/step_seconds"])
    assert "MiB, stall" in " ".join(capsys.readouterr().out.split())  # the bar may wrap


def test_the_monitor_shares_the_axis_of_the_loss_with_two_optimizers():
    class Two(Model):
        automatic_optimization = False

        def training_step(self, tokens, batch_idx):
            self.manual_backward(loss := super().training_step(tokens, batch_idx))
            for optimizer in self.optimizers():
                optimizer.step()
            self.log("loss", loss)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters()) for part in (self.net.head, self.net.blocks)]

    logger = CSVLogger(".", "", "run")
    trainer = Side(TIGHT).trainer(callbacks=[OffloadMonitor()], logger=logger, log_every_n_steps=2)
    trainer.fit(Two(depth=2), batches(6))
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    axes = [[row["step"] for row in rows if row[key]] for key in ("loss", "teraio/peak_bytes")]
    assert axes == [["1", "3", "5"]] * 2 and trainer.callback_metrics["teraio/ssd_read_bytes"] > 0


def test_transfers_and_stalls_are_labelled_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Side(TIGHT).fit(Model(depth=1), batches(1))
    assert {"teraio: stall", "teraio: start SSD read", "teraio: start SSD write"} <= {
        e.name for e in profile.events()
    }


def write_report(**options):
    model = Model(depth=2)
    model.net = torch.nn.Sequential(OrderedDict({HOSTILE: model.net}))
    Side(TIGHT | options).fit(model, callbacks=[PlanReport("out/report.html")])
    return Path("out/report.html").absolute()


def test_the_report_and_its_trace():
    page = write_report(host_memory="256KiB", ssd_bandwidth="50MB/s").read_text()
    assert all(text in page for text in ("Measured", "TB written a day", "goes to SSD", "host read"))
    assert "&lt;script&gt;" in page and "{{ 7*7 }}" in page and "<script" not in page and "<img" not in page
    events = json.loads(Path("out/report.perfetto.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert {event["pid"] for event in slices} == {1, 2} and any(HOSTILE in event["name"] for event in slices)
    ends = {}
    for event in slices:
        assert event["ts"] >= ends.get(event["tid"], 0) - 1e-6
        ends[event["tid"]] = event["ts"] + event["dur"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_in_a_browser(tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --enable-logging=stderr" + " --no-sandbox" * (
        os.geteuid() == 0
    )
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path / 'browser'}",
        "--dump-dom",
        write_report().as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    assert done.stdout.count("<svg") == 2 and "With the plan" in done.stdout and 'id="largest"' in done.stdout
    assert "&lt;img src=x" in done.stdout and "<img" not in done.stdout
    assert "CONSOLE" not in done.stderr  # where anything that the page tried to load or run would be refused


def test_a_model_that_fits_has_a_report_too():
    assert "Nothing is offloaded" in write_report(memory_budget="1GiB").read_text()


def test_report_problems_are_named():
    Path("file").touch()
    with pytest.raises(ConfigError, match="Cannot write"):
        Side(TIGHT).fit(Model(depth=1), callbacks=[PlanReport("file/report.html")])
    with pytest.warns(UserWarning, match="before a plan was made"):
        Side(TIGHT).fit(Model(depth=1), batches(1), callbacks=[PlanReport()])
