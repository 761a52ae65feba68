"""Run folders of the first release open whole, and give what that release gave."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch

import pinned_task
from harness import finish, start
from warm import checkpoint, command, linux, summary

pytestmark = linux
FIXTURES = Path(__file__).with_name("format1")
EXPECTED = json.loads((FIXTURES / "expected.json").read_bytes())
SWEEP = next(Path(run).parent for run in EXPECTED if "sweep" in run)
each_run = pytest.mark.parametrize("run", [run for run in EXPECTED if "trial-002" not in run])


@pytest.fixture(autouse=True)
def project(isolated):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    shutil.copy(pinned_task.__file__, ".")


def table(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_runs_are_listed():
    listed = {words[0]: words[1:3] for words in map(str.split, command("runs").output.splitlines())}
    for run in EXPECTED:
        status = "interrupted" if run == "runs/stopped" else "finished"
        assert listed[run] == [status, f"val/loss={summary(run)['metrics']['val/loss']:.5g}"]


@each_run
def test_eval_predict_and_export(run):
    expected = EXPECTED[run]
    loss = float(command("eval", run).output.rpartition("test/loss=")[2])
    assert loss == pytest.approx(expected["eval"], rel=1e-5)
    *cells, confidence = command("predict", run, "point.txt").output.splitlines()[1].split(",")
    assert cells == expected["predict"][:2]
    assert float(confidence) == pytest.approx(float(expected["predict"][2]), abs=2e-4)

    command("export", run)
    model, points = pinned_task.Model().eval(), torch.randn(5, 2)
    model.load_state_dict(checkpoint(run, "best")["state_dict"])
    exported = torch.export.load(f"{run}/model.pt2").module()
    torch.testing.assert_close(exported(points), model(points))


@each_run
def test_resume_goes_on_as_the_release_did(run):
    before, rows = summary(run), table(f"{run}/metrics.csv")
    assert checkpoint(run)["run_position"]["epoch_over"] == (run != "runs/stopped")
    if run == "runs/stopped":  # ddp starts the program again, which a forked run can't
        finish(start("resume", run, "trainer.max_epochs=3"))
    else:
        command("resume", run, "trainer.max_epochs=3")
    after, expected = summary(run), EXPECTED[run]["resumed"]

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
    weight = checkpoint(run)["state_dict"]["net.0.weight"].flatten().tolist()
    assert weight == pytest.approx(expected["weight"], rel=1e-4)
    for name in ("train/loss_epoch", "train/mean", "val/loss", "test/loss"):
        assert after["metrics"][name] == pytest.approx(expected[name], rel=1e-4)


def test_a_new_run_starts_from_old_weights():
    settings = ["run.init_from=runs/hogwild", "model.lr=0", "trainer.max_epochs=1"]
    command("train", "pinned.yaml", "run.dir=new", *settings)
    old = checkpoint("runs/hogwild", "best")["state_dict"]
    torch.testing.assert_close(checkpoint("new")["state_dict"], old, rtol=0, atol=0)


def test_sweep_keeps_its_trials_and_goes_on():
    before = {row["trial"]: row | {"rank": ""} for row in table(SWEEP / "results.csv")}
    output = command("sweep", "sweep.yaml", "--count=3", deadline=200).output
    assert f"{SWEEP}, 1 of 3 trials to run" in output
    after = {row["trial"]: row | {"rank": ""} for row in table(SWEEP / "results.csv")}
    assert after.pop("trial-003")["status"] == "finished"
    assert after == before
