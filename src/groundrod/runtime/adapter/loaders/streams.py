"""Decide where a resumed run's streams go on, and say if that is not as in an unbroken run."""

from collections.abc import Callable, Collection, Iterator
from itertools import repeat
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from ..compat.loaders import end_workers
from ..safeguards.alarm import Alarm
from .attribute_state import State
from .stream_log import Mark, Pass, StreamLog, StreamPosition, edited, new_pass
from .stream_resume import Journey

_NOTES = {
    "random": "gives other rows each time that it is read, as an unseeded shuffle does. It goes on "
    "after as many as it had given, so a row may come twice or be missed.",
    "unknown": "can't be compared with what it gave before. It goes on after as many rows.",
    "trained": "gives other rows now, and draws on the module. It begins this epoch anew.",
}


class Streams:
    def __init__(self, trainer: Trainer, alarm: Alarm) -> None:
        self._trainer, self._alarm = trainer, alarm
        self._kept: dict[int, object] = {}
        self.expects_other_rows = False  # for a setting has changed
        self.trained: Callable[[], Collection[int]] = set  # the ids of what training had changed

    def unread(self, log: StreamLog, saved: StreamPosition | None) -> None:
        """Lightning has fetched a first batch. A stream that can't give it again keeps its pass."""
        self._kept[id(log)] = log.batches() if saved and saved["carries"] else None
        log.reader.go_on([], repeat(None))  # for it will fetch another as the epoch begins
        if not (saved and saved["carries"]):
            log.forget([])
            log.attributes.undo()
            end_workers(log.loader)

    def set_after_an_epoch(self, log: StreamLog, saved: StreamPosition | None) -> None:
        log.reader.go_on([], None)
        if self._trainer.fit_loop.done:
            log.left = saved
        elif saved and saved["passes"] and saved["leaves_traces"]:
            self._go(log, saved, None)
        elif saved and saved["passes"]:
            log.forget(saved["passes"])
            last = saved["passes"][-1]
            log.attributes.set((last["attributes"] or {}) | edited(last))

    def set_within_an_epoch(
        self, log: StreamLog, saved: StreamPosition | None, own: Any, done: int, same_data: bool
    ) -> None:
        """`own` is the loader's state after `done` items, where `saved` is not known."""
        reader, done = log.reader, done * log.reader.places
        if self._trainer.fit_loop.done:
            log.left = saved
            return
        passes, counts = _of_this_epoch(saved["passes"] if saved else [], reader.epoch, done)
        if saved and passes and same_data and saved["rows"] == log.rows:
            way = saved | {"passes": passes}
        else:
            rows = (saved["rows"], log.rows) if saved and same_data else (1, 1)
            skipped = done * rows[0] // rows[1] if rows[0] and rows[1] else done
            attributes, counts = passes[-1]["attributes"] if passes else {}, [done]
            attributes = (attributes or {}) | (edited(passes[-1]) if passes else {})
            passes = [new_pass([reader.epoch, 0, reader.rank], attributes, done - skipped)]
            mark = Mark(index=0, count=done, digest=0, own=[{"state": own, "changed": None}])
            marks = [mark] if own and same_data and log.holder is log.loader else []
            way = log.position() | {"passes": passes, "marks": marks, "carries": False}
        if batches := self._go(log, way, counts[-1] - passes[-1]["shift"]):
            reader.go_on(counts, batches)
        else:
            reader.go_on([done], log.begin(new_pass([reader.epoch, 0, reader.rank], shift=done)))

    def _go(self, log: StreamLog, saved: StreamPosition, count: int | None) -> Iterator[Any] | None:
        """Return the rest of the pass, if the stream has been brought to its place."""
        module = self._trainer.lightning_module
        parts = {id(self._trainer), *map(id, module.modules()), *self.trained()}
        if is_fed := log.attributes.reaches(parts):
            saved = saved | {"passes": [*map(_without_containers, saved["passes"])]}
        journey = Journey(log, saved, count, self._trainer.is_global_zero)
        self._kept.pop(id(log), None)
        if (verdict := journey.go()) == "same":
            return journey.batches
        if is_fed and verdict != "unknown":
            journey.stay()
            self._trainer.print(f"note: a training stream {_NOTES['trained']}")
            return None
        if verdict == "other" and not self.expects_other_rows:
            self._alarm.error(
                "stream",
                "a training stream gives other rows than it gave before the run stopped, so the "
                "run can't go on at its next row.",
                "the data and the code as they were, or run.checks=warn to skip as many rows",
            )
        else:
            self._trainer.print(f"note: a training stream {_NOTES.get(verdict, _NOTES['unknown'])}")
        journey.go_unchecked()
        return journey.batches


def _without_containers(then: Pass) -> Pass:
    """One of them may be a replay buffer, which must stay as the checkpoint has it."""

    def atoms(state: State | None) -> State:
        return {path: it for path, it in (state or {}).items() if np.isscalar(it) or it is None}

    edits = {count: atoms(it) for count, it in then["edits"].items()}
    return then | {"attributes": atoms(then["attributes"]), "edits": edits}


def _of_this_epoch(passes: list[Pass], seed: int, done: int) -> tuple[list[Pass], list[int]]:
    """Return the passes up to the one with the epoch's batch `done`, and the epoch's counts.

    There are several in an epoch where Lightning cycles through the shorter of two loaders.
    """
    starts = [index for index, it in enumerate(passes) if it["seeds"][:2] == [seed, 0]]
    if not starts:
        return [], []
    counts = [passes[starts[-1]]["count"] + passes[starts[-1]]["shift"]]
    for later in passes[starts[-1] + 1 :]:
        counts += [later["count"]] if sum(counts) < done else []
    kept = passes[: starts[-1] + len(counts)]
    rest = done - sum(counts[:-1])
    return kept, [*counts[:-1], min(rest, counts[-1]) if kept[-1]["ended"] else rest]
