"""Say where a rank waits for the others, and notice collectives that the backend has mispaired."""

import time
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from traceback import FrameSummary

from torch import distributed

from ...common.collectives import OUTSIDE, Collective, Wait, first_difference, mismatch
from ...common.user_code import STARTS_OF_A_STACK, users_line
from ...parallel import peers
from ..compat import flight_recorder
from ..compat.flight_recorder import Record
from .alarm import Alarm

_SECONDS_BEFORE_READING = 1
_NEARBY = 32  # collectives before and after the one that is awaited
_MOST_UNCOMPARED = 1000  # half of what torch keeps
_STAGES = {  # by a function on the stack; the first that is there counts
    "backward": "the backward pass of a training step",
    "save_checkpoint": "the saving of a checkpoint",
    "training_step": "the start of a training step",
    "before_batch": "the gap between two training steps",
    "before_validation": "the start of validation",
    "after_validation_batches": "the end of validation's batches",
    "after_validation_hooks": "the end of validation, after on_validation_epoch_end",
    "before_epoch_hooks": "the end of an epoch's batches",
    "before_monitors": "the end of an epoch, after on_train_epoch_end",
}


def waiting_place(frames: Sequence[FrameSummary]) -> str:
    """Say where a rank waits: at the user's line, or else in which part of the loop."""
    names = [frame.name for frame in frames] or ["backward"]  # in one of autograd's threads
    if line := users_line(frames):
        return line
    stage = next((words for name, words in _STAGES.items() if name in names), "the Trainer's loop")
    return f"{stage}, {OUTSIDE}"


def _placed(record: Record) -> Collective:
    own = takewhile(lambda it: it.name not in STARTS_OF_A_STACK, record.stack())
    return replace(record.collective, line=waiting_place([*own][::-1]))


class Waiting:
    """For the heartbeat's thread. Under NCCL a rank has left the line at which it waits."""

    def __init__(self) -> None:
        self._progress: list[tuple[int, int]] = []
        self._since = 0.0
        self._recorded: Wait | None = None

    def look(self, blocked_at: str | None) -> Wait | None:
        """`blocked_at` is the place of a call that blocks before torch has recorded anything."""
        if (progress := flight_recorder.progress()) != self._progress:
            self._progress, self._since, self._recorded = progress, time.monotonic(), None
        if not (blocked_at or any(queued > ended for queued, ended in progress)):
            return None
        if not self._recorded and time.monotonic() - self._since > _SECONDS_BEFORE_READING:
            self._recorded = _recorded_wait()
        wait = self._recorded or Wait("")
        if not (line := wait.line or blocked_at):
            return None
        self._recorded = self._recorded and replace(wait, recent=())  # or it would look like work
        return replace(wait, line=line)


def _recorded_wait() -> Wait:
    records = flight_recorder.records(stacks=True)
    groups, recent = defaultdict(list), []
    for record in records:
        groups[record.collective.group].append(record)
    for each in groups.values():
        at = next((number for number, it in enumerate(each) if not it.is_done), len(each))
        recent += [*each[max(0, at - _NEARBY) : at + _NEARBY], each[-1]]
    awaited = next((_placed(it) for it in records if not it.is_done), None)
    return Wait(awaited.line if awaited else "", awaited, tuple(map(_placed, recent)))


class SameCollectives:
    """Compares the ranks' collectives afterwards. gloo's are compared as they are called."""

    def __init__(self, alarm: Alarm) -> None:
        self._alarm, self._on = alarm, distributed.get_backend() != "gloo"
        self._compared: dict[str, int] = {}
        self._begun = self._rounds = 0

    def before_batch(self) -> None:
        self._rounds += 1
        many = self._on and flight_recorder.collectives_begun() - self._begun > _MOST_UNCOMPARED
        if many or self._rounds.bit_count() == 1:
            self.compare()

    def compare(self) -> None:
        """All ranks call this together."""
        if not self._on:
            return
        self._begun, sums = flight_recorder.collectives_begun(), dict[str, int]()
        for each in (it.collective for it in flight_recorder.records(False, only_of_devices=True)):
            if each.number > self._compared.get(each.group, 0):
                sums[each.group] = zlib.crc32(each.kind.encode(), sums.get(each.group, 0))
                self._compared[each.group] = each.number
        ranks = peers.gather((self._begun, sums))
        known = {(group, it) for _, theirs in ranks for group, it in theirs.items()}
        if len(known) > len(dict(known)) or len({begun for begun, _ in ranks}) > 1:
            self._name_the_difference()

    def _name_the_difference(self) -> None:
        own = [*map(_placed, flight_recorder.records(stacks=True, only_of_devices=True))]
        ranks = dict(enumerate(peers.gather(own)))
        if lines := first_difference(ranks) or _unanswered(ranks):
            self._on, found = False, mismatch(lines)
            self._alarm.error("collectives", found.problem, found.fix or "", None)


def _unanswered(ranks: dict[int, list[Collective]]) -> dict[int, str]:
    """Some ranks have called one more. It may have been paired with a later one of its kind."""
    lasts = [it[-1].number if it else 0 for it in ranks.values()]
    if len(set(lasts)) == 1:
        return {}
    by_line = {rank: [replace(it, kind=it.line) for it in own] for rank, own in ranks.items()}
    here = f"the gap between two training steps, {OUTSIDE}"
    ahead = {rank: own[-1].line for rank, own in ranks.items() if lasts[rank] > min(lasts)}
    return first_difference(by_line) or dict.fromkeys(ranks, here) | ahead
