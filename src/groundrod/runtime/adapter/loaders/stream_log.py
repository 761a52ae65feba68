"""Note how a stream is read, so that a resumed run can read it in the same way and compare."""

import copy
import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from math import inf
from typing import Any, TypedDict

import torch
from torch.utils.data import DataLoader

from ...parallel.changes import MISSING
from ...parallel.checksum import checksum
from ...parallel.dealt_stream import DealtStream
from ...parallel.random_streams import seed_of
from ...parallel.readers import StreamReader
from ..state.value_forms import MOST_BYTES, Forms
from .attribute_state import State, differ
from .stream_attributes import StreamAttributes
from .stream_marks import Marking, OwnState, WorkersMarks, holder_of

_LATEST = 8  # digests and marks
MOST_EDITS = 10_000
_FORMS, _CPU = Forms({}, set()), torch.device("cpu")


class Pass(TypedDict):
    """One call of the loader's `__iter__`. This and the next two are part of the run format."""

    seeds: list[int]  # the epoch's, the number of its first batch there, and a rank
    count: int  # of the batches that it has given
    shift: int  # how many more the epoch has counted, for a change of the batch size
    ended: bool
    digests: dict[int, int]  # of all its batches up to a count
    attributes: State | None  # as it began; the first and the latest passes have these three
    edits: dict[int, State]  # that other code made after a count, as for a curriculum


class Mark(TypedDict):
    index: int  # of its pass
    count: int
    digest: int
    own: list[OwnState]  # one for each worker that has a copy


class StreamPosition(TypedDict):
    passes: list[Pass]
    marks: list[Mark]
    rows: int | None  # of a batch
    carries: bool  # something from pass to pass that can't be saved
    leaves_traces: bool  # so a later pass may depend on the latest


def new_pass(seeds: list[int], attributes: State | None = None, shift: int = 0) -> Pass:
    return Pass(
        seeds=seeds, count=0, shift=shift, ended=False, digests={}, attributes=attributes, edits={}
    )


def edited(opened: Pass, up_to: float = inf) -> State:
    """Return the latest values that other code had set by then."""
    edits = (it for count, it in sorted(opened["edits"].items()) if count <= up_to)
    return {path: value for it in edits for path, value in it.items()}


