"""Each situation under each strategy, compared with one process."""

import os
from pathlib import Path

import pytest

import plain_modules
from situations import SITUATIONS, Outcome, judge, needs_one_process, settings
from warm import baseline, linux, run_command, summary

pytestmark = linux
# `make situations` runs them all under ddp and ddp_spawn, which take far longer to start.
STARTED_ANEW = {"ddp": ("SubsetSampler", "StateInPrepareData"), "ddp_spawn": ("Augmentation",)}
SLOW = ("GathersOnRankZero", "SlowRank")
# `make test` runs every situation on two forked ranks, and beside those these.
QUICK = {
    ("ddp_fork", 3): ("Ordinary", "OddRows", "Unsynced", "NoLoss"),
    ("hogwild", 2): ("Ordinary", "OwnBatchSampler", "Unsynced", "QuasiNewton", "GathersOnRankZero"),
    ("ddp", 2): ("SubsetSampler",),
}


def rows():
    for situation in SITUATIONS:
        runs = [("ddp_fork", 2)] + [("ddp_fork", 3)] * (situation.module not in SLOW)
        runs += [("hogwild", 2)] * (situation.under_hogwild is not None)
        runs += [(name, 2) for name, chosen in STARTED_ANEW.items() if situation.module in chosen]
        for strategy, ranks in runs:
            name, run = situation.module, (strategy, ranks)
            quick = run == ("ddp_fork", 2) or name in QUICK.get(run, ())
            marks = [] if quick else [pytest.mark.thorough]
            marks += [pytest.mark.preloaded] * (strategy in STARTED_ANEW)
            yield pytest.param(situation, *run, id=f"{name}-{strategy}-{ranks}", marks=marks)


def on_one_process(situation, ranks):
    words = settings(situation, "single", ranks, "single")
    baseline("single", *(word for word in words if not word.startswith("run.dir=")))
    return Outcome.read(0, "", "single")


def train(situation, strategy, ranks):
    words = ["train", *settings(situation, strategy, ranks, strategy)]
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)])
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)  # for the ranks that are started anew
    return Outcome.read(*run_command(*words, deadline=200), strategy)


@pytest.mark.parametrize(("situation", "strategy", "ranks"), list(rows()))
def test_situation(situation, strategy, ranks, hurried_deadlocks, monkeypatch):
    slow = plain_modules.SlowRank
    monkeypatch.setattr(slow, "seconds", slow.seconds / hurried_deadlocks)
    alone = on_one_process(situation, ranks) if needs_one_process(situation, strategy) else None
    judge(situation, strategy, ours := train(situation, strategy, ranks), alone)
    assert not summary(strategy)["warnings"], ours.output
    assert len(ours.ranks) == (ranks if ours.code == 0 else 0)
