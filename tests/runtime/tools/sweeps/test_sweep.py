import csv
import math
import os
import shlex
import signal
import time
from pathlib import Path

import pytest
import yaml

from groundrod.runtime.common.processes import is_alive
from groundrod.runtime.tools.sweeps.search_space import SearchSpace
from groundrod.runtime.tools.sweeps.sweep import Sweep

from harness import TESTS
from scripted import scripted_config, written_run
from warm import checkpoint, command, contents, launch, linux, summary, wait

pytestmark = linux
HALVING = {"type": "hyperband", "min_iter": 1, "eta": 2}


def write(parameters, *settings, method="grid", **keys):
    words = ["${env}", "${interpreter}", "-m", "groundrod", "train", scripted_config()]
    spec = {"method": method, "parameters": parameters, "command": [*words, *settings, "${args}"]}
    Path("sweep.yaml").write_text(yaml.safe_dump(spec | keys, sort_keys=False))


def folder():
    (only,) = Path("runs").glob("sweep-*")
    return only


def results(*columns):
    with (folder() / "results.csv").open() as file:
        return [tuple(row[it] for it in columns) for row in csv.DictReader(file)]


def signalled_during(trial, number):
    """Run the sweep, and send it a signal while that trial trains. Return its exit code."""
    (hold := Path(f"hold-{trial}")).touch()
    with Path("output").open("wb") as output:
        pid = launch(["sweep", "sweep.yaml", "--jobs=1"], output.fileno())
    end = time.monotonic() + 60
    while not (Path("held").exists() and (rank := Path("held").read_text())):
        assert time.monotonic() < end, Path("output").read_text()
        time.sleep(0.02)
    # As on a busy machine, the sweep hears of it only after the time for which it meant to wait.
    os.kill(pid, signal.SIGSTOP)
    os.kill(pid, number)
    time.sleep(0.1)
    os.kill(pid, signal.SIGCONT)
    time.sleep(0.7)  # until the rank has heard of it
    hold.unlink()
    code = wait(pid)
    while is_alive(int(rank)):
        assert time.monotonic() < end
        time.sleep(0.02)
    return code


def test_sweep_survives_a_failure_and_an_interruption_and_ranks_by_the_best_value():
    write({"model.curve": {"values": [[2, 2, 2], [3, 1, 9], "=fast"]}})
    assert signalled_during("trial-002", signal.SIGINT) == 130
    assert "trial-002 interrupted" in Path("output").read_text()
    output = command("sweep", "sweep.yaml").output
    assert "trial-001 started" not in output
    assert "trial-003 failed: model.curve (sweep.yaml line 3)" in output
    assert "lowest val/loss" in output
    assert results("rank", "status", "val/loss", "model.curve") == [
        ("1", "finished", "1.0", "[3, 1, 9]"),
        ("2", "finished", "2.0", "[2, 2, 2]"),
        ("", "failed", "", "'=fast"),
    ]
    assert "lowest val/loss by model.curve" in (folder() / "report.html").read_text()

    rerun = shlex.split(output.partition("to rerun the winner: ")[2])
    command(*rerun[3:], "run.dir=again")
    assert (
        summary("again")["metrics"]["test/score"]
        == summary(folder() / "trial-002")["metrics"]["test/score"]
    )

    Path("task.yaml").write_text(Path("task.yaml").read_text() + "vars: {new: 1}\n")
    output = command("sweep", "sweep.yaml", expect=2).output
    assert "the config changed after the start of trial-001, trial-002" in output


@pytest.mark.parametrize("key", ["run.sede", "model.levl"])  # the second is found by a trial
def test_unknown_key_ends_the_whole_sweep(key):
    write({key: {"values": [1, 2]}})
    output = command("sweep", "sweep.yaml", "--jobs=1", expect=2).output
    assert f"error: unknown key {key} (sweep.yaml line 3)" in output
    assert "trial-002" not in output


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ([], 4),
        (["trainer.strategy=ddp_fork", "trainer.devices=2"], 2),
        (["trainer.strategy=hogwild", "trainer.devices=2"], 2),
        (["trainer.enable_checkpointing=false"], None),
    ],
)
@pytest.mark.thorough_except("settings[03]-*")
def test_trial_that_is_behind_stops_at_its_rung(settings, steps):
    write({"model.level": {"values": [0, 5]}}, *settings, early_terminate=HALVING)
    assert "trial-002 stopped early" in command("sweep", "sweep.yaml", "--jobs=1").output
    assert results("status", "val/loss") == [("finished", "1.0"), ("stopped_early", "8.0")]
    stopped = folder() / "trial-002"
    assert summary(stopped)["error"] is None
    assert "test/score" not in summary(stopped)["metrics"]
    assert steps is None or checkpoint(stopped)["global_step"] == steps
    if not settings:
        assert "0 of 2 trials to run" in command("sweep", "sweep.yaml").output
        command("resume", stopped)
        assert (summary(stopped)["status"], summary(stopped)["best"]["value"]) == ("finished", 6)


