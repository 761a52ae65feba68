"""Bring a stream to where it stood, in the quickest way that gives the rows that it gave then."""

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, Literal

from ...common.protocol.channel import tell
from ...common.protocol.messages import EpochProgress
from ..compat.loaders import end_workers
from ..safeguards import heartbeat
from .stream_attributes import StreamAttributes
from .stream_log import MOST_EDITS, Mark, StreamLog, StreamPosition, edited, new_pass

# A stream gives the `same` rows, `other` ones, or `random` ones each time. Or they are `unknown`.
Verdict = Literal["same", "other", "random", "unknown"]
Way = tuple[int, Mark | None]  # the index of the pass in which reading begins
_COMPARED = 2  # the fewest batches that show whether a stream's own state is all of it
_TRIES = 3  # for random rows may be the same twice, as with few shards


class Journey:
    """It ends after `count` batches of the last of `saved`'s passes, or with that pass."""

    def __init__(self, log: StreamLog, saved: StreamPosition, count: int | None, shows: bool):
        self._log, self._passes, self._carries = log, saved["passes"], saved["carries"]
        self._counts = [it["count"] for it in self._passes]
        self._counts[-1] = self._counts[-1] if count is None else count
        self._is_whole, self._shows = count is None, shows
        end = len(self._passes) - 1, self._counts[-1]
        self._marks = [it for it in saved["marks"] if (it["index"], it["count"]) <= end]
        self._before, self._is_untouched = StreamAttributes(log.loader), True
        self.batches: Iterator[Any] = log.batches() or iter(())

    def go(self) -> Verdict:
        """Unless the rows are the `same`, the stream then stands anywhere."""
        if not self._passes[-1]["digests"]:
            return "unknown"
        if any(self._try(way) is None for way in self._by_state()):
            return "same"
        start = 0 if self._carries else len(self._passes) - 1, None
        earliest = min(self._passes[-1]["digests"])  # a resume from a mark has none before that
        if (found := self._try(start)) and start[0] and found[0] <= earliest:
            found = found if self._try((0, None)) else None  # lasting workers may count the passes
        for _ in range(_TRIES if found else 0):
            if (again := self._try(start)) != found:
                return "random" if again else "same"
        is_unsure = len(self._passes[-1]["edits"]) >= MOST_EDITS
        return "same" if not found else "unknown" if is_unsure else "other"

    def _by_state(self) -> list[Way]:
        def is_early(mark: Mark) -> bool:
            return sum(self._counts[mark["index"] :]) - mark["count"] >= _COMPARED

        return [(it["index"], it) for it in [it for it in self._marks if is_early(it)][-1:]]

    def go_unchecked(self) -> None:
        mark = self._marks[-1] if self._marks else None
        start = 0 if self._carries else len(self._passes) - 1
        for _ in self._travel(mark["index"] if mark else start, mark):
            pass

    def stay(self) -> None:
        self._log.forget([])
        self._before.undo()

    def _try(self, way: Way) -> tuple[int, int] | None:
        """Return the first count at which the rows are seen to differ, and their digest."""
        try:
            return next(self._travel(*way), None)
        except Exception:
            if way == (0, None):  # nothing of ours can be the cause
                raise
            return 1, 0

    def _travel(self, start: int, mark: Mark | None) -> Iterator[tuple[int, int]]:
        log, passes, last = self._log, self._passes, len(self._passes) - 1
        # Lightning has fetched a batch already, which such a stream would not give again.
        goes_on = self._is_untouched and not (mark or start) and log.batches() is not None
        self._is_untouched = False
        if not goes_on:
            self.batches = iter(())
            log.forget(passes[:start])
            end_workers(log.loader)
            self._before.undo()
        bar = _Bar(sum(self._counts[start:]) - (mark["count"] if mark else 0), self._shows)
        for index, then in enumerate(passes[start:], start):
            if index > start or not goes_on:
                log.attributes.undo(edited(then).keys() & log.attributes.changed())
                log.attributes.set(then["attributes"] or {})
                opened = new_pass(then["seeds"], then["attributes"], then["shift"])
                opened["edits"] = dict(then["edits"])
                self.batches = log.begin(opened, mark if index == start else None)
            else:
                log.passes[-1]["edits"] = dict(then["edits"])
                log.attributes.set(edited(then, log.passes[-1]["count"]))
            now, digests = log.passes[-1], then["digests"] if index in (0, last) else {}
            for _ in islice(self.batches, max(self._counts[index] - now["count"], 0)):
                bar.advance()
                if digests.get(now["count"], log.digest) != log.digest:
                    yield now["count"], log.digest
            if then["ended"] and (index < last or self._is_whole):
                next(self.batches, None)
            if digests and now["count"] < min(self._counts[index], then["count"]):
                yield now["count"] + 1, 0
        bar.end()


class _Bar:
    def __init__(self, total: int, shows: bool) -> None:
        self._total, self._done, self._shows = total, 0, shows
        self._began = self._sent = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        heartbeat.current().advance()
        if time.monotonic() - self._sent > 0.2:
            self.end(finished=False)

    def end(self, finished: bool = True) -> None:
        self._sent = time.monotonic()
        if self._shows:
            title, seconds = "skipping what the stream had given", self._sent - self._began
            tell(EpochProgress(title, self._done, self._total, seconds, {}, finished))
