import os
from pathlib import Path

import psutil
import pytest
import torch

import faults
from harness import finish, start
from launching import SETTINGS, SLOWLY, assert_equals, has_saved, only_run
from private_slurm import free_ports, wait_until
from warm import checkpoint, command, summary

TORCHRUN = ["-m", "torch.distributed.run", "--max-restarts=3", "--local-addr=127.0.0.1"]


def agents(rendezvous):
    """Return the arguments of each node's torchrun."""
    (port,) = free_ports(1)
    c10d = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"]
    return {
        "static": [["--nproc-per-node=2", f"--master-port={port}"]],
        "c10d": [["--nproc-per-node=2", *c10d]],
        "c10d on two nodes": [["--nnodes=2", "--rdzv-id=name", *c10d]] * 2,
    }[rendezvous]


@pytest.mark.parametrize(
    ("rendezvous", "rank", "victim"),
    [
        ("static", 0, "job"),
        ("static", 0, "supervisor"),
        ("c10d", 0, "supervisor"),
        ("c10d", 1, "job"),
        ("c10d on two nodes", 0, "job"),
        ("c10d on two nodes", 0, "supervisor"),
        ("c10d on two nodes", 1, "supervisor"),
    ],
)
def test_killed_rank_is_resumed(unbroken, rendezvous, rank, victim):
    nodes = [start("train", *SLOWLY, launcher=[*TORCHRUN, *own]) for own in agents(rendezvous)]
    try:
        wait_until(has_saved, "the run has saved")
        supervisors = [each for node in nodes for each in psutil.Process(node.pid).children()]
        (supervisor,) = [each for each in supervisors if each.environ()["RANK"] == str(rank)]
        (job,) = [each for each in supervisor.children() if "entries.job" in each.cmdline()[-1]]
        {"job": job, "supervisor": supervisor}[victim].kill()
        for node in nodes:
            finish(node)
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    assert_equals(only_run(), unbroken, launches=2)


def test_elastic_job_goes_on_with_fewer_ranks_and_with_more(unbroken):
    def has_saved_on(ranks):
        return has_saved() and len(checkpoint(only_run())["run_position"]["ranks"]) == ranks

    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # or torchrun's new node waits for ever
    quickly = "--rdzv-conf=last_call_timeout=3,keep_alive_interval=1"
    launcher = [*TORCHRUN, *agents("c10d on two nodes")[0], "--nnodes=1:2", quickly]
    words = ["train", *SETTINGS, "model.pause=0.5", "run.batches_per_step=2"]
    nodes = [start(*words, launcher=launcher)]
    try:
        wait_until(lambda: has_saved_on(1), "one rank has saved")
        nodes.append(start(*words, launcher=launcher))
        wait_until(lambda: has_saved_on(2), "two ranks have saved")
        nodes[1].terminate()
        finish(nodes[0])
    finally:
        for node in nodes:
            node.terminate()
            node.wait()
    assert has_saved_on(1)
    ours, theirs = (checkpoint(it)["state_dict"] for it in (only_run(), unbroken))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("fault", "code"), [(None, 0), ("stop step 0 3", 143)])
def test_restart_does_not_get_round_the_refusal_of_an_old_run(fault, code):
    command("train", *SETTINGS, "run.dir=old", fault=fault, expect=code)
    before = Path("old/summary.json").read_bytes()
    launcher = [*TORCHRUN, *agents("static")[0], "--max-restarts=1"]
    output = finish(start("train", *SETTINGS, "run.dir=old", launcher=launcher), expect=1).output
    assert output.count("already holds a run") == 2
    assert Path("old/summary.json").read_bytes() == before


def test_the_stuck_rank_is_named():
    os.environ["FAULT"] = "lag step 1 14"
    launcher = [*TORCHRUN, *agents("static")[0], "--max-restarts=0"]
    settings = [*SETTINGS, "run.checks=off", "run.stall_timeout=5"]
    output = finish(start("train", *settings, launcher=launcher), expect=1).output
    assert "error: rank 1 stalled" in output
    assert "rank 0 stalled" not in output


def test_kill_before_the_first_save_starts_again_in_the_same_folder(unbroken):
    with start("train", *SLOWLY, launcher=[*TORCHRUN, *agents("c10d")[0]]) as node:
        next(line for line in node.stdout if line.startswith("wandb: offline"))
        supervisors = psutil.Process(node.pid).children()
        next(each for each in supervisors if each.environ()["RANK"] == "0").kill()
        assert "resumed from the start" in finish(node).output
    assert faults.same_weights(only_run(), unbroken)
    ids = [path.name.rpartition("-")[2] for path in only_run().glob("wandb/offline-run-*")]
    assert ids == [summary(only_run())["wandb_id"]] * 2