@pytest.mark.thorough
def test_bayesian_sweep_goes_on_after_a_kill_as_it_would_have():
    keys = {"method": "bayes", "run_cap": 7, "early_terminate": HALVING}
    write({"model.level": {"min": 0.0, "max": 1.0}}, "trainer.max_epochs=2", **keys)
    command("sweep", "sweep.yaml", "--jobs=1")
    unbroken = results("trial", "status", "val/loss", "model.level")
    assert {row[1] for row in unbroken} == {"finished", "stopped_early"}
    Path("runs").rename("unbroken")

    assert signalled_during("trial-006", signal.SIGKILL) == -signal.SIGKILL
    before = [contents(folder() / f"trial-00{number}") for number in range(1, 6)]
    assert "2 of 7 trials to run" in command("sweep", "sweep.yaml", "--jobs=1").output
    assert results("trial", "status", "val/loss", "model.level") == unbroken
    assert [contents(folder() / f"trial-00{number}") for number in range(1, 6)] == before

    command("sweep", "sweep.yaml", "--jobs=2", "--count=9")
    assert len(set(results("model.level"))) == 9
    (folder() / "trials.json").unlink()
    assert "has no entry for trial-" in command("sweep", "sweep.yaml", expect=2).output


def test_bayesian_sweep_stops_at_once_for_a_metric_that_is_not_logged():
    write({"model.level": {"min": 0.0, "max": 1.0}}, method="bayes", metric={"name": "val/los"})
    output = command("sweep", "sweep.yaml", "--jobs=1", expect=2).output
    assert "no trial logged val/los. Did you mean val/loss?" in output
    assert "trial-002" not in output


def test_forked_trial_starts_ddp_ranks_and_ends_as_a_program_does():
    os.environ["PYTHONPATH"] = str(TESTS / "runtime")
    Path("mine.py").write_text(
        "import atexit, multiprocessing, os, scripted\n"
        "multiprocessing.set_start_method('spawn')\n"
        "rank = os.environ.get('LOCAL_RANK', '0')\n"
        "left_open = open(f'notes{rank}', 'w')\n"
        "atexit.register(left_open.write, 'at exit')\n"
        "class Model(scripted.Scripted): pass\n"
    )
    two = ["trainer.strategy=ddp", "trainer.devices=2", "model._target_=mine.Model"]
    write({"model.level": {"value": 1}}, *two)
    assert "trial-001 finished" in command("sweep", "sweep.yaml").output
    assert summary(folder() / "trial-001")["global_step"] == 6
    assert Path("notes0").read_text() == "at exit"


@pytest.mark.parametrize(("impute", "value"), [("worst", None), ("best", 1), ("latest", 2)])
def test_bayes_counts_a_failed_trial_as_impute_says(impute, value):
    metric = {"name": "val/loss", "impute": impute}
    write({"model.level": {"min": 0, "max": 9}}, method="bayes", metric=metric)
    sweep = Sweep(Path("sweep.yaml"), 1, None)
    (trial,), sweep._points = sweep._trials, {1: {}}
    written_run(trial.folder.path, {"val/loss": [3, 1, 2, math.nan]}, status="failed")
    trial.status = "failed"
    assert sweep._evidence(trial).value == value


def test_a_grid_that_was_begun_with_each_max_keeps_its_trials():
    write({"model.level": {"distribution": "q_uniform", "min": 0, "max": 1, "q": 1}})
    Path("runs", f"sweep-sweep-{SearchSpace(Path('sweep.yaml')).digest}").mkdir(parents=True)
    assert len(Sweep(Path("sweep.yaml"), None, None)._trials) == 2
    folder().rmdir()
    command("sweep", "sweep.yaml")
    assert "0 of 1 trials to run" in command("sweep", "sweep.yaml").output


def test_results_that_the_user_has_edited_stay():
    write({"model.level": {"value": 1}})
    command("sweep", "sweep.yaml")
    table = (sheet := folder() / "results.csv").read_text()
    sheet.write_text(table + "my notes\n")
    assert "results-2.csv" in command("sweep", "sweep.yaml").output
    assert sheet.read_text() == table + "my notes\n"
    assert sheet.with_stem("results-2").read_text() == table
