"""Trials of different code, configs or data are never ranked together."""

import csv
import json
import os
import signal
import subprocess
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from groundrod.runtime.common.processes import is_alive

from scripted import scripted_config
from warm import command, contents, launch, linux, summary, wait

pytestmark = linux
MODULE = (
    "import scripted\nSHIFT = 0\nclass Model(scripted.Scripted):\n"
    "    def __init__(self, level: float = 0, offset: float = 0):\n"
    "        super().__init__(level + offset + SHIFT + float(open('rows.txt').read()))\n"
)
EDITS = {  # each lowers every loss by 10
    "the config": ("task.yaml", "offset: 0", "offset: -10"),
    "mine.py": ("mine.py", "SHIFT = 0", "SHIFT = -10"),
    "rows.txt": ("rows.txt", "0", "-10"),
}
SWEEP, REPEAT = ["sweep", "sweep.yaml", "--jobs=1"], ["repeat", "task.yaml", "run.dir=runs/all"]


@pytest.fixture(autouse=True)
def project(isolated):
    Path("mine.py").write_text(MODULE)
    Path("rows.txt").write_text("0")
    edit(scripted_config(), "scripted.Scripted", "mine.Model, offset: 0")
    write_sweep("grid", "{values: [0, 1, 2]}")


def write_sweep(method, levels):
    Path("sweep.yaml").write_text(
        f"method: {method}\nrun_cap: 3\ncommand: [train, task.yaml, '${{args}}']\n"
        f"parameters: {{model.level: {levels}}}\n"
    )


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def undo(name, old, new):
    edit(name, new, old)


def folder():
    (only,) = Path("runs").glob("sweep-*")
    return only


def ranked():
    with (folder() / "results.csv").open() as file:
        return [float(row["val/loss"]) for row in csv.DictReader(file) if row["rank"]]


@contextmanager
def held_in(trial, words):
    """Yield the command's pid while that trial waits in its first step."""
    (hold := Path(f"hold-{trial}")).touch()
    with Path("output").open("wb") as output:
        pid = launch(words, output.fileno())
    end = time.monotonic() + 60
    while not (Path("held").exists() and Path("held").read_text()):
        assert time.monotonic() < end, Path("output").read_text()
        time.sleep(0.02)
    yield pid
    hold.unlink()


@pytest.mark.parametrize("what", EDITS)
@pytest.mark.thorough_except("mine.py")
def test_sweep_goes_on_only_with_what_its_trials_were_trained_on(what):
    command(*SWEEP, "--count=1")
    edit(*EDITS[what])
    assert f"note: {what} changed" in command(*SWEEP, "--count=1").output  # nothing is new
    before = contents("runs")
    output = command(*SWEEP, expect=2).output
    assert f"error: {what} changed after the start of trial-001" in output
    assert f"moving {folder()} away" in output
    assert contents("runs") == before
    undo(*EDITS[what])
    command(*SWEEP, "--count=2")
    assert ranked() == [1, 2]


@pytest.mark.parametrize("what", EDITS)
@pytest.mark.thorough_except("the config")
def test_killed_trial_starts_anew_after_an_edit(what):
    with held_in("trial-001", [*SWEEP, "--count=1"]) as pid:
        os.kill(pid, signal.SIGKILL)
        wait(pid)
        while is_alive(int(Path("held").read_text())):
            time.sleep(0.02)
    edit(*EDITS[what])
    assert f"note: {what} changed" in command(*SWEEP, "--count=1").output
    assert ranked() == [-9]
    assert "resumes" not in summary(folder() / "trial-001")
    assert summary(folder() / "outdated/trial-001-1")["status"] == "running"


@pytest.mark.parametrize("method", ["grid", "bayes"])
@pytest.mark.parametrize("change", ["edit", "delete"])
@pytest.mark.thorough_except("edit-bayes", "delete-grid")
def test_all_trials_run_the_code_and_the_config_of_the_commands_start(change, method):
    write_sweep(method, "{values: [0, 1, 2]}")
    with held_in("trial-001", SWEEP) as pid:
        for name, *texts in (EDITS["the config"], EDITS["mine.py"]):
            edit(name, *texts) if change == "edit" else Path(name).unlink()
    assert wait(pid) == 0, Path("output").read_text()
    assert ranked() == [1, 2, 3]
    assert zipfile.ZipFile(folder() / "trial-003/code.zip").read("mine.py").decode() == MODULE


