"""Notice a rank that has died or is stuck, and leave alone one that is only slow."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from ..planning.children import usage

# starting: up to the first batch's end. stepping: from one training batch to the next.
Phase = Literal["starting", "stepping", "between", "ended"]
STACK_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)

_LENIENCE = 10
_BUSY_CORES, _BUSY_BYTES = 0.2, 5000  # per second; the beats themselves are about 1,000 bytes
_WAITS_FOR_OTHERS = ("distributed", "run_backward", "strategies")


@dataclass
class Beat:
    rank: int
    pid: int
    began: float  # of two processes that claim a rank, the later one has taken over
    count: int = 0
    phase: Phase = "starting"
    place: int = 0  # a hash of its stack
    compiling: bool = False
    stack: str = ""  # only on request


@dataclass
class _Rank:
    beat: Beat
    advanced: float
    moved: float  # when its stack last changed
    usage: tuple[float, float] | None = None

    @property
    def stepping(self) -> bool:
        return self.beat.phase == "stepping" and not self.beat.compiling


class Watchdog:
    def __init__(self, timeout: float | None) -> None:
        self.shared: Path | None = None  # touched by the supervisors of a run's other ranks
        self.stalled_at: float | None = None  # from then on, the ranks send their stacks
        self._timeout = timeout
        self._ranks: dict[int, _Rank] = {}
        self._now = self._excused = self._touched = 0.0  # on a clock that skips sleep and Ctrl-Z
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

    def check(self) -> str | None:
        """Returns what is wrong, or None."""
        seconds = time.monotonic() - self._checked
        if seconds < 0.5:
            return None
        self._checked += seconds
        self._now += min(seconds, 1)
        if death := self.death():
            return death
        if not (self._timeout and (quiet := self._stalled(self._timeout, seconds))):
            self.stalled_at = None
            return None
        self.stalled_at = self.stalled_at or self._now
        return self._describe_stall(quiet) if self._now - self.stalled_at > 1.4 else None

    def death(self) -> str | None:
        """Rank 0 comes last, because Lightning kills it when another has died."""
        for number, rank in sorted(self._ranks.items(), reverse=True):
            if rank.beat.phase != "ended" and not _alive(rank.beat.pid):
                return f"rank {number} was killed or crashed, perhaps for lack of memory."
        return None

    def _excuse(self) -> None:
        """Ranks wait for each other, so slow but healthy work in one excuses all."""
        self._excused = self._now
        if self.shared:
            with suppress(OSError):
                self.shared.touch()

    def _stalled(self, timeout: float, seconds: float) -> float | None:
        ranks = self._ranks.values()
        for rank in ranks:
            before = rank.usage
            slow = not rank.stepping and self._now - rank.advanced > 0.6
            # Not while it sends its stack, which would look like work.
            rank.usage = usage(rank.beat.pid) if slow and not self.stalled_at else None
            if before and rank.usage:
                computing = abs(rank.usage[0] - before[0]) > _BUSY_CORES * seconds
                spinning = self._now - rank.moved > _LENIENCE * timeout
                if (computing and not spinning) or rank.usage[1] - before[1] > _BUSY_BYTES:
                    self._excuse()
        with suppress(OSError):
            if self.shared and (touched := self.shared.stat().st_mtime) != self._touched:
                self._touched, self._excused = touched, self._now

        def quiet(rank: _Rank) -> float:
            return self._now - max(rank.advanced, self._excused)

        if any(rank.beat.phase == "starting" for rank in ranks):
            timeout *= _LENIENCE
        # A hogwild worker can be stuck while the others go on.
        longest = max([min(map(quiet, ranks)), *(quiet(rank) for rank in ranks if rank.stepping)])
        return longest if longest > timeout else None

    def _describe_stall(self, seconds: float) -> str:
        stacks, suspects = [], []
        for number, rank in sorted(self._ranks.items()):
            if not _alive(rank.beat.pid):
                continue
            stack = rank.beat.stack.rstrip()
            silent = not stack
            innermost = "".join(stack.rpartition('  File "')[2].splitlines()[:1])
            stood_still = self._now - rank.advanced >= seconds
            if stood_still and not any(name in innermost for name in _WAITS_FOR_OTHERS):
                suspects.append(number)
            if silent or "_try_get_data" in stack:
                _dump_stacks(rank.beat.pid, of_children=not silent)
            if silent:
                stack = "  It does not answer: it is suspended, or stuck outside Python."
            stacks.append(f"rank {number} (pid {rank.beat.pid}):\n{stack}")
        who = ", ".join(f"rank {number}" for number in suspects or sorted(self._ranks))
        return "\n".join(
            [
                f"{who} stalled: no progress for {seconds:.0f} s. Each rank's stack:",
                *stacks,
                f"If {who} was only slow, raise run.stall_timeout, or set it to null.",
            ]
        )


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _dump_stacks(pid: int, of_children: bool) -> None:
    """faulthandler prints these, even where no Python thread can run."""
    if STACK_SIGNAL:
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            for each in process.children(recursive=True) if of_children else [process]:
                if of_children and "LOCAL_RANK" in each.environ().keys() - process.environ().keys():
                    continue  # a further rank, not a loader worker
                os.kill(each.pid, STACK_SIGNAL)
                each.resume()
                time.sleep(0.1)
