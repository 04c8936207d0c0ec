"""I/O threads that carry out transfers chunk by chunk, most urgent first."""

from __future__ import annotations

import heapq
import itertools
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

from teraio_lightning.backends import Fence
from teraio_lightning.backends.workers import Jobs, start_worker
from teraio_lightning.errors import OffloadError
from teraio_lightning.torch_private import Storage, profiler_label

# With transfers outstanding and no chunk finished for this long, the drive or a thread counts as hung.
# Time spent waiting for the device does not count: it may be waiting for another rank.
HANG_SECONDS = 120.0


class Chunk(NamedTuple):
    """The part of a storage that one I/O call moves."""

    start: int  # within the storage
    offset: int  # within the file
    length: int


Mover = Callable[[Storage, Chunk], Fence | None]  # the result waits for a copy that it has left running


class Throttle:
    """Spaces chunks out so that, together, they stay under a rate."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._free_at = 0.0
        self._lock = threading.Lock()

    def delay(self, length: int) -> float:
        with self._lock:
            now = time.perf_counter()
            start = max(now, self._free_at)
            self._free_at = start + length / self._rate
        return start - now


class Lane:
    """One direction of one medium."""

    def __init__(self, name: str, move: Mover, workers: int, throttle: Throttle | None = None) -> None:
        self.name, self.move, self.workers, self.throttle = name, move, workers, throttle
        self.queue: list[tuple[float, int, Transfer, deque[Chunk]]] = []
        self.wakeups: Jobs = queue.SimpleQueue()  # holds the GIL less than a semaphore
        self.landings: Jobs = queue.SimpleQueue()
        self.moved = 0


class Transfer:
    """A storage on its way to or from a drive. Its memory stays untouched until `wait` or `cancel`.

    The transfer holds the storage weakly, so a tensor that dies is not written.
    """

    error: BaseException | None = None

    def __init__(
        self,
        threads: IoThreads,
        storage: Callable[[], Storage | None],
        fence: Fence,
        parts: Iterable[tuple[Lane, list[Chunk]]],
        owner: Any,
        finish: Callable[[Storage], None] | None = None,
    ) -> None:
        """`finish` runs on the thread that moves the last chunk, and may fail the transfer."""
        self._threads, self.storage, self.fence, self.owner = threads, storage, fence, owner
        self.parts = [(lane, deque(chunks)) for lane, chunks in parts]
        self.remaining = self.unmoved = sum(len(chunks) for _, chunks in self.parts)
        self.finish, self.epoch = finish, threads.epoch
        self.moving = 0  # threads
        self.cancelled = False

    def wait(self) -> None:
        self._threads.wait_until(lambda: not self.remaining)

    def expedite(self) -> None:
        """Lets it overtake other transfers."""
        self._threads.submit(self, -inf)

    def cancel(self) -> bool:
        """Like `wait`, but it skips what has not begun. Returns whether the transfer succeeded."""
        return self._threads.cancel(self)


class IoThreads:
    """Owns the I/O threads, and the queue of transfers that they have finished."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.finished: deque[Transfer] = deque()  # completed or failed, and perhaps cancelled since
        self._order = itertools.count()
        self._workers: dict[Lane, list[threading.Thread]] = {}
        self._closed = False
        self.epoch = 0  # transfers of an earlier one count as cancelled
        self._progress = 0  # counts chunks done and fences passed
        self._at_fences = self._moving = 0  # threads
        self.hung = False
        self._hangs = 0  # after the first, which may be of writes alone, reads still get their time
        self.log: list[tuple[str, float, float, int]] | None = None  # lane, start, end and length of chunks

    def submit(self, transfer: Transfer, priority: float) -> None:
        """Lower priorities go first. Submitting again with a lower one makes a transfer overtake."""
        for lane, chunks in transfer.parts:
            with self._changed:
                heapq.heappush(lane.queue, (priority, next(self._order), transfer, chunks))
            if self._closed:
                self._drain(lane)
                continue
            self._start(lane)
            for _ in range(min(lane.workers, max(len(chunks), 1)) - lane.wakeups.qsize()):
                lane.wakeups.put(partial(self._drain, lane))

    def cancel_all(self) -> None:
        """Afterwards no thread touches any transfer that has been submitted, unless `hung`."""
        with suppress(RuntimeError):  # an exception at the end of a `with` block leaves its lock held
            while True:
                self._changed.release()
        with self._changed:
            self.epoch += 1
            if not self._changed.wait_for(lambda: not self._moving, 0 if self.hung else HANG_SECONDS):
                self.hung = True

    def cancel(self, transfer: Transfer) -> bool:
        """Afterwards no thread touches the transfer, unless `hung`."""
        with self._changed:
            succeeded = not (transfer.remaining or transfer.error or transfer.cancelled)
            transfer.cancelled = True
            for _, chunks in transfer.parts:
                chunks.clear()
            if not self._changed.wait_for(lambda: not transfer.moving, 0 if self.hung else HANG_SECONDS):
                self.hung = True
        return succeeded

    def wait_until(self, done: Callable[[], object]) -> None:
        """`done` is asked whenever a transfer finishes. Raises OffloadError if nothing moves any more."""
        with self._changed:
            before = self._progress
            while not self._changed.wait_for(done, 0 if self._hangs > 1 else HANG_SECONDS):
                if self._progress == before and (self.hung or self._moving or not self._at_fences):
                    self.hung, self._hangs = True, self._hangs + 1
                    raise OffloadError(
                        f"No offload transfer has made progress for {HANG_SECONDS:.0f} s. "
                        "Check the drive, or choose another with offload_dirs."
                    )
                before = self._progress

    def note(self, name: str, start: float, length: int = 0) -> None:
        if (log := self.log) is not None:
            log.append((name, start, time.perf_counter(), length))

    def close(self) -> None:
        """The threads finish their work and end. Whoever submits a transfer after this carries it out.

        Python's exit kills threads in the middle of anything, yet an exit handler may still save the model.
        """
        self._closed = True
        while self._workers:
            lane, threads = self._workers.popitem()
            for _ in threads:
                lane.wakeups.put(None)
            for thread in reversed(threads):
                if thread is threads[0]:  # which ends the chunks of the others
                    lane.landings.put(None)
                thread.join(0 if self.hung else HANG_SECONDS)

    def _start(self, lane: Lane) -> None:
        threads = self._workers.setdefault(lane, [])
        while len(threads) <= lane.workers:
            threads.append(start_worker(lane.name, lane.wakeups if threads else lane.landings))

    def _drain(self, lane: Lane) -> None:
        while self._move_one_chunk(lane):
            pass

    def _move_one_chunk(self, lane: Lane) -> bool:
        with self._changed:
            while lane.queue and not lane.queue[0][3]:
                heapq.heappop(lane.queue)
            if not lane.queue:
                return False
            _, _, transfer, chunks = lane.queue[0]
            chunk = chunks.popleft()
            self._at_fences += 1
        moving, held, landed = False, list[Storage](), None
        try:
            try:
                transfer.fence()
            finally:
                with self._changed:
                    self._at_fences -= 1
                    self._progress += 1
            if lane.throttle and (delay := lane.throttle.delay(chunk.length)):
                time.sleep(delay)
            with self._changed:
                transfer.cancelled |= transfer.epoch != self.epoch
                moving = not (transfer.cancelled or transfer.error)
                transfer.moving += moving
                self._moving += moving
            if moving and (storage := transfer.storage()) is not None:
                start = time.perf_counter()
                with profiler_label(f"teraio: {lane.name}"):
                    landed = lane.move(storage, chunk)
                held.append(storage)
                self.note(lane.name, start, chunk.length)
        except BaseException as error:  # whatever would end this thread fails the transfer instead
            transfer.error = error.with_traceback(None)
        storage = None
        end = partial(self._end_chunk, lane, transfer, chunk, moving, held, landed)
        lane.landings.put(end) if landed and not self._closed else end()
        return True

    def _end_chunk(
        self,
        lane: Lane,
        transfer: Transfer,
        chunk: Chunk,
        moving: bool,
        held: list[Storage],
        landed: Fence | None,
    ) -> None:
        """`held` has the storage if the chunk was moved."""
        moved = bool(held)
        try:
            if landed:
                landed()
            with self._changed:
                transfer.unmoved -= moved
                is_last = moved and not transfer.unmoved
            if is_last and transfer.finish:
                transfer.finish(held[0])
        except BaseException as error:
            transfer.error = error.with_traceback(None)
        held.clear()  # whoever hears of the end below counts on being the last to hold the storage
        with self._changed:
            lane.moved += chunk.length * moved
            self._progress += 1
            self._moving -= moving
            transfer.moving -= moving
            transfer.remaining -= 1
            if not (transfer.remaining or transfer.cancelled):
                self.finished.append(transfer)
            if not transfer.remaining or transfer.cancelled or transfer.epoch != self.epoch:
                self._changed.notify_all()
