"""Writes the report's two files."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from teraio_lightning.errors import ConfigError
from teraio_lightning.planner.files import StoredPlan
from teraio_lightning.reporting.perfetto import trace_events
from teraio_lightning.reporting.timeline import Timeline


def perfetto_path(page: Path) -> Path:
    return page.with_suffix(".perfetto.json")


def check_writable(path: Path) -> None:
    with _explained(path):
        if path.is_dir():
            raise IsADirectoryError(0, "it is a directory")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()


def write_report(stored: StoredPlan, path: Path) -> None:
    from teraio_lightning.reporting.page import render  # Matplotlib is slow to import

    check_writable(path)
    timeline = Timeline(stored)
    page = render(stored, timeline)
    with _explained(path):
        path.write_text(page, encoding="utf-8", errors="replace")
        perfetto_path(path).write_text(json.dumps({"traceEvents": list(trace_events(stored, timeline))}))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
