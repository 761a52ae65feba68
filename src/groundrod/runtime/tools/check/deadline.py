"""Notice a take that hangs."""

from ...common.processes import usage
from ...common.protocol.messages import Beat, Crash
from ...common.user_code import place_in
from ...supervisor.suspects import Suspect
from ...supervisor.watchdog import Watchdog

_SHARE_IF_IDLE = 0.25  # of the deadline, once batches have run
_LENIENCE_FOR_DOWNLOADS = 30
_BUSY_CORES, _BUSY_BYTES = 0.1, 50_000  # per second


class Deadline(Watchdog):
    """Allows so many seconds for each batch, and for the set-up. A download gets longer."""

    hang: Crash | None = None
    _worked = _downloaded = _cpu = _moved = 0.0
    _idle = False

    def waiting_places(self) -> dict[int, str]:
        waits = {number: rank.beat.wait for number, rank in self._ranks.items()}
        return {number: wait.line if wait else "" for number, wait in waits.items()}

    def _stalled(self, timeout: float, seconds: float) -> float | None:
        now, beats = self._now, [it.beat for it in self._ranks.values()]
        quiet = now - max(it.advanced for it in self._ranks.values())
        if not self.stalled_at:  # from then on, sending the stacks would look like work
            cpu, moved = (sum(it) for it in zip(*(usage(it.pid) for it in beats), strict=True))
            starting = all(it.phase == "starting" for it in beats)
            if starting or abs(cpu - self._cpu) > _BUSY_CORES * seconds:
                self._worked = now
            # Before its first sign of life a new process is importing torch.
            loads = moved - self._moved > _BUSY_BYTES * seconds or not all(it.began for it in beats)
            if starting and loads and quiet < _LENIENCE_FOR_DOWNLOADS * timeout:
                self._downloaded = now
            self._cpu, self._moved = cpu, moved
        self._idle = min(quiet, now - self._worked) > timeout * _SHARE_IF_IDLE
        return quiet if self._idle or min(quiet, now - self._downloaded) > timeout else None

    def _show_stacks(self, beat: Beat) -> None:
        pass

    def _describe_stall(self, found: dict[int, Suspect]) -> str:
        seconds = max(it.seconds for it in found.values())
        beats = (it.beat for it in self._ranks.values())
        beat = min(beats, key=lambda it: (bool(it.wait), not it.users_line))  # not one that waits
        where, doing = (
            place_in(beat.users_line),
            "did nothing" if self._idle else "finished no batch",
        )
        problem = f"It hung: it {doing} for {seconds:.0f} s"
        if beat.activity == "waiting for data":
            where, problem = where or "data", f"{problem}, while it waited for a loader worker"
        fix = "looking for what it waits for. If it is only slow, a longer --deadline"
        self.hang = Crash(where, f"{problem}.", fix, False)
        return problem
