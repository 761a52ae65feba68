"""`submit` and `cancel` on the private SLURM."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import fragile
from launching import PROGRAM, SETTINGS, SLOWLY, assert_equals, has_saved, plan_of, run
from private_slurm import call, preempt, start_again, state, wait_until
from warm import summary

pytestmark = [pytest.mark.usefixtures("slurm"), pytest.mark.timeout(900)]
SCRIPT = """
import fragile, lightning
lightning.seed_everything(0)
lightning.Trainer(max_epochs=2).fit(fragile.Model(lr={lr}), fragile.Data(plain=True))
"""


def submit(*words):
    said = dict(re.findall(r"(?m)^(job|run|log): (.*)", run(*PROGRAM, "submit", *words)))
    return said["job"], Path(said["run"]), Path(said["log"])


def wait_for(job, log, *states):
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED", *states), f"it is {states}")
    assert state(job) in states, log.read_text()


def test_a_job_outlives_its_time_limit_on_two_nodes(unbroken):
    job, folder, log = submit(
        "train", *SETTINGS, "model.pause=0.7", "slurm.nodes=2", "slurm.time=10", "slurm.mem=3G"
    )
    assert call("squeue", "--noheader", "--format=%D %l %m") == "2 10:00 3G"
    wait_until(lambda: has_saved() or state(job) == "FAILED", "the run has saved")
    assert re.search(f"{folder.name}.*running.*{job}", run(*PROGRAM, "runs"))
    call("scontrol", "update", f"JobId={job}", "TimeLimit=1")
    wait_for(job, log, "PENDING")
    assert re.search(f"{folder.name}.*queued.*{job}", run(*PROGRAM, "runs"))
    start_again(job)
    wait_for(job, log, "COMPLETED")
    assert_equals(folder, unbroken, launches=2)
    assert plan_of(folder)["num_nodes"] == 2


def test_a_cancelled_job_saves_and_its_resume_is_sent(unbroken):
    job, folder, log = submit("train", *SLOWLY, "trainer.devices=2")
    wait_until(lambda: has_saved() or state(job) == "FAILED", "the run has saved")
    assert "still running" in run(*PROGRAM, "submit", "resume", str(folder), expect=2)
    run(*PROGRAM, "cancel", folder.name)
    wait_for(job, log, "CANCELLED")
    assert summary(folder)["status"] == "interrupted", log.read_text()
    job, _, log = submit("resume", str(folder))
    wait_for(job, log, "COMPLETED")
    assert_equals(folder, unbroken, launches=2)


def test_a_queued_script_runs_as_it_was_sent():
    blocker = call("sbatch", "--parsable", "--nodes=2", "--exclusive", "--wrap=sleep 500")
    Path("mine.py").write_text(SCRIPT.format(lr=0.25))
    job, folder, log = submit("train", "--", "mine.py")
    assert re.search(f"{folder.name}.*queued.*{job}", run(*PROGRAM, "runs"))
    Path("mine.py").write_text("raise SystemExit('the edit')")
    call("scancel", blocker)
    wait_for(job, log, "COMPLETED")
    assert summary(folder)["status"] == "finished"
    assert "lr: 0.25" in next(Path().rglob("hparams.yaml")).read_text()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["model.lrr=1"], "model.lr"),
        (["trainer.strategy=hogwild", "slurm.nodes=2"], "hogwild"),
        (["trainer.accelerator=cuda", "trainer.devices=2", "slurm.gpus=1"], "GPU"),
        (["slurm.time=1"], "requeued for ever"),
        (["slurm.partition=none"], "partition"),
    ],
)
def test_mistakes_are_refused_on_the_login_node(settings, cause):
    assert cause in run(*PROGRAM, "submit", "train", *SETTINGS, *settings, expect=2)
    assert not call("squeue", "--noheader")


def test_a_bayesian_sweep_outlives_a_preemption_and_its_command():
    sweep = {"method": "bayes", "run_cap": 7, "metric": {"name": "val/loss"}}
    sweep["early_terminate"] = {"type": "hyperband", "min_iter": 2, "eta": 2}
    sweep["command"] = ["train", *SETTINGS, "model.pause=0.05", "${args_no_hyphens}"]
    sweep["parameters"] = {
        "model.lr": {"distribution": "log_uniform_values", "min": 1e-5, "max": 1}
    }
    Path("sweep.yaml").write_text(json.dumps(sweep))
    words = [*PROGRAM, "submit", "sweep", "sweep.yaml", "--jobs", "2"]

    def jobs():
        found = call("squeue", "--noheader", "--partition=usual", "--format=%i").split()
        assert len(found) <= 2
        return found

    first = subprocess.Popen(words)
    wait_until(lambda: len(jobs()) == 2 and any(Path().glob("runs/*/*/checkpoints/last*")), "saved")
    first.kill()
    first.wait()
    sent = jobs()
    preempt()
    wait_until(lambda: "PENDING" in map(state, sent), "a trial is requeued")
    wait_until(lambda: "COMPLETING" not in map(state, sent), "they have saved")
    with Path("output").open("w") as output:
        second = subprocess.Popen(words, stdout=output, stderr=output)
    wait_until(lambda: "already" in Path("output").read_text(), "it has found its jobs", 60)
    for job in sent:
        if state(job) == "PENDING":
            start_again(job)
    wait_until(lambda: jobs() is None or second.poll() is not None, "the sweep has ended", 600)
    assert second.returncode == 0, Path("output").read_text()
    trials = sorted(it.parent for it in Path().glob("runs/*/trial-*/summary.json"))
    statuses = [summary(it)["status"] for it in trials]
    assert (len(trials), {*statuses}) == (7, {"finished", "stopped_early"})
    assert any("resumed from" in (it / "train.log").read_text() for it in trials)
    for trial in trials:
        epochs = [it["epoch"] for it in fragile.rows(trial) if "val/loss" in it]
        assert epochs == [*range(len(epochs))]
