"""Ranks that a launcher has started, and leaves alone whatever becomes of the others."""

import os
import signal
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import collective_cases as cases
import psutil
import pytest
from beside_one import words

from groundrod.runtime.common.planning import rules
from groundrod.runtime.supervisor import others

from private_slurm import free_ports, wait_until
from warm import command, launch, linux, summary, wait

pytestmark = linux
GPUS = "callbacks.gpus._target_=simulated_gpus.Marker"


class Launch:
    def __init__(self, module, *settings, ranks=2, own=None):
        """`own` has further settings for some of the ranks."""
        (port,), self.pids = free_ports(1), []
        self.logs = [tempfile.TemporaryFile() for _ in range(ranks)]  # noqa: SIM115
        arguments = [*words(module, ranks), "trainer.strategy=ddp", "run.dir=run", GPUS, *settings]
        shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        for rank, log in enumerate(self.logs):
            with patch.dict(os.environ, shared, RANK=str(rank)):
                extra = (own or {}).get(rank, [])
                self.pids.append(launch(["train", *arguments, *extra], log.fileno()))

    def codes(self):
        return [wait(pid) for pid in self.pids]

    def screen(self, rank):
        self.logs[rank].seek(0)
        return self.logs[rank].read().decode()


@pytest.mark.parametrize(
    ("module", "cause"), [(cases.Fails, "the real cause"), (cases.IsKilled, "rank 1 was killed")]
)
def test_one_ranks_failure_ends_all_and_is_the_runs_error(module, cause):
    ranks = Launch(module, ranks=3)
    assert ranks.codes() == [1, 1, 1]
    assert cases.seconds_since_the_fault() < 30
    assert cause in summary("run")["error"]
    assert cause in ranks.screen(0)
    assert cause in Path("run/train.log").read_text()
    assert "error: the run has failed, as rank 0 says: rank 1" in ranks.screen(2)


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        (1, signal.SIGKILL, "was killed"),
        (0, signal.SIGKILL, "was killed"),
        (1, signal.SIGSTOP, "has not answered"),
        (0, signal.SIGSTOP, "has not answered"),
    ],
    ids=["1-killed", "0-killed", "1-lost", "0-lost"],
)
@pytest.mark.thorough_except("0-killed", "1-lost")
def test_a_lost_machine_ends_the_others(victim, number, cause, monkeypatch):
    monkeypatch.setattr(others, "_SECONDS_OF_SILENCE", 4)
    ranks = Launch(cases.Plain, "trainer.max_epochs=10000")
    wait_until(Path("run/checkpoints/last.ckpt").exists, "it trains", 60)
    machine = psutil.Process(ranks.pids[victim])
    for process in (processes := [machine, *machine.children(recursive=True)])[::-1]:
        process.send_signal(number)
    assert wait(ranks.pids[1 - victim]) == 1
    for process in processes if number == signal.SIGSTOP else ():
        process.kill()
    assert f"error: rank {victim} on " in ranks.screen(1 - victim)
    assert cause in ranks.screen(1 - victim)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("setting", ["run.sed=1", "model._target_=missing.Model"])
@pytest.mark.thorough_except("run.sed=1-1", "model*-0")
def test_a_refusal_before_the_ranks_have_met_ends_all(rank, setting):
    ranks = Launch(cases.Plain, own={rank: [setting]})
    codes = ranks.codes()
    assert codes[rank] == 2
    assert codes[1 - rank] in (1, 2)
    assert all(setting.partition("=")[0] in ranks.screen(it) for it in (0, 1))


def test_ranks_whose_plans_differ_say_so(monkeypatch):
    def backend(*arguments, real=rules._backend):
        return ("gloo", "it has no GPU") if os.environ["RANK"] == "1" else ("nccl", "it has one")

    monkeypatch.setattr(rules, "_backend", backend)
    monkeypatch.setattr(cases.distributed, "init_process_group", lambda *_, **__: time.sleep(100))
    ranks = Launch(cases.Plain, "callbacks.gpus=null")
    assert 0 not in ranks.codes()
    assert "the backend gloo (it has no GPU), but rank 0 has planned nccl" in ranks.screen(0)


def test_a_lone_collective_is_named_with_both_places(hurried_deadlocks):
    ranks = Launch(cases.LoneBarrier)
    assert ranks.codes() == [1, 1]
    cases.assert_named("LoneBarrier", ranks.screen(0))


def test_rank_0_has_the_stack_of_a_stalled_rank(monkeypatch):
    monkeypatch.setattr(cases.Slow, "seconds", 1000)
    ranks = Launch(cases.Slow, "run.stall_timeout=2")
    assert ranks.codes() == [1, 1]
    assert summary("run")["error"].startswith("rank 1 stalled")
    assert "time.sleep(self.seconds)" in summary("run")["error"]


def test_the_others_stay_while_rank_0_tests():
    ranks = Launch(cases.SlowTest)
    wait_until(Path("testing").exists, "rank 0 tests", 60)
    further = psutil.Process(ranks.pids[1])
    wait_until(lambda: not further.children(), "rank 1's job has ended", 60)
    time.sleep(1)
    assert further.status() != psutil.STATUS_ZOMBIE
    Path("go on").touch()
    assert ranks.codes() == [0, 0]
    assert summary("run")["status"] == "finished"


def test_with_nothing_to_do_rank_0_still_waits_for_a_late_rank():
    """Or that one would take rank 0's next launch for this one."""
    command("train", *words(cases.Plain, 1), "run.dir=run")
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(*free_ports(1))}
    with Path("output").open("wb") as log:
        with patch.dict(os.environ, shared, RANK="0"):
            first = launch(["resume", "run"], log.fileno())
        wait_until(lambda: "has finished" in Path("output").read_text(), "rank 0 is done", 60)
        time.sleep(0.3)
        assert psutil.Process(first).status() != psutil.STATUS_ZOMBIE
        with patch.dict(os.environ, shared, RANK="1"):
            assert [wait(launch(["resume", "run"], log.fileno())), wait(first)] == [0, 0]