def test_a_trial_that_is_resumed_by_hand_runs_the_current_code():
    with held_in("trial-001", [*REPEAT, "run.seed=0,1", "--jobs=1"]) as pid:
        edit(*EDITS["mine.py"])
    assert wait(pid) == 0
    assert summary("runs/all/trial-002")["best"]["value"] == 1
    assert (
        "mine.py has changed" in command("resume", "all/trial-002", "trainer.max_epochs=4").output
    )
    assert summary("runs/all/trial-002")["best"]["value"] < 0


def test_edit_of_the_data_while_a_sweep_runs_stops_it():
    with held_in("trial-002", SWEEP) as pid:
        edit(*EDITS[what := "rows.txt"])
    assert wait(pid) == 2
    assert f"error: {what} changed while the sweep ran" in Path("output").read_text()
    assert not (folder() / "trial-003").exists()
    assert len(ranked()) == 1
    undo(*EDITS[what])
    command(*SWEEP)
    assert ranked() == [1, 2, 3]


def test_repeat_averages_no_seeds_of_different_data_and_compare_keeps_them_apart():
    command(*REPEAT, "run.seed=0,1")
    edit(*EDITS["rows.txt"])
    assert "rows.txt changed" in command(*REPEAT, "run.seed=0,1,2", expect=2).output
    command(*REPEAT, "run.seed=2,3")
    assert "trial-001, trial-002, and" in command(*REPEAT, "run.seed=0,1,2,3", expect=2).output
    output = command("compare", "all").output
    assert "These runs differ in rows.txt" in output
    assert "is ahead" not in output
    means = [line.split() for line in output.splitlines() if line.startswith("lowest val/loss")]
    assert [(it[2], it[-1]) for it in means] == [("1", "2"), ("-9", "2")]
    assert "Ranked apart, as they differ in rows.txt" in command("runs").output


def test_trial_that_was_resumed_with_other_settings_or_data_is_not_ranked():
    command(*SWEEP, "--count=1")
    edit(*EDITS["rows.txt"])
    command("resume", folder() / "trial-001", "trainer.max_epochs=4")
    output = command(*SWEEP, "--count=1", expect=2).output
    assert "trainer.max_epochs (in a resume), rows.txt (in a resume) changed" in output


def test_a_file_that_the_trials_write_is_no_edit():
    edit("mine.py", "offset: float = 0", "offset: float = 0, log: str = ''")
    with Path("mine.py").open("a") as file:
        file.write("    def on_test_end(self): print('tested', file=open('log.txt', 'a'))\n")
    command(*REPEAT, "run.seed=0,1", "model.log=log.txt", "--jobs=1")
    assert Path("log.txt").read_text() == "tested\n" * 2


def test_trials_that_recorded_no_files_are_judged_by_their_config_and_commit():
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "mine.py"], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    edit("mine.py", "import scripted", "import scripted  # not committed")
    command(*SWEEP, "--count=1")
    earlier = {key: it for key, it in summary(folder() / "trial-001").items() if key != "inputs"}
    (folder() / "trial-001/summary.json").write_text(json.dumps(earlier))
    (folder() / "trials.json").unlink()
    for what in ("the config", "mine.py"):
        edit(*EDITS[what])
        assert f"error: {what} changed" in command(*SWEEP, expect=2).output
        undo(*EDITS[what])
    subprocess.run([*git, "commit", "-am", "Comment"], check=True, capture_output=True)
    assert "no files of code or data are recorded" in command(*SWEEP, "--count=2").output
    assert ranked() == [1, 2]
    assert "changed" not in command(*SWEEP, "--count=2").output
    edit(*EDITS["rows.txt"])
    assert "trial-001, trial-002, and" in command(*SWEEP, expect=2).output


def test_another_version_of_torch_is_other_code():
    command(*SWEEP, "--count=1")
    edit(folder() / "trial-001/summary.json", '"torch": "', '"torch": "0.')
    assert "the version of torch changed" in command(*SWEEP, expect=2).output
