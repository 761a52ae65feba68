"""Go through a training loader as one process would, with an item for each of its batches.

So several loaders combine alike on any number of ranks. A batch that is another rank's, or that a
resumed run has behind it, may be None.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, count, islice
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
        self._number = self._done = self._dropped = 0

    def skip(self, done: int, by_itself: bool) -> None:
        """Load none of the first batches. A loader that goes on `by_itself` drops them itself."""
        self._done, self._dropped = done, 0 if by_itself else done

    def __len__(self) -> int:
        return self._schedule.whole_length()

    def __iter__(self) -> Iterator[Any]:
        """All ranks begin each pass together."""
        first, schedule = self._number, self._schedule
        opened = schedule.open_pass(first, self._dropped)
        batches, ahead = iter(self._loader), list[Any]()
        for number in count(first):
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

    def set(self, seed: int, first: int, rank: int, resumed: bool) -> None:
        self._shared.copy_(torch.tensor([seed, first, rank, resumed]))

    def identity(self, later: int) -> tuple[int, ...]:
        """A pass's first numbers are alike everywhere, since a stream may shuffle, then split."""
        seed, first, rank, resumed = self._shared.tolist()
        return seed, first + later, rank if later > -resumed else 0


class StreamReader:
    """Reads every batch, with random numbers that follow from its number."""

    def __init__(self, loader: Any, seed: StreamSeed, kept: Sequence[Any] = ()) -> None:
        """`kept` are the random generators of its dataset."""
        self._loader, self._seed, self._kept = loader, seed, kept
        self._signature = generators.signature(kept)
        self._started: Iterator[Any] | None = None
        self.rank = 0  # in the seeds, where each rank has a stream of its own
        self.first: int | None = None  # the checksum of this epoch's first batch
        self._place, self._places = 0, 1
        self.begin(0)
        self.rewind()

    def begin(self, *identity: int) -> None:
        self._epoch = seed_of(*identity)

    def keep_only(self, place: int, places: int) -> None:
        """Give one batch of each round, for ranks that all read the stream but take no turns."""
        self._place, self._places = place, places

    def rewind(self) -> None:
        if self._started is None:
            self._number = self._blanks = 0
            self._resumed = False  # within a pass

    def peek(self) -> int | None:
        """Return the first batch's checksum. The next pass still gives that batch."""
        batches = self._read()
        self._started = chain(list(islice(batches, 1)), batches)
        return self.first

    def skip(self, done: int, by_itself: bool, first: int | None = None) -> bool:
        """Return whether the stream will stand where it stood, when it began with `first`."""
        done *= self._places
        if by_itself:
            self._number = self._blanks = done
            self.first, self._resumed = first, done > 0
            return True
        same = first is not None and self.peek() == first
        self._blanks = 0 if same else done
        return same

    def __len__(self) -> int:
        return len(range(self._place, len(self._loader), self._places))

    def __iter__(self) -> Iterator[Any]:
        started, blanks, self._started, self._blanks = self._started, self._blanks, None, 0
        return self._kept_of(chain((None for _ in range(blanks)), started or self._read()))

    def _kept_of(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Whole rounds are read, so that a loader's own state is never from within one."""
        while one_round := list(islice(batches, self._places)):
            yield from one_round[self._place : self._place + 1]

    def _read(self) -> Iterator[Any]:
        first, batches, resumed, self._resumed = self._number, None, self._resumed, False
        generators.reseed(self._kept, self._epoch, first, *self._signature)
        self._seed.set(self._epoch, first, self.rank, resumed)
        for later in count():
            if batches is None:
                with loading_with(*self._seed.identity(-1)):
                    batches = iter(self._loader)
            with loading_with(self._epoch, first + later, self.rank if later or resumed else 0):
                batch = next(batches, _END)
            if batch is _END:
                return
            self.first = self.first if self._number else checksum(batch)
            self._number += 1
            yield batch
