import json
import os
import shlex
from pathlib import Path

import pytest
from collective_cases import seconds_since_the_fault

from harness import TESTS
from launching import PROGRAM, SETTINGS, SLOWLY, assert_equals, has_saved, only_run, plan_of, run
from private_slurm import call, preempt, start_again, state, wait_until
from warm import checkpoint, summary

pytestmark = [pytest.mark.usefixtures("slurm"), pytest.mark.timeout(600)]
SCRIPT = str(Path(__file__).parents[2] / "scripts/train.sbatch")
WITH_THE_STAND_IN = [str(TESTS / it) for it in (".", "nccl", "same")]
HEAVY = """
import torch
from collective_cases import Plain
from groundrod.runtime.adapter.checkpointing import snapshot

class Heavy(Plain):
    ballast = torch.ones(2**28)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ballast"] = self.ballast
"""
# Plans as `train` does, but believes in the GPUs that SLURM has made visible.
WITH_GPUS = """#!{python}
import os, sys
from groundrod.runtime import Refusal
from groundrod.runtime.common.planning.cluster import find_cluster
from groundrod.runtime.common.planning.facts import Facts
from groundrod.runtime.common.planning.request import Request
from groundrod.runtime.common.planning.rules import make_plan

gpus = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
facts = Facts("linux", 8, gpus, cluster=find_cluster())
try:
    plan = make_plan(facts, Request(python=("./with_gpus",)))
    print(f"{{plan.devices}} x {{plan.accelerator}}, {{plan.num_workers}} workers")
except Refusal as refusal:
    print(refusal.fix)
    sys.exit(2)
"""


@pytest.fixture
def memory_limit():
    """A shell line that applies --mem as SLURM's cgroup plugin does, but below our own cgroup."""
    groups = dict(it.split(":", 2)[1:] for it in Path("/proc/self/cgroup").read_text().split())
    version = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    folder = Path("/sys/fs/cgroup", version[0], groups[version[0]][1:], f"job-{os.getpid()}")
    folder.mkdir()
    try:
        if not (folder / version[1]).exists():
            pytest.skip("our cgroup does not hand the memory controller down")
        limit = f"echo ${{SLURM_MEM_PER_NODE}}M > {folder / version[1]}"
        yield f"{limit}; echo $$ > {folder}/cgroup.procs"
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), "the job has left", 60)
        folder.rmdir()


def submit(*words):
    return call("sbatch", "--parsable", "--output=job.log", *words)


def wait_for_end(job):
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED"), "the job has ended")
    assert state(job) == "COMPLETED", Path("job.log").read_text()
    return Path("job.log").read_text()


def warn_of_the_time_limit(job):
    """Make the signal of the script's --signal line due."""
    call("scontrol", "update", f"JobId={job}", "TimeLimit=1")


@pytest.mark.parametrize(
    ("shape", "settings", "interrupt", "planned"),
    [
        ("--nodes=1 --ntasks-per-node=2", [], preempt, ("srun", 1, 2)),
        ("--nodes=2 --ntasks-per-node=1", [], warn_of_the_time_limit, ("srun", 2, 1)),
        ("--ntasks=1 --cpus-per-task=2", ["trainer.devices=2"], preempt, ("popen", 1, 2)),
    ],
)
def test_interrupted_job_is_requeued_and_ends_as_an_unbroken_run(
    unbroken, shape, settings, interrupt, planned
):
    # SLURM looks at time limits twice a minute, so that run must last longer.
    pause = ["model.pause=0.7"] if interrupt is warn_of_the_time_limit else []
    job = submit(*shape.split(), "--time=10", SCRIPT, *SLOWLY, *pause, *settings)
    wait_until(lambda: has_saved() or state(job) == "FAILED", "the run has saved")
    interrupt(job)
    wait_until(lambda: state(job) in ("PENDING", "COMPLETED", "FAILED"), "the job is requeued")
    assert state(job) == "PENDING", Path("job.log").read_text()
    folder = only_run()
    assert (folder.name, summary(folder)["status"]) == (f"slurm-{job}-fragile", "interrupted")
    assert 12 <= checkpoint(folder)["global_step"] == summary(folder)["global_step"] < 72
    start_again(job)
    wait_for_end(job)
    assert only_run() == folder
    assert_equals(folder, unbroken, launches=2)
    assert tuple(map(plan_of(folder).get, ("start_method", "num_nodes", "devices"))) == planned


