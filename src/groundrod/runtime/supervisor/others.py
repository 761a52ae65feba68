"""What a supervisor makes of the other ranks' supervisors. Rank 0's judges for all."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..common.collectives import Wait
from ..common.errors import Refusal
from ..common.planning.cluster import Cluster, find_cluster
from ..common.protocol.messages import Blame, Crash, Failed
from .link import Answer, Failure, Hub, Spoke
from .shutdown import Shutdown, Verdict
from .suspects import Suspect

_SECONDS_OF_SILENCE = 20  # after which a machine counts as lost
_SECONDS_TO_ARRIVE = 5  # between the first supervisor's start and the last one's
_SECONDS_TO_START = 300  # as for the ranks' own meeting
_SECONDS_TO_RECORD = 15  # for rank 0's, before a launcher sees another fail and ends it


@dataclass
class Standing:
    """Of some ranks: what the watchdogs have seen."""

    busy: int = 0
    suspects: dict[int, Suspect] = field(default_factory=dict)
    stuck: dict[int, Wait] = field(default_factory=dict)
    mismatched: dict[int, str] = field(default_factory=dict)


class Others:
    """Without a launcher there are none."""

    judges = True  # whether this supervisor decides that ranks have stalled
    exist = has_left = False
    address: tuple[str, int] | None = None  # at which they reach this one

    def exchange(self, own: Standing, shutdown: Shutdown, patient: bool) -> Standing:
        """Return the others' standing, and pass their failures on. It doesn't wait for them."""
        return Standing()

    def also_try(self, address: tuple[str, int]) -> None:
        pass

    def share_the_run(self, token: str) -> None:
        """Rank 0 has settled with `run.remote`."""

    def wait_for_the_run(self) -> str:
        return ""

    def announce(self, verdict: Verdict) -> None:
        """This supervisor's job is over."""

    def leave(self, must_hurry: Callable[[], bool]) -> None:
        pass


class _Silence:
    """Times it on a clock that skips sleep and Ctrl-Z."""

    def __init__(self) -> None:
        self._now, self._ticked = 0.0, time.monotonic()
        self._heard: dict[int, tuple[int, float]] = {}

    def too_long(self, counts: dict[int, int]) -> list[int]:
        before, self._ticked = self._ticked, time.monotonic()
        self._now += min(self._ticked - before, 1)
        for rank, count in counts.items():
            if rank not in self._heard or count != self._heard[rank][0]:
                self._heard[rank] = count, self._now
        return [it for it in counts if self._now - self._heard[it][1] > _SECONDS_OF_SILENCE]


def _lost(rank: int, host: str, is_gone: bool) -> str:
    how = "was killed" if is_gone else f"has not answered for {_SECONDS_OF_SILENCE} s"
    cause = "perhaps for lack of memory" if is_gone else "so its machine or its network is down"
    return f"rank {rank} on {host} {how}, {cause}."


def _wait_until(is_done: Callable[[], object], deadline: float) -> None:
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.02)


class _AsFirst(Others):
    exist = True

    def __init__(self, cluster: Cluster) -> None:
        self._hub, self._further = Hub(cluster), cluster.processes - 1
        self._began, self._silence = time.monotonic(), _Silence()
        self._noted: set[object] = set()
        self.address = self._hub.address

    def exchange(self, own: Standing, shutdown: Shutdown, patient: bool) -> Standing:
        hub, theirs = self._hub, Standing()
        gone, reports = set(hub.gone), dict(hub.reports)
        silent = [] if patient else self._silence.too_long(dict(hub.counts))
        for rank, report in reports.items():
            theirs.busy += report.busy
            theirs.suspects |= {rank: report.suspect} if report.suspect else {}
            theirs.stuck |= {rank: report.stuck} if report.stuck else {}
            theirs.mismatched |= {rank: report.mismatched} if report.mismatched else {}
            failure = report.failure
            if not (failure or report.stopped or report.finished) and rank in (*gone, *silent):
                failure = Failure(
                    _lost(rank, report.host, rank in gone), None, False, Blame.SYMPTOM, 1
                )
            if failure and (rank, failure) not in self._noted:
                self._noted.add((rank, failure))
                _fail(shutdown, failure, f"rank {rank} on {report.host}")
            elif report.stopped and not shutdown.requested:
                shutdown.halt(None)
        hub.answer = replace(hub.answer, busy=own.busy + theirs.busy)
        if (failed := shutdown.nearest) and failed.blame < Blame.ECHO:  # before a save has ended
            self.announce(shutdown.verdict(opened=True))
        return theirs

    def announce(self, verdict: Verdict) -> None:
        cause = str(verdict.error).partition("\n")[0] if verdict.error else None
        self._hub.answer = replace(self._hub.answer, exit_code=verdict.exit_code, cause=cause)

    def share_the_run(self, token: str) -> None:
        self._hub.answer = replace(self._hub.answer, remote=token)

    def leave(self, must_hurry: Callable[[], bool]) -> None:
        hub, self.has_left = self._hub, True
        deadline = max(self._began + _SECONDS_TO_ARRIVE, time.monotonic() + 1)
        _wait_until(lambda: len(hub.told | hub.gone) == self._further or must_hurry(), deadline)
        hub.close()


