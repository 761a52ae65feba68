"""Each situation under each strategy, compared with one process."""

import os
from pathlib import Path

import pytest

from harness import start
from situations import SITUATIONS, Outcome, needs_one_process, settings
from warm import linux, run_command, summary

pytestmark = linux
# `make situations` runs them all under ddp and ddp_spawn, which take far longer to start.
STARTED_ANEW = {"ddp": ("SubsetSampler", "StateInPrepareData"), "ddp_spawn": ("Augmentation",)}
SLOW = ("GathersOnRankZero", "SlowRank")


def rows():
    for situation in SITUATIONS:
        runs = [("ddp_fork", 2)] + [("ddp_fork", 3)] * (situation.module not in SLOW)
        runs += [("hogwild", 2)] * (situation.under_hogwild is not None)
        runs += [(name, 2) for name, chosen in STARTED_ANEW.items() if situation.module in chosen]
        for strategy, ranks in runs:
            yield pytest.param(
                situation, strategy, ranks, id=f"{situation.module}-{strategy}-{ranks}"
            )


def train(situation, strategy, ranks):
    words = ["train", *settings(situation, strategy, ranks, strategy)]
    if strategy not in STARTED_ANEW:
        return Outcome.read(*run_command(*words), strategy)
    os.environ.update(PYTHONPATH=str(Path(__file__).parent), WANDB_MODE="disabled")
    with start(*words) as process:
        output = process.communicate(timeout=200)[0]
    return Outcome.read(process.returncode, output, strategy)


@pytest.mark.parametrize(("situation", "strategy", "ranks"), list(rows()))
def test_situation(situation, strategy, ranks):
    check = situation.under_hogwild if strategy == "hogwild" else situation.check
    alone = train(situation, "single", ranks) if needs_one_process(check) else None
    ours = train(situation, strategy, ranks)
    check(ours, alone)
    assert len(summary(strategy)["warnings"]) == situation.warns, ours.output
    assert len(ours.ranks) == (ranks if ours.code == 0 else 0)
