"""Train a small task on one device and on all, and compare the weights."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from ...common.project import PACKAGE, RUNTIME
from .probe_result import ProbeResult

SECONDS = 300  # as for the link, since NCCL starts slowly on a large node
TASK = f"{RUNTIME}.entries.probes.small_task.SmallTask"
_ROUNDING = 1e-4


def compare_runs(accelerator: str, devices: int, task: str = TASK) -> ProbeResult:
    """Both are real runs, with a step of one batch for each device."""
    config = {
        "model": {"_target_": task, "batches": 6 * devices + 1},
        "wandb": {"mode": "disabled"},
    }
    config["trainer"] = {"accelerator": accelerator, "max_epochs": 2}
    config["run"] = {"batches_per_step": devices}
    deadline, weights = time.monotonic() + SECONDS, []
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (home / "task.yaml").write_text(json.dumps(config))
        runs = {count: _start(home, count, stack) for count in (1, devices)}
        for count, process in runs.items():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                return ProbeResult(status="hung", detail=f"the run on {count} did not end")
            if process.returncode:
                output = (home / f"{count}.log").read_text("utf-8", "replace")
                error = " ".join((output.partition("error: ")[2] or output[-500:]).split())
                return ProbeResult(status="failed", detail=f"the run on {count}: {error[:500]}")
            weights.append(json.loads((home / str(count) / "weights.json").read_bytes()))
    gap = max(abs(one - other) for one, other in zip(*weights, strict=True))
    detail = f"after 14 steps, the weights from 1 device and from {devices} differ by {gap:.0e}"
    return ProbeResult(status="ok" if gap <= _ROUNDING else "wrong values", detail=detail)


def _start(home: Path, count: int, stack: ExitStack) -> "subprocess.Popen[bytes]":
    words = ["train", "task.yaml", f"trainer.devices={count}", f"run.dir={count}"]
    words.append(f"trainer.strategy={'ddp' if count > 1 else 'single'}")
    own = {k: it for k, it in os.environ.items() if not k.startswith(("SLURM_", "WANDB_"))}
    log = stack.enter_context((home / f"{count}.log").open("wb"))
    command = [sys.executable, "-m", PACKAGE, *words]
    process = stack.enter_context(
        subprocess.Popen(command, cwd=home, env=own, stdout=log, stderr=log)
    )
    stack.callback(process.kill)
    return process