def _fail(shutdown: Shutdown, failure: Failure, who: str) -> None:
    problem = failure.problem
    if not problem.startswith(("rank ", "the ranks ")):
        problem = f"{who}: {problem}"
    error = Refusal(problem, failure.fix) if failure.is_refusal else problem
    crash = Crash(None, problem, failure.fix, False, failure.step)
    shutdown.fail(error, failure.blame, failure.exit_code, crash)


class _AsFurther(Others):
    judges, exist = False, True

    def __init__(self, cluster: Cluster) -> None:
        self._spoke, self._rank, self._host = Spoke(cluster), cluster.rank, cluster.first_host
        self._began, self._silence = time.monotonic(), _Silence()
        self._has_heard_the_end = False

    def also_try(self, address: tuple[str, int]) -> None:
        self._spoke.addresses = [address, *self._spoke.addresses]

    def wait_for_the_run(self) -> str:
        spoke = self._spoke
        _wait_until(lambda: spoke.count, self._began + _SECONDS_TO_START)
        while spoke.count and spoke.answer.remote is None and spoke.answer.exit_code is None:
            if spoke.is_closed or self._silence.too_long({0: spoke.count}):
                break
            time.sleep(0.02)
        if (token := spoke.answer.remote) is None:
            self._has_heard_the_end, cause = True, spoke.answer.cause
            raise Refusal(
                f"rank 0 says: {cause}" if cause else f"rank 0 on {self._host} is not there."
            )
        return token

    def exchange(self, own: Standing, shutdown: Shutdown, patient: bool) -> Standing:
        spoke, rank = self._spoke, self._rank
        self.judges = not spoke.count  # rank 0's has never been reached
        if not (shutdown.requested or rank in own.mismatched):
            self._report(shutdown.nearest)
        spoke.update(
            busy=own.busy,
            suspect=own.suspects.get(rank),
            stuck=own.stuck.get(rank),
            mismatched=own.mismatched.get(rank),
        )
        is_closed, answer = spoke.is_closed, spoke.answer
        silent = spoke.count and not patient and self._silence.too_long({0: spoke.count})
        if not self._has_heard_the_end and (answer.exit_code is not None or is_closed or silent):
            self._has_heard_the_end = True
            self._follow(answer, shutdown, is_closed)
        return Standing(answer.busy)

    def _follow(self, answer: Answer, shutdown: Shutdown, is_closed: bool) -> None:
        if answer.exit_code is None:
            shutdown.fail(_lost(0, self._host, is_closed), Blame.SYMPTOM)
        elif answer.cause:
            shutdown.fail(f"the run has failed, as rank 0 says: {answer.cause}", Blame.RUMOUR)
        elif answer.exit_code == 0:
            shutdown.finish()
        elif not shutdown.requested:
            shutdown.halt(None)

    def _report(self, failed: Failed | None) -> None:
        if failed and failed.blame != Blame.RUMOUR:
            error, step = failed.error, failed.crash.step if failed.crash else None
            words = (error.problem, error.fix) if isinstance(error, Refusal) else (error, None)
            failure = Failure(
                *words, isinstance(error, Refusal), failed.blame, failed.exit_code, step
            )
            self._spoke.update(now=failure != self._spoke.report.failure, failure=failure)

    def announce(self, verdict: Verdict) -> None:
        spoke = self._spoke
        if verdict.status == "failed" and not (spoke.report.failure or self._has_heard_the_end):
            blame = Blame.REFUSAL if isinstance(verdict.error, Refusal) else Blame.CAUSE
            self._report(Failed(verdict.error or "it failed", blame, None, verdict.exit_code))
        finished = verdict.exit_code == 0
        spoke.update(now=True, finished=finished, stopped=not finished, stuck=None, suspect=None)

    def leave(self, must_hurry: Callable[[], bool]) -> None:
        """Stay as long as rank 0's does. Launchers end the rest soon after a process has left."""
        spoke, self.has_left = self._spoke, True
        _wait_until(lambda: spoke.count or must_hurry(), self._began + _SECONDS_TO_ARRIVE)
        sent = spoke.count + 2  # one may have been under way
        waits = spoke.answer.remote is not None or not spoke.report.stopped  # for the last upload
        deadline = float("inf") if waits else time.monotonic() + _SECONDS_TO_RECORD

        def may_leave() -> object:
            hurries = must_hurry() and spoke.count >= sent
            return spoke.is_closed or hurries or self._silence.too_long({0: spoke.count})

        _wait_until(may_leave, deadline if spoke.count else 0)
        spoke.close()


@contextmanager
def among_others() -> Iterator[Others]:
    """Enter this before anything can be refused, so that the others hear of that too."""
    if not ((cluster := find_cluster()) and cluster.starts_ranks):
        yield Others()
        return
    others = _AsFurther(cluster) if cluster.rank else _AsFirst(cluster)
    try:
        yield others
    except BaseException as error:
        interrupted = Verdict("interrupted", 128 + signal.SIGINT)
        failed = Verdict("failed", 2, error if isinstance(error, Refusal) else repr(error))
        others.announce(failed if isinstance(error, Exception) else interrupted)
        others.leave(lambda: False)
        raise
    if not others.has_left:  # with nothing to do. A late rank must not meet the next launch.
        others.announce(Verdict("finished", 0))
        others.leave(lambda: False)
