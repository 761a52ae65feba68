"""Write format1/ with the first release: `python tests/release/make_format1.py`.

It holds that release's run folders, and in expected.json what that release made of them.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

RELEASE = "11ae816"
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


def observe(run):
    """What eval and predict print, and where a resume to three epochs leads."""
    seen = {"eval": float(command("eval", run).rpartition("=")[2])}
    seen["predict"] = command("predict", run, "point.txt").splitlines()[1].split(",")
    shutil.copytree(run, "copy")
    command("resume", "copy", "trainer.max_epochs=3")
    weights = torch.load("copy/checkpoints/last.ckpt", weights_only=True)["state_dict"]
    seen["resumed"] = {"weight": weights["net.0.weight"].flatten().tolist()}
    seen["resumed"] |= json.loads(Path("copy/summary.json").read_bytes())["metrics"]
    shutil.rmtree("copy")
    return seen


def main(scratch):
    archive = scratch / "release.zip"
    subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=HERE.parents[1], check=True)
    shutil.unpack_archive(archive, scratch / "release")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ["PYTHONPATH"] = f"{scratch / 'release/src'}{os.pathsep}{HERE}"
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    (project := scratch / "project").mkdir()
    os.chdir(project)
    for name, text in {"pinned.yaml": CONFIG, "sweep.yaml": SWEEP, "point.txt": "1 0.5\n"}.items():
        Path(name).write_text(text)

    for name, settings in RUNS.items():
        stop = {"STOP_AT": "29", "expect": 143} if name == "stopped" else {}
        command("train", "pinned.yaml", f"run.dir=runs/{name}", *settings, **stop)
    command("sweep", "sweep.yaml")
    runs = [path.parent.as_posix() for path in sorted(Path().glob("runs/**/summary.json"))]
    expected = {run: observe(run) for run in runs}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")

    shutil.rmtree(HERE / "format1", ignore_errors=True)
    # W&B's files describe the machine, and no command reads them.
    shutil.copytree(project, HERE / "format1", ignore=shutil.ignore_patterns("wandb"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
