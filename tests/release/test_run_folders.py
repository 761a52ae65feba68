"""Run folders of each release open whole, and give what that release gave."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import groundrod
import groundrod.tasks

from harness import finish, start
from make_fixtures import NO_DROPOUT
from warm import checkpoint, command, contents, linux, summary

pytestmark = linux
HERE = Path(__file__).parent
FIRST, SECOND = "format1", "a7ccc82"
EXPECTED = {it: json.loads((HERE / it / "expected.json").read_bytes()) for it in (FIRST, SECOND)}
each_release = pytest.mark.parametrize("release", EXPECTED)
each_run = pytest.mark.parametrize(
    ("release", "run"),
    [
        (release, run)
        for release, runs in EXPECTED.items()
        for run in runs
        if "trial-002" not in run and "repeat" not in run
    ],
)


@pytest.fixture(autouse=True)
def project(isolated, release, monkeypatch):
    shutil.copytree(HERE / release, ".", dirs_exist_ok=True)
    for task in HERE.glob("pinned_*.py"):
        shutil.copy(task, ".")
    # `new` wrote flats.py into the package.
    monkeypatch.setattr(groundrod.tasks, "__path__", [str(HERE / release)])


def table(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def lowest_loss(run):
    return min(float(row["val/loss"]) for row in table(f"{run}/metrics.csv") if row["val/loss"])


@each_release
def test_runs_are_listed(release):
    listed = {words[0]: words[1:3] for words in map(str.split, command("runs").output.splitlines())}
    for run in EXPECTED[release]:
        status = "interrupted" if run == "runs/stopped" else "finished"
        assert listed[run] == [status, f"val/loss={lowest_loss(run):.5g}"]


@pytest.mark.parametrize("release", [SECOND])
def test_runs_gives_the_json_that_the_release_gave(release):
    listed = {entry["name"]: entry for entry in json.loads(command("runs", "--json").output)}
    for run, expected in EXPECTED[release].items():
        assert expected["listed"].items() <= listed[run].items()
    assert list(listed) == sorted(EXPECTED[release], key=lowest_loss)


@each_release
def test_compare_shows_each_runs_best_value(release):
    before = contents("runs")
    output = command("compare", *EXPECTED[release]).output
    page = Path("runs/compare.html").read_text(encoding="utf-8")
    for run in EXPECTED[release]:
        assert f"{lowest_loss(run):.5g}" in output
        assert Path(run).name in page
    assert before.items() <= contents("runs").items()


@each_release
def test_prune_deletes_the_spare_checkpoints_alone(release):
    remaining = contents("runs")
    for run, expected in EXPECTED[release].items():
        kept = expected.get("kept", ["best.ckpt", "last.ckpt"])  # the first release had no prune
        for path in Path(run, "checkpoints").iterdir():
            if path.name not in kept:
                del remaining[path]
    command("prune", "--yes")
    assert contents("runs") == remaining


@each_run
def test_eval_predict_and_export(release, run):
    expected = EXPECTED[release][run]
    loss = float(command("eval", run).output.rpartition("test/loss=")[2])
    assert loss == pytest.approx(expected["eval"], rel=1e-5)
    command("predict", run, "new_flats.csv" if run == "runs/table" else "point.txt", "--output=out")
    rows = [list(row.values()) for row in table("out")]
    old_rows = np.reshape(expected["predict"], (len(rows), -1)).tolist()
    for (*cells, confidence), old in zip(rows, old_rows, strict=True):
        assert cells == old[:-1]
        assert float(confidence) == pytest.approx(float(old[-1]), abs=2e-4)

    command("export", run)
    model = groundrod.load(run).model
    best = checkpoint(run, "best")["state_dict"]
    torch.testing.assert_close(model.state_dict(), best, rtol=0, atol=0)
    inputs = [torch.randn(5, 2)]
    if run == "runs/table":
        inputs = [torch.randn(5, 4), torch.ones(5, 1, dtype=torch.long)]
    exported = torch.export.load(f"{run}/model.pt2").module()
    torch.testing.assert_close(exported(*inputs), model(*inputs))


@each_run
@pytest.mark.preloaded
def test_resume_goes_on_as_the_release_did(release, run):
    before, rows = summary(run), table(f"{run}/metrics.csv")
    assert checkpoint(run)["run_position"]["epoch_over"] == (run != "runs/stopped")
    if run == "runs/stopped":  # ddp starts the program again, which a forked run can't
        finish(start("resume", run, "trainer.max_epochs=3", NO_DROPOUT))
    else:
        command("resume", run, "trainer.max_epochs=3", NO_DROPOUT)
    after, expected = summary(run), EXPECTED[release][run]["resumed"]

    assert (after["status"], after["metrics"]["epoch"]) == ("finished", 2)
    for kept in ("command", "versions", "wandb_id", "data", "class_names"):
        assert after[kept] == before[kept]
    trained = [row for row in rows if not row.get("test/loss")]
    resumed = table(f"{run}/metrics.csv")
    assert all(old.items() <= new.items() for old, new in zip(trained, resumed, strict=False))
    assert [row["epoch"] for row in resumed if row["val/loss"]] == ["0", "1", "2"]
    if run == "runs/hogwild":  # its updates race
        steps = checkpoint(run)["optimizer_states"][0]["state"][0]["step"]
        assert steps == pytest.approx(3 * 48, abs=6)
        return
    saved = torch.load(f"{run}/checkpoints/last.ckpt", weights_only=run != "runs/stateful")
    weight = saved["state_dict"]["net.0.weight"].flatten().tolist()
    assert weight == pytest.approx(expected["weight"], rel=1e-4)
    if run == "runs/stateful":
        (stop,) = (state for name, state in saved["callbacks"].items() if "EarlyStopping" in name)
        assert stop["wait_count"] == 2
        assert Path(saved["notes"]) == Path("notes/0/1/2")
    metrics = {name: expected[name] for name in expected.keys() - {"weight", "perf/samples_per_s"}}
    if run == "runs/stateful":  # the release drew another split for this test, but not for eval
        metrics["test/loss"] = float(command("eval", run).output.rpartition("test/loss=")[2])
    assert {name: after["metrics"][name] for name in metrics} == pytest.approx(metrics, rel=1e-4)


@pytest.mark.parametrize("release", [SECOND])
def test_an_array_and_a_path_go_on_as_objects_and_need_no_trust(release):
    command("resume", "runs/stateful", "trainer.max_epochs=3")
    last = "runs/stateful/checkpoints/last.ckpt"
    saved = torch.load(last, weights_only=False)
    assert (type(saved["shift"]), saved["notes"]) == (np.ndarray, Path("notes/0/1/2"))
    torch.save(saved | {"from": os.urandom(8).hex()}, last)  # now it is a stranger's
    command("resume", "runs/stateful", "trainer.max_epochs=4")


@each_release
def test_a_new_run_starts_from_old_weights(release):
    settings = ["run.init_from=runs/hogwild", "model.lr=0", "trainer.max_epochs=1"]
    command("train", "pinned.yaml", "run.dir=new", *settings)
    old = checkpoint("runs/hogwild", "best")["state_dict"]
    torch.testing.assert_close(checkpoint("new")["state_dict"], old, rtol=0, atol=0)


@each_release
def test_sweep_keeps_its_trials_and_goes_on(release):
    (sweep,) = Path("runs").glob("sweep-*")
    before = {row["trial"]: row | {"rank": ""} for row in table(sweep / "results.csv")}
    output = command("sweep", "sweep.yaml", "--count=3", deadline=200).output
    assert f"{sweep}, 1 of 3 trials to run" in output
    after = {row["trial"]: row | {"rank": ""} for row in table(sweep / "results.csv")}
    assert after.pop("trial-003")["status"] == "finished"
    assert after == before


@pytest.mark.parametrize("release", [SECOND])
def test_repeat_trains_only_what_is_missing(release):
    (folder,) = Path("runs").glob("repeat-*")
    before = {run.parent: contents(run.parent) for run in folder.glob("*/summary.json")}
    command("repeat", "pinned.yaml", "run.seed=1,2,3", deadline=200)
    assert list(Path("runs").glob("repeat-*")) == [folder]
    assert (len(before), len(list(folder.glob("*/summary.json")))) == (2, 3)
    assert {run: contents(run) for run in before} == before
