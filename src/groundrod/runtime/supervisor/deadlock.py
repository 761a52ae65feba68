"""Notice that all ranks wait for each other. As long as one of them works, they are only slow."""

import time
from dataclasses import dataclass, replace

from ..common.collectives import Collective, Wait, deadlock_among
from ..common.errors import Refusal
from ..common.processes import usage
from ..common.protocol.messages import Beat

_SECONDS = 10
_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_OF_SILENCE = 4  # after which a rank may be doing anything
_BUSY_CORES, _BUSY_BYTES = 0.1, 20_000  # per second, as in pickling or a transfer


@dataclass
class _Standing:
    beat: Beat
    since: float
    heard: float
    usage: tuple[float, float] | None = None


def _position(beat: Beat) -> object:
    return beat.place, beat.count, beat.wait and (beat.wait.line, beat.wait.awaited)


class DeadlockWatch:
    clock = staticmethod(time.monotonic)

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._standing: dict[int, _Standing] = {}
        self._recent: dict[int, tuple[Collective, ...]] = {}
        self._looked = self.clock()
        self.stuck: dict[int, Wait] = {}  # this supervisor's ranks that have long been waiting

    def hear(self, beat: Beat) -> None:
        now, known = self.clock(), self._standing.get(beat.rank)
        if known and beat.began < known.beat.began:  # the process that has started this rank
            return
        if beat.wait and beat.wait.recent:
            self._recent[beat.rank] = beat.wait.recent
        if known and beat.wait and _position(known.beat) == _position(beat):
            known.heard = now
        else:
            self._standing[beat.rank] = _Standing(beat, now, now)

    def check(self, others: dict[int, Wait]) -> Refusal | None:
        """`others` are the stuck ranks of other supervisors."""
        now = self.clock()
        if (seconds := now - self._looked) < _SECONDS_BETWEEN_LOOKS:
            return None
        self._looked = now
        waits = {rank: self._long_wait(it, seconds) for rank, it in self._standing.items()}
        self.stuck = {
            k: replace(it, recent=self._recent.get(k, ())) for k, it in waits.items() if it
        }
        everyone = others | self.stuck
        return deadlock_among(everyone) if len(everyone) == self._ranks else None

    def _long_wait(self, rank: _Standing, seconds: float) -> Wait | None:
        now, wait = self._looked, rank.beat.wait
        if not wait or now - rank.since < _SECONDS_BETWEEN_LOOKS:
            return None
        # A recorded wait may spin. One that only the stack shows is a wait if the rank is idle.
        works = not wait.awaited and self._is_busy(rank, seconds)
        if works or now - rank.heard > _SECONDS_OF_SILENCE:
            rank.since = now
        return wait if now - rank.since > _SECONDS else None

    def _is_busy(self, rank: _Standing, seconds: float) -> bool:
        pids = [it.beat.pid for it in self._standing.values()]
        before, rank.usage = rank.usage, usage(rank.beat.pid, pids)
        cores, moved = (
            (new - old) / seconds for old, new in zip(before or rank.usage, rank.usage, strict=True)
        )
        return cores > _BUSY_CORES or moved > _BUSY_BYTES