def test_one_task_plans_the_same_with_and_without_srun_and_with_a_count():
    plan = shlex.join([*PROGRAM, "plan", "fragile.yaml", "--json", "trainer.strategy=ddp"])
    script = f"{plan} > auto && {plan} trainer.devices=2 > two && srun {plan} > step"
    wait_for_end(submit("--ntasks=1", "--cpus-per-task=2", f"--wrap={script}"))
    for name in ("auto", "two", "step"):
        made = json.loads(Path(name).read_bytes())
        assert (made["devices"], made["start_method"], made["threads"]) == (2, "popen", 1)


def test_two_tasks_without_srun_are_refused_with_a_line_that_works():
    train = shlex.join([*PROGRAM, "train", *SETTINGS])
    script = f"{train} 2>&1 | sed -n 's/^  try: //p' > line; cat line; . ./line"
    assert wait_for_end(submit("--nodes=1", "--ntasks=2", f"--wrap={script}")).startswith("srun ")
    assert (plan_of(only_run())["devices"], summary(only_run())["status"]) == (2, "finished")


@pytest.fixture
def with_gpus():
    Path("with_gpus").write_text(WITH_GPUS.format(python=os.environ["PYTHON"]))
    Path("with_gpus").chmod(0o755)
    os.environ["PYTHON"] = "./with_gpus"
    return ["--nodes=1", "--ntasks=2", "--gpus-per-task=1", "--cpus-per-task=3"]


def test_script_shows_each_task_all_gpus_and_gives_it_workers(with_gpus):
    assert wait_for_end(submit(*with_gpus, SCRIPT)).splitlines() == ["2 x cuda, 2 workers"] * 2


def test_srun_with_a_gpu_per_task_is_refused_with_a_line_that_works(with_gpus):
    output = run("srun", *with_gpus, "./with_gpus", expect=2)
    line = next(line for line in output.splitlines() if "--gpus-per-node" in line)
    assert run("sh", "-c", line).splitlines() == ["2 x cuda, 2 workers"] * 2

    in_a_job = "--wrap=srun ./with_gpus 2> errors | head -n 1 > line; . ./line"
    assert wait_for_end(submit(*with_gpus, in_a_job)).splitlines() == ["2 x cuda, 2 workers"] * 2


def test_a_failure_on_the_second_node_ends_the_job_and_is_on_record():
    Path("fails.yaml").write_text("model: {_target_: collective_cases.Fails}\n")
    os.environ["PYTHONPATH"] += os.pathsep + os.pathsep.join(WITH_THE_STAND_IN)
    settings = "trainer.accelerator=cpu", "callbacks.gpus._target_=simulated_gpus.Marker"
    job = submit("--nodes=2", "--ntasks-per-node=1", SCRIPT, "fails.yaml", *settings)
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED"), "the job has ended")
    assert (state(job), seconds_since_the_fault() < 30) == ("FAILED", True)
    assert (plan_of(only_run())["backend"], plan_of(only_run())["num_nodes"]) == ("strict", 2)
    assert "the real cause" in summary(only_run())["error"]


def test_an_element_of_an_array_is_requeued_without_its_sibling():
    array = submit("--array=0-1", "--ntasks=1", "--output=%a.log", SCRIPT, *SLOWLY, "model.pause=1")
    last = Path(f"runs/slurm-{array}-fragile")  # the last element has the id of the whole
    wait_until((last / "checkpoints/last.ckpt").exists, "the last element has saved")
    call("scancel", "--signal=TERM", f"{array}_1.0")
    wait_until(lambda: state(f"{array}_1") == "PENDING", "it is requeued")
    assert state(f"{array}_0") == "RUNNING"
    assert "Restarts=0" in call("scontrol", "show", "job", f"{array}_0")


@pytest.mark.parametrize(("blind", "status"), [(False, "finished"), (True, "failed")])
def test_a_job_with_little_memory_saves_without_a_copy(memory_limit, blind, status):
    """The checkpoint has 1 GB. The control sees only the machine, which has room for a copy."""
    Path("heavy.py").write_text(HEAVY + "snapshot.free_memory = lambda: 2**40\n" * blind)
    Path("heavy.yaml").write_text("model: {_target_: heavy.Heavy}\ntrainer: {max_epochs: 2}\n")
    os.environ["PYTHONPATH"] += os.pathsep + os.pathsep.join(WITH_THE_STAND_IN)
    train = shlex.join([*PROGRAM, "train", "heavy.yaml"])
    job = submit("--ntasks=1", "--mem=2000", f"--wrap={memory_limit}; {train}")
    wait_until(lambda: state(job) in ("COMPLETED", "FAILED"), "the job has ended")
    assert summary(only_run())["status"] == status, Path("job.log").read_text()
