"""Keeps a plan for each kind of training step, and tells which kind a batch is.

A batch's size shows as it starts. Its weights show only as operators use them, since a script may swap them
or choose an expert at any depth. So a batch starts under a guess, and changes plans at the first weight that
proves the guess wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import inf
from weakref import WeakSet

from teraio_lightning.memory.record import StorageRecord
from teraio_lightning.planner.variations import counterparts
from teraio_lightning.runtime.prefetcher import Prefetcher
from teraio_lightning.runtime.step_kind import State, StepKind

_MOST_KINDS = 8
_OTHER_SIZE = 3.0  # times as large or as small, in any tensor that is a notable share of the batch
_NOTABLE = 1 / 16
_OTHER_WEIGHTS = 1 / 4  # of a batch's weights: with fewer of them replaced, its plan is still of use
# A kind is recorded only once it has come so often, since a lone odd batch is not worth a plan.
_SIGHTINGS = 2

Sizes = Sequence[int]  # the elements of each tensor in a batch
Place = tuple[StepKind, int]  # a kind, and one of the batches in its trace


class Kinds:
    """Owns the kinds, with the size of each, and the weights that the running batch has shown so far."""

    def __init__(self, new_kind: Callable[..., StepKind]) -> None:
        self._new_kind = new_kind
        self.main = new_kind("the training step", is_whole_step=True)
        self._sizes: dict[StepKind, Sizes] = {self.main: ()}
        self._first_weights: dict[StepKind, set[StorageRecord]] = {}  # by which one without a plan is known
        self._differs: dict[tuple[Prefetcher, int, Prefetcher, int], bool] = {}
        self._misleading = WeakSet[Prefetcher]()
        self._batch: Sizes = ()
        self._start = 0  # the gate's clock as the batch began
        self._foreign: set[StorageRecord] = set()  # weights that it has used, and its plan has not

    def __iter__(self) -> Iterator[StepKind]:
        return iter(self._sizes)

    def start_batch(
        self, sizes: Sizes, clock: int, latest: StepKind, *, is_whole_step: bool
    ) -> tuple[StepKind, StepKind]:
        """Returns the kind that the batch seems to be, and the one whose plan it is to follow.

        Within an accumulated step, sizes choose nothing: the step's own plan also covers its update.
        """
        self._batch, self._start, self._foreign = sizes, clock, set()
        main = self.main
        if main.state in (State.PROFILING, State.WAITING, State.CHECKING):
            self._sizes[main] = sizes
            return main, main
        if not is_whole_step:
            return (latest, latest) if latest.plan else (main, main)
        guide = min((kind for kind in self if kind.plan), key=lambda k: (self._distance(k), k is not latest))
        if latest.plan and self._distance(latest) < _OTHER_SIZE:
            guide = latest
        if self._distance(guide) < _OTHER_SIZE or not (guide.plan and guide.plan.moves):
            if guide.state is State.RECORDING_AGAIN:  # its next plan is for the largest of these steps
                self._sizes[guide] = max(self._sizes[guide], sizes, key=sum)
            return guide, guide
        unplanned = (kind for kind in self if not kind.plan and kind not in self._first_weights)
        kind = next((kind for kind in unplanned if self._distance(kind) < _OTHER_SIZE), None)
        kind = kind or self._add("steps of another size", is_whole_step=True)
        return kind or guide, guide

    def awaited(self) -> StepKind | None:
        """A kind that is due to be recorded, although only its weights will show whether a batch is of it."""
        return next((kind for kind in self._first_weights if kind.state is State.PROFILING), None)

    def after_miss(
        self,
        inputs: Sequence[StorageRecord],
        place: Place,
        preferred: Callable[[Prefetcher], int],
        *,
        is_whole_step: bool,
    ) -> Place | None:
        """For an operator that the plan at `place` does not have. Returns a better place, if there is one.

        Its kind may have no plan yet. Following none is then faster than fetching weights that stay idle.
        """
        current = place[0].prefetcher
        assert current is not None
        planned = current.matcher.lasting_in(place[1])
        for record in inputs:
            if not record.offloadable or record.last_use > self._start or record.slot in planned:
                continue
            self._foreign.add(record)
            places = list(self._places_with(record, preferred))
            better = next((other for other in places if self._has_other_weights(place, other)), None)
            if better and better[0] is place[0]:
                # Its batches' order was chance, so it prefetches for the wrong one. Each gets its own kind.
                self._misleading.add(current)
                places = []
            elif better:
                self._foreign = set()
                return better
            waiting = (
                kind for kind, known in self._first_weights.items() if record in known and not kind.plan
            )
            if kind := next(waiting, None):
                return kind, 0
            is_new = not places and self._is_mostly_foreign(current, place[1])
            if is_new and (kind := self._add_for(self._foreign, is_whole_step=is_whole_step)):
                return kind, 0
        return None

    def share_the_main_plan(self) -> int:
        """With steps that use its weights' counterparts, which so need no profiling. Returns their size."""
        main = self.main
        if self._first_weights or not (main.trace and main.plan and main.prefetcher):
            return 0
        records, others = list(main.prefetcher.matcher.records()), set[StorageRecord]()
        for ours, theirs in counterparts(main.trace).items():
            if (record := records[theirs]) is None:  # a stored trace knows only the tensors that have names
                return 0
            records[ours], records[theirs] = record, records[ours]
            others.add(record)
        if not (others and (kind := self._add_for(others, is_whole_step=len(main.trace.batch_starts) == 1))):
            return 0
        kind.try_plan(main.trace, main.plan, records)
        return _size_of(others)

    def forget_comparisons(self) -> None:
        """After a new plan, so that the old one's tables are freed."""
        self._differs.clear()

    def _add(self, name: str, *, is_whole_step: bool) -> StepKind | None:
        if len(self._sizes) >= _MOST_KINDS:
            return None
        self._sizes[kind := self._new_kind(name, is_whole_step=is_whole_step, wait=_SIGHTINGS)] = self._batch
        return kind

    def _add_for(self, weights: set[StorageRecord], *, is_whole_step: bool) -> StepKind | None:
        if kind := self._add("steps with other weights", is_whole_step=is_whole_step):
            self._first_weights[kind] = weights
        return kind

    def _distance(self, kind: StepKind) -> float:
        """How many times as large or as small as that kind's the batch is."""
        ours, theirs = self._batch, self._sizes[kind]
        pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else [(sum(ours), sum(theirs))]
        notable = (sorted(pair) for pair in pairs if max(pair) > _NOTABLE * max(sum(ours), sum(theirs)))
        return max((large / small if small else inf for small, large in notable), default=1.0)

    def _places_with(self, record: StorageRecord, preferred: Callable[[Prefetcher], int]) -> Iterator[Place]:
        """The planned batches that use this storage, the most alike first."""
        for kind in sorted(self, key=self._distance):
            if (prefetcher := kind.prefetcher) and prefetcher not in self._misleading:
                batches, best = prefetcher.matcher.batches_with(record), preferred(prefetcher)
                yield from ((kind, batch) for batch in sorted(batches, key=lambda batch: batch != best))

    def _has_other_weights(self, ours: Place, theirs: Place) -> bool:
        """Batches that differ in a few experts or layers are alike, and changing plans takes time."""
        first, second = ours[0].prefetcher, theirs[0].prefetcher
        assert first is not None and second is not None
        if (key := (first, ours[1], second, theirs[1])) not in self._differs:
            known, others = first.matcher.weights_of(ours[1]), second.matcher.weights_of(theirs[1])
            self._differs[key] = _size_of(others - known) >= _OTHER_WEIGHTS * _size_of(others)
        return self._differs[key]

    def _is_mostly_foreign(self, current: Prefetcher, batch: int) -> bool:
        foreign, planned = _size_of(self._foreign), current.matcher.weights_of(batch)
        used = _size_of({record for record in planned if record.last_use > self._start})
        return foreign > max(used, _OTHER_WEIGHTS * _size_of(planned))


def _size_of(records: set[StorageRecord]) -> int:
    return sum(record.size for record in records)
