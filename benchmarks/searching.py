"""How much training a Bayesian search with early termination needs to match a random search."""

import csv
import json
import tempfile
from pathlib import Path

from measuring import Figures, measure

_RANDOM_TRIALS, _TRIALS_AT_A_TIME = 30, 10
_TASK = {
    "model": {"_target_": "search_task.Perceptron"},
    "data": {"_target_": "groundrod.tasks.mnist.MNISTData", "source": "sample", "batch_size": 128},
    "trainer": {"accelerator": "cpu", "max_epochs": 27, "limit_test_batches": 0},
    "run": {"monitor": "val/loss", "threads": 1},
}
_PARAMETERS = {
    "model.lr": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1.0},
    "model.momentum": {"min": 0.0, "max": 0.99},
    "model.weight_decay": {"distribution": "log_uniform_values", "min": 1e-6, "max": 0.1},
    "model.dropout": {"min": 0.0, "max": 0.7},
    "model.hidden": {"min": 16, "max": 256},
}
_BAYES = {"method": "bayes", "early_terminate": {"type": "hyperband", "min_iter": 3, "eta": 3}}


def _sweep(folder: Path, seed: int, search: dict, count: int, jobs: int) -> list[tuple[float, int]]:
    """Return each trial's best value and its steps, in the order in which they were run."""
    name = search["method"]
    command = ["train", "task.yaml", f"run.seed={seed}", "wandb.mode=disabled", "${args}"]
    (folder / "task.yaml").write_text(json.dumps(_TASK))
    (folder / f"{name}.yaml").write_text(
        json.dumps(search | {"command": command, "parameters": _PARAMETERS})
    )
    options = f"--count={count}", f"--jobs={jobs}"
    measure("-m", "groundrod", "sweep", f"{name}.yaml", *options, inside=folder)
    (results,) = folder.glob(f"runs/sweep-{name}-*/results.csv")
    trials = []
    for row in sorted(csv.DictReader(results.read_text().splitlines()), key=lambda it: it["trial"]):
        summary = json.loads((results.parent / row["trial"] / "summary.json").read_bytes())
        trials.append((float(row["val/loss"] or "inf"), summary["global_step"]))
    return trials


def steps_to_match(seed: int) -> Figures:
    """The search gives up once it has trained as much as the random one."""
    with tempfile.TemporaryDirectory() as scratch:
        drawn = _sweep(Path(scratch), seed, {"method": "random"}, _RANDOM_TRIALS, jobs=2)
        target, budget = min(drawn)[0], sum(steps for _, steps in drawn)
        best, spent, count = float("inf"), 0, 0
        while best > target and spent < budget:
            # One trial at a time, so that the search is the same whenever it is run.
            trials = _sweep(Path(scratch), seed, _BAYES, count + _TRIALS_AT_A_TIME, jobs=1)
            for value, steps in trials[count:]:
                if best > target and spent < budget:
                    best, spent, count = min(best, value), spent + steps, count + 1
    return {"random": budget, "target": target, "bayes": spent, "best": best, "trials": count}
