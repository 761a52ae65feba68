"""Run one plain module under stock Lightning and under `train`, with nothing changed in it."""

import json
import time
from pathlib import Path

import yaml
from baselines.classic import BATCH
from measuring import HERE, Figures, measure
from networks import WORK
from stopwatch import WARM_UP
from turns import training_seconds

# In shorter turns, what a run does by the clock would take a multiple of its real share.
_TURN = 1
_MOST_RANKS_IN_TURNS = 8  # for the memory
_TRAIN = ["-m", "groundrod", "train"]


def speeds(
    scratch: Path, network: str, root: str, accelerator: str, devices: int, *variants: str
) -> Figures:
    """Return the samples per second, and the seconds to the first step, of stock Lightning and us.

    The `variants` of ours are `script`, `tuned` and `exact`.
    """
    config, tuned = (scratch / f"{network}_{accelerator}{end}.yaml" for end in ("", "_tuned"))
    work, model = WORK[network], {"_target_": "unchanged.Model", "network": network, "root": root}
    config.write_text(json.dumps({"model": model, "trainer": work.trainer(accelerator, devices)}))
    figures = {}
    if "tuned" in variants:
        figures["tuning"] = measure("-m", "groundrod", "tune", str(config))["seconds"]
        figures |= {f"run.{it}": 1.0 for it in yaml.safe_load(tuned.read_text()).get("run", {})}
    script = [str(HERE / "unchanged.py"), network, root, accelerator, str(devices)]
    commands = {
        "stock": script,
        "ours": [*_TRAIN, str(config)],
        "script": [*_TRAIN, f"trainer.devices={devices}", "--", *script],
        "tuned": [*_TRAIN, str(tuned)],
        "exact": [*_TRAIN, str(config), "run.exact_sums=true"],
    }
    if "script" in variants:  # with devices that only the script knows
        began = time.time()
        measure(*_TRAIN, "trainer.max_steps=1", "--", *script, inside=scratch)
        figures["unannounced_start"] = (scratch / "began").stat().st_mtime - began
    runs = {name: commands[name] for name in ("stock", "ours", *variants)}
    together = [runs] if devices <= _MOST_RANKS_IN_TURNS else [{k: it} for k, it in runs.items()]
    seconds = {k: it for each in together for k, it in training_seconds(each, _TURN).items()}
    samples = work.rows * work.epochs - WARM_UP * devices * BATCH
    return figures | seconds | {name: samples / seconds[name] for name in runs}


def save_pauses(scratch: Path) -> Figures:
    """Return the seconds for which training stands still for a checkpoint of 720 MB."""
    trainer = {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "max_epochs": 4}
    task = {"model": {"_target_": "large_model.Model"}, "trainer": trainer}
    (config := scratch / "large.yaml").write_text(json.dumps(task))
    return {
        "stock": measure(str(HERE / "large_model.py"), json.dumps(trainer))["pause"],
        "ours": measure("-m", "groundrod", "train", str(config))["pause"],
    }
