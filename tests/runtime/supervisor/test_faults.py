import gc
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from groundrod.runtime.adapter.safeguards.heartbeat import Heartbeat
from groundrod.runtime.supervisor.shutdown import Shutdown, Verdict

import faults
import fragile
from harness import finish, start
from warm import checkpoint, command, linux, summary

pytestmark = linux
TWO = ["trainer.strategy=ddp_fork", "trainer.devices=2"]
HOGWILD = ["trainer.strategy=hogwild", "trainer.devices=2"]


def train(*settings, **options):
    return command("train", fragile.config(), "run.dir=run", *settings, **options)


@pytest.mark.parametrize(
    ("settings", "fault", "once"),
    [
        (HOGWILD, "raise step 1 14", "KeyError: 'the real cause'"),
        (TWO, "SIGKILL step 1 14", "error: rank 1 "),
        (HOGWILD, "SIGKILL step 0 14", "error: rank 0 "),
        (TWO, "SIGTERM step 1 14", "error: rank 1 was sent SIGTERM"),
        (["data.num_workers=1"], "raise loader 0 7", "KeyError: 'the real cause'"),
        (["data.num_workers=1"], "SIGKILL loader 0 7", "error: rank 0 "),
    ],
)
def test_fault_ends_the_run_and_is_shown_once(settings, fault, once):
    assert train(*settings, fault=fault, expect=1).output.count(once) == 1
    assert summary("run")["status"] == "failed"


@pytest.mark.parametrize(
    ("settings", "fault"),
    [
        (TWO, "sleep validation 1 24"),
        (HOGWILD, "spin step 1 14"),
        (TWO, "SIGSTOP step 1 14"),
        ([*TWO, "run.checks=off"], "lag step 1 14"),  # the checks would wait in the collective
    ],
)
@pytest.mark.thorough_except("*sleep*", "*SIGSTOP*")
def test_stall_names_the_rank_and_shows_every_stack(settings, fault):
    output = train(*settings, "run.stall_timeout=3", fault=fault, expect=1).output
    assert "error: rank 1 stalled" in output
    assert "rank 0 (pid" in output
    if "SIGSTOP" in fault:  # it must be woken to print its stack, and may have moved on by then
        assert "it is suspended" in output
        assert "(most recent call first)" in output
    else:
        assert "in strike" in output


@pytest.mark.parametrize("fault", ["download prepare 0 0", "work step 1 0", "work validation 0 24"])
@pytest.mark.thorough_except("work step*")
def test_slow_but_healthy_work_is_no_stall(fault):
    train(*TWO, "run.stall_timeout=3", fault=fault)
    assert summary("run")["global_step"] == 36


@pytest.mark.parametrize("settings", [TWO, HOGWILD])
def test_non_finite_loss_stops_the_run_and_keeps_the_good_checkpoints(settings):
    output = train(*settings, fault="nan step 1 23", expect=1).output
    assert "rank 1: the loss became nan at step 23" in output
    for name in ("last", "best"):
        assert checkpoint("run", name)["global_step"] == 12


def test_heartbeat_collects_no_garbage_while_it_reads_frames(monkeypatch):
    seen, real = [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: seen.append(gc.isenabled()) or real())
    assert "test_heartbeat" in Heartbeat(0)._observe(with_stack=True).stack
    assert (seen, gc.isenabled()) == ([False], True)


def test_second_ctrl_c_stops_at_once_but_a_repeated_sigterm_does_not():
    shutdown = Shutdown()
    shutdown.training = "saving"
    with shutdown.signals.caught():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(number)
        assert not shutdown.is_over()
        signal.raise_signal(signal.SIGINT)
        assert shutdown.is_over()
    assert shutdown.verdict(opened=True) == Verdict("interrupted", 130, None)


@pytest.mark.parametrize(
    ("strategy", "name", "reach"),
    [("ddp", "SIGTERM", "all"), ("ddp_spawn", "SIGINT", "group"), ("hogwild", "SIGINT", "parent")],
)
@pytest.mark.thorough_except("ddp-*")
def test_signal_saves_mid_epoch_and_leaves_nothing(strategy, name, reach):
    settings = [f"trainer.strategy={strategy}", "trainer.devices=2", "data.num_workers=1"]
    settings += ["model.pause=0.3", "run.dir=run"]
    process = start("train", fragile.config(), *settings, start_new_session=True)
    next(line for line in process.stdout if "12/12 batches" in line)
    time.sleep(1)
    family = psutil.Process(process.pid).children(recursive=True)
    (os.kill if reach == "parent" else os.killpg)(process.pid, getattr(signal, name))
    for each in family if reach == "all" else []:  # as SLURM and systemd do
        each.terminate()
    output = finish(process, expect=128 + getattr(signal, name)).output
    assert "resume run" in output
    assert "Traceback" not in output
    assert summary("run")["status"] == "interrupted"
    assert summary("run")["global_step"] == checkpoint("run")["global_step"] > 12
    assert not faults.survivors(family)


@pytest.mark.thorough
def test_seeded_kills_lose_nothing():
    torment = faults.Torment("1", "ddp_fork")
    torment.cold = True
    torment.run(kills=3)
    assert not faults.failures(torment.tally), Path("output").read_text()
    assert (torment.tally["kills"], torment.tally["identical runs"]) == (3, 1)


@pytest.mark.preloaded
def test_two_srun_tasks_make_one_run_and_both_stop_when_one_is_told():
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ["MASTER_PORT"] = str(free.getsockname()[1])
    os.environ.update(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_NTASKS="2", SLURM_NODEID="0")
    tasks = []
    for rank in "01":
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank)
        tasks.append(start("train", fragile.config(), "model.pause=0.1", "trainer.max_epochs=99"))
    next(line for line in tasks[0].stdout if "12/12 batches" in line)
    time.sleep(0.5)
    tasks[1].terminate()
    try:
        assert finish(tasks[0], expect=143).folder.name == "slurm-7-fragile"
    finally:
        finish(tasks[1], expect=143)
    assert checkpoint("runs/slurm-7-fragile")["global_step"] >= 12


@pytest.mark.thorough
def test_two_torchrun_nodes_make_one_run_and_restart_from_the_checkpoint():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = [fragile.config(), "model.pause=0.1", "run.threads=1"]
    nodes = [start("train", *settings, launcher=[*torchrun, f"--node-rank={n}"]) for n in (0, 1)]
    try:
        next(line for line in nodes[0].stdout if line.startswith("epoch 2"))
        psutil.Process(nodes[1].pid).children()[0].kill()
        run = finish(nodes[0])
        finish(nodes[1])
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    assert "resumed from last.ckpt" in run.output
    assert (run.read("plan.json")["num_nodes"], run.read("plan.json")["strategy"]) == (2, "ddp")
    assert len({path.name.rpartition("-")[2] for path in run.folder.glob("wandb/*run-*")}) == 1
    command("train", fragile.config(), "run.dir=whole", *TWO)
    assert faults.same_weights(run.folder, "whole"), (run.rows, fragile.rows("whole"), run.output)
    assert len(fragile.rows(run.folder)) == len(fragile.rows("whole"))
