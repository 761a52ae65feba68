"""Run one plain module under stock Lightning and under `train`, with nothing changed in it."""

import json
import shutil
import subprocess
from pathlib import Path

from measuring import HERE, Figures, measure
from turns import training_seconds

_BEFORE_THE_SAME_RUN = "a7ccc82"  # the release in which the devices decided the run
_ON_THE_PATH = (
    "import os, sys; os.environ['PYTHONPATH'] += os.pathsep + sys.argv[1]; "
    "os.execv(sys.executable, [sys.executable, *sys.argv[2:]])"
)
_EPOCHS = {"cnn": 3, "mlp": 6, "resnet": 3}


def speeds(scratch: Path, network: str, root: str, accelerator: str, devices: int) -> Figures:
    """Return the samples per second of stock Lightning, of ours, and on CPUs after `tune`."""
    config, tuned = (scratch / f"{network}_{accelerator}{end}.yaml" for end in ("", "_tuned"))
    epochs = _EPOCHS[network]
    model = {"_target_": "unchanged.Model", "network": network, "root": root}
    trainer = {"accelerator": accelerator, "devices": devices, "max_epochs": epochs}
    trainer["strategy"] = "ddp" if devices > 1 else "single"
    config.write_text(json.dumps({"model": model, "trainer": trainer}))
    figures = {}
    if accelerator == "cpu" and not tuned.exists():
        figures["tuning"] = measure("-m", "groundrod", "tune", str(config))["seconds"]
        print(tuned.read_text())
    stock = [str(HERE / "unchanged.py"), network, root, str(epochs), accelerator, str(devices)]
    runs = {"stock": stock, "ours": ["-m", "groundrod", "train", str(config)]}
    if tuned.exists():
        runs["tuned"] = ["-m", "groundrod", "train", str(tuned)]
    samples = 60_000 * (epochs - 1)
    return figures | {name: samples / seconds for name, seconds in training_seconds(runs).items()}


def cost_of_the_same_run(scratch: Path, root: str, devices: int) -> Figures:
    """Return the MLP's samples per second now, in that release, and with exact sums."""
    if not (release := scratch / "release").exists():
        archive = ["git", "archive", "-o", f"{release}.zip", _BEFORE_THE_SAME_RUN, "src", "configs"]
        subprocess.run(archive, cwd=HERE.parent, check=True)
        shutil.unpack_archive(f"{release}.zip", release)
    trainer = {"accelerator": "cpu", "devices": devices, "max_epochs": _EPOCHS["mlp"]}
    trainer["strategy"] = "ddp" if devices > 1 else "single"
    model = {"_target_": "unchanged.Model", "network": "mlp", "root": root}
    (config := scratch / "same.yaml").write_text(json.dumps({"model": model, "trainer": trainer}))
    now = ["-m", "groundrod", "train", str(config)]
    then = ["-c", _ON_THE_PATH, str(release / "src"), *now]
    runs = {"ours 1": now, "release 1": then, "release 2": then, "ours 2": now}  # mirrored
    runs |= {"exact 1": [*now, "run.exact_sums=true"]} if devices > 1 else {}
    seconds, samples = training_seconds(runs), 60_000 * (_EPOCHS["mlp"] - 1)
    kinds = {name.split()[0] for name in runs}
    taken = {kind: [it for name, it in seconds.items() if name.startswith(kind)] for kind in kinds}
    return {kind: samples * len(it) / sum(it) for kind, it in sorted(taken.items())}


def save_pauses(scratch: Path) -> Figures:
    """Return the seconds for which training stands still for a checkpoint of 720 MB."""
    trainer = {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "max_epochs": 4}
    task = {"model": {"_target_": "large_model.Model"}, "trainer": trainer}
    (config := scratch / "large.yaml").write_text(json.dumps(task))
    return {
        "stock": measure(str(HERE / "large_model.py"), json.dumps(trainer))["pause"],
        "ours": measure("-m", "groundrod", "train", str(config))["pause"],
    }
