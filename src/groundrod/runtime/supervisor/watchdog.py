"""Notice a rank that has died or is stuck, and leave alone one that is only slow."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from ..common.processes import STACK_SIGNAL, UNREADABLE, environment_of, is_alive, usage
from ..common.protocol.messages import Beat
from . import suspects
from .suspects import Suspect

_LENIENCE = 10
_SECONDS_FOR_STACKS, _SECONDS_FOR_OTHER_SUPERVISORS = 1.4, 2
_BUSY_CORES, _BUSY_BYTES = 0.2, 5000  # per second; the beats themselves are about 1,000 bytes


@dataclass
class _Rank:
    beat: Beat
    advanced: float
    moved: float  # when its stack last changed
    usage: tuple[float, float] | None = None

    @property
    def stepping(self) -> bool:
        return self.beat.phase == "stepping" and self.beat.activity != "compiling"


class Watchdog:
    def __init__(self, timeout: float | None) -> None:
        self.judges = True  # or else leaves a stall to another supervisor
        self.busy = self._busy_elsewhere = 0  # these grow while a rank does something slow
        self.suspects: dict[int, Suspect] = {}
        self.stalled_at: float | None = None  # from then on, the ranks send their stacks
        self.debugged: set[int] = set()  # the processes that a debugger holds
        self._timeout = timeout
        self._ranks: dict[int, _Rank] = {}
        self._now = self._excused = 0.0  # on a clock that skips sleep and Ctrl-Z
        self._checked = time.monotonic()

    def hear(self, beat: Beat) -> None:
        now, known = self._now, self._ranks.get(beat.rank)
        if known is None or beat.began > known.beat.began:
            self._ranks[beat.rank] = _Rank(beat, now, now)
        elif beat.began == known.beat.began and beat.count >= known.beat.count:
            if beat.count > known.beat.count:
                known.advanced = now
                if not known.stepping:
                    self._excuse()
            if (beat.count, beat.place) != (known.beat.count, known.beat.place):
                known.moved = now
            known.beat = beat

    def check(self, theirs: Mapping[int, Suspect] | None = None) -> str | None:
        """Return what is wrong, or None. `theirs` is of other supervisors, if there are any."""
        seconds = time.monotonic() - self._checked
        if seconds < 0.5:
            return None
        self._checked += seconds
        self._now += min(seconds, 1)
        if death := self.death():
            return death
        if any(map(is_alive, self.debugged)):
            self._excuse()
        quiet = self._stalled(self._timeout, seconds) if self._timeout else None
        if not (self._timeout and (quiet or theirs)):
            self.stalled_at, self.suspects = None, {}
            return None
        self.stalled_at = self.stalled_at or self._now
        if (waited := self._now - self.stalled_at) <= _SECONDS_FOR_STACKS:
            return None
        self.suspects = self.suspects or self._suspects(self._timeout, quiet or 0)
        if theirs is not None and waited <= _SECONDS_FOR_STACKS + _SECONDS_FOR_OTHER_SUPERVISORS:
            return None
        found = {**(theirs or {}), **self.suspects}
        return self._describe_stall(found) if found and self.judges else None

    def death(self) -> str | None:
        """Name a rank that has died. Rank 0 comes last: Lightning kills it after another."""
        for number, rank in sorted(self._ranks.items(), reverse=True):
            if rank.beat.phase != "ended" and not is_alive(rank.beat.pid):
                return f"rank {number} was killed or crashed, perhaps for lack of memory."
        return None

    def is_alive(self, rank: int) -> bool:
        return is_alive(self._ranks[rank].beat.pid)

    def _excuse(self) -> None:
        """Count all ranks as advancing, because they may be waiting for one that is at work."""
        self._excused, self.busy = self._now, self.busy + 1

    def hear_others(self, busy: int) -> None:
        if busy != self._busy_elsewhere:
            self._busy_elsewhere, self._excused = busy, self._now

    def _stalled(self, timeout: float, seconds: float) -> float | None:
        ranks = self._ranks.values()
        pids = [rank.beat.pid for rank in ranks]
        for rank in ranks:
            before = rank.usage
            # One that waits for other ranks may spin.
            slow = not (rank.stepping or rank.beat.wait) and self._now - rank.advanced > 0.6
            # Not while it sends its stack, which would look like work.
            rank.usage = usage(rank.beat.pid, pids) if slow and not self.stalled_at else None
            if before and rank.usage:
                computing = abs(rank.usage[0] - before[0]) > _BUSY_CORES * seconds
                spinning = self._now - rank.moved > _LENIENCE * timeout
                if (computing and not spinning) or rank.usage[1] - before[1] > _BUSY_BYTES:
                    self._excuse()

        def quiet(rank: _Rank) -> float:
            return self._now - max(rank.advanced, self._excused)

        if any(rank.beat.phase == "starting" for rank in ranks):
            timeout *= _LENIENCE
        # A hogwild worker can be stuck while the others go on.
        longest = max([min(map(quiet, ranks)), *(quiet(rank) for rank in ranks if rank.stepping)])
        return longest if longest > timeout else None

    def _describe_stall(self, found: dict[int, Suspect]) -> str:
        return suspects.describe(found)

    def _suspects(self, timeout: float, quiet: float) -> dict[int, Suspect]:
        found = {}
        for number, rank in self._ranks.items():
            if is_alive(rank.beat.pid):
                still = self._now - rank.advanced > timeout
                found[number] = suspects.suspect(rank.beat, still, quiet)
                if not rank.beat.stack or rank.beat.activity == "waiting for data":
                    self._show_stacks(rank.beat)
        return found

    def _show_stacks(self, beat: Beat) -> None:
        _dump_stacks(beat.pid, of_children=bool(beat.stack))


def _dump_stacks(pid: int, of_children: bool) -> None:
    """Have faulthandler print stacks, which it can even where no Python thread can run."""
    if STACK_SIGNAL:
        with suppress(*UNREADABLE):
            process = psutil.Process(pid)
            for each in process.children(recursive=True) if of_children else [process]:
                if "LOCAL_RANK" in environment_of(each).keys() - environment_of(process).keys():
                    continue  # a further rank, not a loader worker
                os.kill(each.pid, STACK_SIGNAL)
                each.resume()
                time.sleep(0.1)
