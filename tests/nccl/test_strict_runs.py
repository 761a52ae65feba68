"""Runs on the simulated device, whose ranks are joined by the stand-in for NCCL."""

import json
import re
from pathlib import Path

import collective_cases as cases
import pytest
import same_modules
import scoring_modules
import stateful_modules
import torch
from beside_one import assert_as_one_process, train, words

import plain_modules
from situations import SITUATIONS, Outcome, judge, needs_one_process, settings
from warm import baseline, checkpoint, command, linux, run_command, summary

pytestmark = linux
GPUS = "callbacks.gpus._target_=simulated_gpus.Marker"
SCALED = "trainer.plugins=[{_target_: simulated_gpus.scaled}]"


@pytest.mark.parametrize(
    "module",
    [
        *(same_modules.Typical, same_modules.ByBatchNumber, same_modules.WithCallbacks),
        *(same_modules.LogsLate, same_modules.Streamed, same_modules.WarmsUpByHand),
        *(stateful_modules.Counters, stateful_modules.Outputs, stateful_modules.Buffers),
        *(scoring_modules.Plain, scoring_modules.Keeps, scoring_modules.GathersItself),
        cases.StacksInValidation,
    ],
)
@pytest.mark.thorough_except("Typical", "Counters", "Stacks*")
def test_the_run_is_that_of_one_process(module):
    baseline("one", *words(module, 1, GPUS, "run.batches_per_step=3"))
    output = train(module, GPUS, "run.batches_per_step=3")
    assert_as_one_process()
    assert json.loads(Path("many/plan.json").read_text())["backend"] == "strict"
    assert "warning" not in output


@pytest.mark.parametrize("case", cases.MISTAKES)
@pytest.mark.thorough_except("Lone", "OtherShapes", "Skips*")
def test_a_lone_or_different_collective_is_named(case, hurried_deadlocks):
    cases.assert_named(case, train(getattr(cases, case), GPUS, expect=1))
    assert not Path("many/checkpoints/last.ckpt").exists()


@pytest.mark.thorough
@pytest.mark.parametrize("situation", SITUATIONS, ids=lambda it: it.module)
def test_situation(situation, hurried_deadlocks, monkeypatch):
    slow = plain_modules.SlowRank
    monkeypatch.setattr(slow, "seconds", slow.seconds / hurried_deadlocks)

    def outcome(strategy):
        arguments = "train", *settings(situation, strategy, 2, strategy), GPUS
        return Outcome.read(*run_command(*arguments, deadline=200), strategy)

    alone = outcome("single") if needs_one_process(situation, "ddp_fork") else None
    judge(situation, "ddp_fork", outcome("ddp_fork"), alone)


def test_a_slow_rank_is_not_stopped(hurried_deadlocks, monkeypatch):
    monkeypatch.setattr(cases.Slow, "seconds", 24 / hurried_deadlocks)
    assert "warning" not in train(cases.Slow, GPUS)


def test_a_stall_is_laid_on_the_rank_for_which_the_other_spins(monkeypatch):
    monkeypatch.setattr(cases.Slow, "seconds", 1000)
    error = train(cases.Slow, GPUS, "run.stall_timeout=2", expect=1).partition("error: ")[2]
    assert error.startswith("rank 1 stalled")


@pytest.mark.parametrize(
    ("module", "setting"),
    [(cases.AllSkip, SCALED), (cases.Plain, "trainer.sync_batchnorm=true")],
    ids=["scaler", "SyncBatchNorm"],
)
def test_it_trains_and_resumes_exactly(module, setting):
    command("train", *words(module, 2, GPUS, setting), "run.dir=whole")
    train(module, GPUS, setting, "model.stop_at=3", expect=143)
    assert 3 <= summary("many")["global_step"] < 24
    command("resume", "many", "model.stop_at=null")
    weights = (checkpoint(it)["state_dict"] for it in ("whole", "many"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_scaler_takes_the_steps_of_one_process_when_batches_are_skipped():
    options = GPUS, SCALED, "run.batches_per_step=2"
    baseline("one", *words(cases.SomeSkip, 1, *options))
    train(cases.SomeSkip, *options)
    assert checkpoint("many")["MixedPrecision"]["_growth_tracker"] == 18  # of 24 steps
    weights = (checkpoint(it)["state_dict"] for it in ("one", "many"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


def test_fsdp_trains_and_resumes_as_one_process(fsdp_on_the_cpu):
    options = GPUS, "run.batches_per_step=2"
    baseline("one", *words(cases.WithoutStatistics, 1, *options))
    train(cases.WithoutStatistics, *options, "trainer.strategy=fsdp", "model.stop_at=3", expect=143)
    command("resume", "many", "model.stop_at=null")
    assert_as_one_process()


def test_a_killed_rank_ends_the_run_which_then_resumes():
    output = train(cases.IsKilled, GPUS, "run.checkpoint_every=0.001", expect=1)
    assert re.search("error: rank 1 (was killed|ended with SIGKILL)", output)
    assert cases.seconds_since_the_fault() < 30
    command("resume", "many")
    baseline("one", *words(cases.Plain, 1, GPUS, "trainer.accumulate_grad_batches=2"))
    weights = (checkpoint(it)["state_dict"] for it in ("one", "many"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)
