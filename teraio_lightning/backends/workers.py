"""The threads that move and pin memory beside training."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue

from teraio_lightning.gate.library import unseen, wait_idly

Jobs = SimpleQueue[Callable[[], object] | None]


def start_worker(name: str, jobs: Jobs) -> threading.Thread:
    """The thread runs jobs until it gets None.

    Training waits for it with the gate's lock, so it must never run a finalizer that needs that lock. The
    garbage collector is therefore paused during each job. See Note [The user's code] in gate/collector.h.
    """
    has_started = threading.Event()

    def work() -> None:
        has_started.set()
        while job := wait_idly(jobs.get):
            job()
            del job  # which may hold a storage

    thread = threading.Thread(target=unseen, args=(work,), name=f"teraio {name}", daemon=True)
    thread.start()
    has_started.wait()
    return thread
