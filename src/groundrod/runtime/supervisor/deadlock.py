"""Notice that all ranks wait for each other. As long as one of them works, they are only slow."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import Refusal
from ..common.processes import usage
from ..common.protocol.messages import OUTSIDE, Beat

_SECONDS = 10
_SECONDS_BETWEEN_LOOKS = 1
_SECONDS_OF_SILENCE = 4  # after which a rank, or another rank's supervisor, may be doing anything
_BUSY_CORES, _BUSY_BYTES = 0.1, 20_000  # per second, as in a long backward pass or a transfer


def mismatch(lines: Mapping[int, str]) -> Refusal:
    places = "".join(f"\n  rank {rank} is at {lines[rank]}" for rank in sorted(lines))
    own = {rank: line for rank, line in sorted(lines.items()) if not line.endswith(OUTSIDE)}
    if not own:
        cause = "One has had more batches than another, or more backward passes in a batch."
        fix = "equally many on each rank. For a stream, loader(stream, shard=True) sees to that"
    elif len(own) < len(lines):
        cause = f"Rank {min(own)} has called a collective there that another rank has passed by."
        fix = "running that line on every rank, whatever its number and its batch"
    elif len({*own.values()}) == 1:
        cause, fix = "They call that collective with different shapes.", "one shape on all ranks"
    else:
        cause, fix = "They call different collectives.", "the same ones, in the same order"
    return Refusal(f"the ranks wait for each other in different places.{places}\n  {cause}", fix)


@dataclass
class _Wait:
    beat: Beat
    since: float
    heard: float
    usage: tuple[float, float] | None = None


class DeadlockWatch:
    clock = staticmethod(time.monotonic)

    def __init__(self, ranks: int, folder: Path | None) -> None:
        """If each rank has its own supervisor, these tell each other through files in `folder`."""
        self._ranks, self._folder = ranks, folder
        self._waits: dict[int, _Wait] = {}
        self._told: set[int] = set()
        self._others: dict[int, tuple[str, float]] = {}  # each file's text, and when it changed
        self._looked = self.clock()

    def hear(self, beat: Beat) -> None:
        now, known = self.clock(), self._waits.get(beat.rank)
        if known and beat.began < known.beat.began:  # the process that has started this rank
            return
        if known and beat.line and (known.beat.place, known.beat.count) == (beat.place, beat.count):
            known.heard = now
        else:
            self._waits[beat.rank] = _Wait(beat, now, now)

    def check(self) -> Refusal | None:
        now = self.clock()
        if (seconds := now - self._looked) < _SECONDS_BETWEEN_LOOKS:
            return None
        self._looked = now
        stuck = {rank: w.beat.line for rank, w in self._waits.items() if self._is_stuck(w, seconds)}
        if self._folder:
            stuck = self._exchange(self._folder, stuck)
        return mismatch(stuck) if len(stuck) == self._ranks else None

    def _is_stuck(self, wait: _Wait, seconds: float) -> bool:
        now = self._looked
        if not wait.beat.line or now - wait.since < _SECONDS_BETWEEN_LOOKS:
            return False
        before, wait.usage = wait.usage, usage(wait.beat.pid)
        cores, moved = (
            (new - old) / seconds for old, new in zip(before or wait.usage, wait.usage, strict=True)
        )
        if cores > _BUSY_CORES or moved > _BUSY_BYTES or now - wait.heard > _SECONDS_OF_SILENCE:
            wait.since = now
        return now - wait.since > _SECONDS

    def _exchange(self, folder: Path, own: dict[int, str]) -> dict[int, str]:
        """Add the other stuck ranks. A file counts only while its supervisor keeps changing it."""
        with suppress(OSError):
            for rank in self._told - own.keys():
                (folder / f".waiting-{rank}").unlink()
            self._told = set(own)
            for rank, line in own.items():
                (folder / f".waiting-{rank}").write_text(
                    f"{self._looked} {line}", "utf-8", "replace"
                )
        stuck = dict(own)
        for rank in range(self._ranks) if own else ():
            with suppress(OSError):
                text = (folder / f".waiting-{rank}").read_text("utf-8", "replace")
                known, changed = self._others.get(rank, (text, -float("inf")))
                self._others[rank] = text, (changed := changed if text == known else self._looked)
                if text and self._looked - changed < _SECONDS_OF_SILENCE:
                    stuck.setdefault(rank, text.partition(" ")[2])
        return stuck