class StreamLog:
    def __init__(self, loader: Any, reader: StreamReader, workers: WorkersMarks | None) -> None:
        self.loader, self.reader, self.workers = loader, reader, workers
        self.note_the_start()
        self._round = max(loader.num_workers, 1) if isinstance(loader, DataLoader) else 1
        self.passes: list[Pass] = []
        # The rest of the latest pass. Its workers must end once nobody else holds it.
        self.batches: Callable[[], Iterator[Any] | None] = type(None)
        self.digest = 0
        self._glance: dict[Any, Any] | None = None  # as the latest batch had been read
        self._marks = deque[tuple[int, int, int, list[bytes]]](maxlen=_LATEST)
        self.carries = False
        self.left: StreamPosition | None = None  # by the last launch, if this one reads no more
        reader.open_pass = self._open

    def note_the_start(self) -> None:
        """Later changes of the stream's attributes count as those of its reading."""
        self.attributes, self.holder = StreamAttributes(self.loader), holder_of(self.loader)
        has_marking = self.holder is not None and not self.workers
        self._marking = Marking(self.holder, self.attributes) if has_marking else None

    @property
    def rows(self) -> int | None:
        dataset = getattr(self.loader, "dataset", None)
        size = getattr(dataset if type(dataset) is DealtStream else self.loader, "batch_size", None)
        return size if type(size) is int else None

    def _open(self, *seeds: int) -> Iterator[Any]:
        return self.begin(new_pass([*seeds], self.attributes.get()))

    def begin(self, opened: Pass, mark: Mark | None = None) -> Iterator[Any]:
        self.passes.append(opened)
        self._glance = None
        for earlier in self.passes[1:-2][-1:]:
            earlier["digests"], earlier["attributes"], earlier["edits"] = {}, None, {}
        self.digest, opened["count"] = (mark["digest"], mark["count"]) if mark else (0, 0)
        self.attributes.set(edited(opened, opened["count"]))
        own = self._converted(mark["own"], partial(_FORMS.decode, device=_CPU)) if mark else []
        if self.workers:
            self.workers.to_load = own
        elif own and self._marking:
            self._marking.load(own[0])
        self.batches = weakref.ref(batches := self._read(opened, len(self.passes) - 1))
        return batches

    def _converted(self, own: Iterable[OwnState], convert: Callable[[Any], Any]) -> list[OwnState]:
        """A dataset's state must be plain data. A loader's is in Lightning's checkpoint anyway."""
        if self.holder is self.loader:
            return [*own]
        return [OwnState(state=convert(it["state"]), changed=it["changed"]) for it in own]

    def forget(self, passes: list[Pass]) -> None:
        """Go on as if just these had been read."""
        self.passes, self.batches = copy.deepcopy(passes), type(None)
        self._marks.clear()
        self._glance = None

    def _read(self, opened: Pass, index: int) -> Iterator[Any]:
        start, held, digests = opened["count"], self.attributes.iterators(), opened["digests"]
        before, taken, (epoch, first, rank) = self.digest, None, opened["seeds"]
        for count, batch in enumerate(self.reader.read(epoch, first, rank, start), start + 1):
            if count == start + 1:
                self._after_the_first_batch(held)
            self.digest = seed_of(self.digest, checksum(batch, sampled=True) or 0)
            opened["count"], digests[count] = count, self.digest
            if (old := count - _LATEST) & (old - 1):  # powers of two show a difference early
                digests.pop(old, None)
            if (count - start) % self._round == 0:
                turn, own = (count - start) // self._round - 1, [taken] if taken else []
                if self.workers:
                    own = self.workers.of_a_turn(turn, self.reader.seed.of_a_round(turn))
                if own:  # it stands before batches that have come, so not at the end
                    self._marks.append((index, count - self._round, before, own))
            self.attributes.set(opened["edits"].get(count, {}))  # of an earlier launch
            self._glance = self.attributes.glance()
            yield batch
            self._note_edits()
            if (count - start) % self._round == 0:
                before = self.digest
                taken = self._marking and self._marking.take((count - start) // self._round)
        opened["ended"] = True

    def _note_edits(self) -> None:
        then, self._glance = self._glance, None
        if then is not None and self.passes and (new := self.attributes.edits_since(then)):
            edits, count = self.passes[-1]["edits"], self.passes[-1]["count"]
            edits[count] = edits.get(count, {}) | new
            if len(edits) > MOST_EDITS:  # the two oldest become one
                first, second = islice(edits, 2)
                edits[second] = edits.pop(first) | edits[second]

    def _after_the_first_batch(self, held_before: list[Any]) -> None:
        if self._marking:
            self._marking.after_a_batch()
        if self.workers:
            self.workers.to_load = []
        held, is_first = self.attributes.iterators(), len(self.passes) == 1
        self.carries = any(is_first or any(it is each for each in held_before) for it in held)

    def position(self) -> StreamPosition:
        if self.left:
            return self.left
        glance, marks = self._glance and self.attributes.glance(), []
        self._note_edits()
        self._glance = glance
        for index, count, digest, taken in self._marks:
            with suppress(Exception):  # it can't be saved, so the stream is read again
                encode = partial(_FORMS.encode, most_bytes=MOST_BYTES)
                own = self._converted(map(pickle.loads, taken), encode)
                marks.append(Mark(index=index, count=count, digest=digest, own=own))
        carries = self.carries or self.attributes.has_unsaved_edits()
        is_hidden = self.holder is self.loader or getattr(self.loader, "persistent_workers", False)
        last = self.passes[-1] if self.passes else new_pass([])
        unread = (last["attributes"] or {}) | edited(last)
        now = self.attributes.get()
        has_changed = any(differ(it, unread.get(path, MISSING)) for path, it in now.items())
        return {
            "passes": copy.deepcopy(self.passes),
            "marks": marks,
            "rows": self.rows,
            "carries": carries,
            "leaves_traces": carries or is_hidden or has_changed,
        }
