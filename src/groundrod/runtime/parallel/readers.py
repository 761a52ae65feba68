"""Go through a training loader as one process would, with an item for each of its batches.

So several loaders combine alike on any number of ranks. A batch that is another rank's, or that a
resumed run has behind it, may be None.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice, repeat
from typing import Any

import torch

from . import generators
from .checksum import checksum
from .random_streams import loading_with, seed_of
from .schedule import Schedule

_END = object()


class ScheduleReader:
    """Loads only this rank's batches, and starts the loader's workers for the first of them."""

    def __init__(self, loader: Any, schedule: Schedule) -> None:
        self._loader, self._schedule = loader, schedule
        self.rewind()

    def rewind(self) -> None:
        self._number = self._done = self._dropped = self._jumped = 0

    def skip(self, done: int, by_itself: bool) -> None:
        """Load none of the first batches. A loader that goes on `by_itself` drops them itself."""
        self._done, self._dropped = done, 0 if by_itself else done

    def jump(self) -> int:
        """Give no items for the first skipped batches, if it can. Return how many those are."""
        if self._schedule.can_jump:
            self._jumped = max(0, min(self._dropped, len(self)) - 1)
        return self._jumped

    def __len__(self) -> int:
        return self._schedule.whole_length()

    def __iter__(self) -> Iterator[Any]:
        """All ranks begin each pass together."""
        first, schedule = self._number, self._schedule
        opened = schedule.open_pass(first, self._dropped)
        batches, ahead = iter(self._loader), list[Any]()
        for number in count(max(first, self._jumped)):
            wanted = number >= self._done and schedule.is_own(number)
            # Where the length is not known, only a later batch shows that there is this one.
            if not ahead and (wanted or opened.length is None):
                ahead += islice(batches, 1)
            if not ahead and (wanted or number >= first + (opened.length or 0)):
                break
            self._number = number + 1
            yield ahead.pop() if wanted else None
        next(batches, None)


class StreamSeed:
    """Tells a stream's workers, through shared memory, which random numbers a pass has."""

    def __init__(self) -> None:
        self._shared = torch.zeros(4, dtype=torch.int64)

    def share(self) -> "StreamSeed":
        self._shared.share_memory_()
        return self

    def set(self, seed: int, first: int, rank: int, start: int) -> None:
        """The pass's batch `start` is the first to be read."""
        self._shared.copy_(torch.tensor([seed, first, rank, start]))

    def of_the_start(self) -> tuple[int, ...]:
        seed, first, _, _ = self._shared.tolist()
        return seed, first - 1, 0

    def of_a_batch(self, turn: int, worker: int, workers: int) -> tuple[int, ...]:
        """A pass's first numbers are alike everywhere, since a stream may shuffle, then split."""
        seed, first, rank, start = self._shared.tolist()
        later = start + turn * workers + worker
        return (seed, first + later, rank) if turn or start else (seed, first, 0)

    def of_a_round(self, turn: int) -> int:
        return seed_of(*self._shared.tolist(), turn)


class StreamReader:
    """Reads every batch, with random numbers that follow from its number."""

    def __init__(self, loader: Any, seed: StreamSeed, kept: Sequence[Any] = ()) -> None:
        """`kept` are the random generators of its dataset."""
        self._loader, self.seed, self._kept = loader, seed, kept
        self._signature = generators.signature(kept)
        self.open_pass: Callable[[int, int, int], Iterator[Any]] = self.read
        self.rank = 0  # in the seeds, where each rank has a stream of its own
        self._place, self.places = 0, 1
        self._started: Iterator[Any] | None = None
        self.begin(0)
        self.go_on([], None)

    def begin(self, *identity: int) -> None:
        self.epoch = seed_of(*identity)

    def keep_only(self, place: int, places: int) -> None:
        """Give one batch of each round, for ranks that all read the stream but take no turns."""
        self._place, self.places = place, places

    def rewind(self) -> None:
        if self._started is None:
            self.go_on([], None)

    def peek(self) -> int | None:
        """Return the first batch's checksum. The next pass still gives that batch."""
        batches = self._counted(None)
        first = list(islice(batches, 1))
        self._started = chain(first, batches)
        return checksum(first[0]) if first else None

    def go_on(self, done: list[int], batches: Iterator[Any] | None) -> None:
        """`done` has the batches of each of the epoch's passes. `batches` are the last's others."""
        self._blanks, self._number = [*done], sum(done)
        self._started = self._counted(batches) if batches else None

    def __len__(self) -> int:
        return len(range(self._place, len(self._loader), self.places))

    def __iter__(self) -> Iterator[Any]:
        blanks = repeat(None, self._blanks.pop(0) if self._blanks else 0)
        if self._blanks:
            return self._kept_of(blanks)
        started, self._started = self._started, None
        return self._kept_of(chain(blanks, started or self._counted(None)))

    def _kept_of(self, batches: Iterator[Any]) -> Iterator[Any]:
        while one_round := list(islice(batches, self.places)):
            yield from one_round[self._place : self._place + 1]

    def _counted(self, batches: Iterator[Any] | None) -> Iterator[Any]:
        for batch in batches or self.open_pass(self.epoch, self._number, self.rank):
            self._number += 1
            yield batch

    def read(self, epoch: int, first: int, rank: int, start: int = 0) -> Iterator[Any]:
        """Begin a pass with the epoch's batch `first`. The loader may stand at `start` in it."""
        generators.reseed(self._kept, epoch, first, *self._signature)
        self.seed.set(epoch, first, rank, start)
        with loading_with(*self.seed.of_the_start()):
            batches = iter(self._loader)
        for later in count(start):
            with loading_with(epoch, first + later, self.rank if later else 0):
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch
