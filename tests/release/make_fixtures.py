"""Write a release's folder with that release: `python tests/release/make_fixtures.py COMMIT`.

It holds that release's run folders, and in expected.json what that release made of them.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

FIRST = "11ae816"
FOLDERS = {FIRST: "format1", "a7ccc82": "a7ccc82"}
HERE = Path(__file__).resolve().parent
CONFIG = """\
model: {_target_: pinned_task.Model, lr: 0.05}
data: {_target_: pinned_task.Data}
trainer: {accelerator: cpu, max_epochs: 2, log_every_n_steps: 8}
run: {monitor: val/loss, threads: 1}
"""
SWEEP = """\
method: random
run_cap: 2
metric: {name: test/loss}
command: ["${env}", "${interpreter}", -m, groundrod, train, pinned.yaml, "${args_no_hyphens}"]
parameters:
  model.lr: {distribution: log_uniform_values, min: 0.01, max: 0.1}
"""
# No epoch gains `min_delta`, so EarlyStopping counts each one after the first.
STATEFUL = """\
extends: pinned.yaml
model: {_target_: pinned_stateful_task.Model}
data: {_target_: pinned_stateful_task.Data}
callbacks:
  stop: {_target_: lightning.pytorch.callbacks.EarlyStopping, monitor: val/loss, min_delta: 9}
  top:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    monitor: val/loss
    save_top_k: 2
    save_weights_only: true
"""
NEW_FLATS = """\
price;district;age;rooms;area
310;{district};12;3;71,5
1.250;Nowhere;;1;28
"""
# A release may change the random numbers of a step, and nothing else.
NO_DROPOUT = "callbacks.still._target_=pinned_callback.NoDropout"
RUNS = {
    "finished": [],
    "stopped": ["trainer.strategy=ddp", "trainer.devices=2"],
    "hogwild": ["trainer.strategy=hogwild", "trainer.devices=2"],
}


def command(*words, expect=0, **variables):
    # The shell gives its own number to the supervisor, so that the task can signal it.
    line = ["sh", "-c", 'SUPERVISOR=$$ exec python -m groundrod "$@"', "sh", *words]
    done = subprocess.run(line, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout


def train_first_runs(search):
    files = {"pinned.yaml": CONFIG, "sweep.yaml": SWEEP.replace("random", search)}
    for name, text in (files | {"point.txt": "1 0.5\n"}).items():
        Path(name).write_text(text)
    for name, settings in RUNS.items():
        stop = {"STOP_AT": "29", "expect": 143} if name == "stopped" else {}
        command("train", "pinned.yaml", f"run.dir=runs/{name}", *settings, **stop)
    command("sweep", "sweep.yaml")


def train_later_runs(source):
    """Those that the first release could not make."""
    Path("stateful.yaml").write_text(STATEFUL)
    command("train", "stateful.yaml", "run.dir=runs/stateful")
    command("repeat", "pinned.yaml", "run.seed=1,2")

    command("new", "flats", "--kind", "table")
    for name in ("flats.py", "flats.csv"):
        shutil.copy(source / "src/groundrod/tasks" / name, ".")
    shutil.copy(source / "configs/flats.yaml", ".")
    district = Path("flats.csv").read_text().splitlines()[1].split(",")[3]
    Path("new_flats.csv").write_text(NEW_FLATS.format(district=district))
    small = ["model.hidden=4", "model.embedding=2", "trainer.max_epochs=2", "run.threads=1"]
    command("train", "flats.yaml", "run.dir=runs/table", "trainer.accelerator=cpu", *small)


def observe(run):
    """What eval and predict print, and where a resume to three epochs leads."""
    seen = {"eval": float(command("eval", run).rpartition("test/loss=")[2])}
    rows = command("predict", run, "new_flats.csv" if run == "runs/table" else "point.txt")
    seen["predict"] = ",".join(rows.splitlines()[1:]).split(",")
    return seen | {"resumed": resumed(run)}


def resumed(run):
    shutil.copytree(run, "copy")
    command("resume", "copy", "trainer.max_epochs=3", NO_DROPOUT)
    weights = torch.load("copy/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    seen = {"weight": weights["net.0.weight"].flatten().tolist()}
    seen |= json.loads(Path("copy/summary.json").read_bytes())["metrics"]
    shutil.rmtree("copy")
    return seen


def observe_later(run):
    """What `runs --json` says of the run, and which checkpoints `prune` leaves."""
    listed = next(it for it in json.loads(command("runs", "--json")) if it["name"] == run)
    shutil.copytree(run, "copy")
    command("prune", "copy", "--yes")
    kept = sorted(path.name for path in Path("copy/checkpoints").iterdir())
    shutil.rmtree("copy")
    return {"listed": listed, "kept": kept}


def main(release, scratch):
    archive, source = scratch / "release.zip", scratch / "release"
    subprocess.run(["git", "archive", "-o", archive, release], cwd=HERE.parents[1], check=True)
    shutil.unpack_archive(archive, source)
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = f"{source / 'src'}{os.pathsep}{HERE}"
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    (project := scratch / "project").mkdir()
    os.chdir(project)

    train_first_runs("random" if release == FIRST else "bayes")
    if release != FIRST:
        train_later_runs(source)
    runs = [path.parent.as_posix() for path in sorted(Path().glob("runs/**/summary.json"))]
    expected = {
        run: observe(run) | ({} if release == FIRST else observe_later(run)) for run in runs
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")

    shutil.rmtree(fixtures := HERE / FOLDERS[release], ignore_errors=True)
    # W&B's files describe the machine, and no command reads them.
    shutil.copytree(project, fixtures, ignore=shutil.ignore_patterns("wandb"))
    for path in filter(Path.is_file, fixtures.rglob("*")):
        for place in (HERE.parents[1], Path.home(), sys.prefix):
            assert os.fsencode(f"{place}/") not in path.read_bytes(), f"{path} names {place}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", choices=FOLDERS)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args().release, Path(folder))
