"""The search for deadlocks, on a clock that the test turns."""

from collections import Counter

import pytest

from groundrod.runtime.common.collectives import Collective, Wait
from groundrod.runtime.common.protocol.messages import Beat
from groundrod.runtime.supervisor import deadlock
from groundrod.runtime.supervisor.deadlock import DeadlockWatch


@pytest.fixture
def passed(monkeypatch):
    """Seconds on the clock, and the CPU seconds of each pid."""
    passed = Counter()
    monkeypatch.setattr(DeadlockWatch, "clock", staticmethod(lambda: passed["clock"]))
    monkeypatch.setattr(deadlock, "usage", lambda pid, ranks: (passed[pid], 0))
    return passed


def waits(rank, count=0):
    return Beat(rank, pid=rank, began=0, count=count, wait=Wait(f"mine.py:{10 + rank}"))


def first_alarm(passed, watches, each_second):
    """Rank N's beats go to watch N, or all to the only one."""
    for second in range(1, 60):
        passed["clock"] += 1
        for beat in each_second(second):
            watches[beat.rank % len(watches)].hear(beat)
        for watch in watches:
            if refusal := watch.check({k: v for it in watches[1:] for k, v in it.stuck.items()}):
                return second, str(refusal)
    return None


@pytest.mark.parametrize("launcher", [False, True])
def test_ranks_that_all_wait_are_named_after_ten_seconds(passed, launcher):
    watches = [DeadlockWatch(2) for _ in range(1 + launcher)]
    second, text = first_alarm(passed, watches, lambda _: [waits(0), waits(1)])
    assert 10 < second < 15
    assert "rank 0 is at mine.py:10\n  rank 1 is at mine.py:11" in text


@pytest.mark.parametrize("other", ["works", "advances", "computes", "is silent"])
def test_one_rank_that_may_be_at_work_is_no_deadlock(passed, other):
    def each_second(second):
        passed[1] += other == "computes"
        beats = {
            "works": [Beat(1, pid=1, began=0)],
            "advances": [waits(1, count=second // 5)],
            "computes": [waits(1)],
            "is silent": [waits(1)] * (second == 1),
        }
        return [waits(0), *beats[other]]

    assert first_alarm(passed, [DeadlockWatch(2)], each_second) is None


def recorded(rank, awaited, *kinds):
    """It has begun collectives of these kinds, and waits for the one of that number."""
    recent = [Collective("all", 2, n, it, f"mine.py:{n}{rank}") for n, it in enumerate(kinds, 1)]
    wait = Wait(recent[awaited - 1].line, recent[awaited - 1], (*recent,))
    return Beat(rank, pid=rank, began=0, wait=wait)


def spinning(passed, *beats):
    def each_second(second):
        passed.update({0: 1, 1: 1})
        return beats

    return first_alarm(passed, [DeadlockWatch(2)], each_second)


def test_ranks_that_spin_and_have_run_ahead_are_named_where_they_first_differed(passed):
    second, text = spinning(passed, recorded(0, 3, *"abcc"), recorded(1, 3, *"accc"))
    assert second < 15
    assert "rank 0 is at mine.py:20\n  rank 1 is at mine.py:21" in text


def test_a_collective_that_all_have_begun_is_only_slow(passed):
    assert spinning(passed, recorded(0, 2, *"abc"), recorded(1, 2, *"ab")) is None


def test_collectives_of_different_groups_wait_for_each_other(passed):
    other = Collective("other", 2, 1, "a", "mine.py:7")
    beat = Beat(1, pid=1, began=0, wait=Wait(other.line, other, (other,)))
    assert "rank 1 is at mine.py:7" in spinning(passed, recorded(0, 1, "a"), beat)[1]


def test_ranks_that_are_all_in_one_long_call_are_only_slow(passed):
    beats = [Beat(rank, pid=rank, began=0, wait=Wait("mine.py:3")) for rank in range(2)]
    assert first_alarm(passed, [DeadlockWatch(2)], lambda _: beats) is None
