"""Run one plain module under stock Lightning and under `train`, with nothing changed in it."""

import json
from pathlib import Path

from measuring import HERE, Figures, measure
from turns import training_seconds

_EPOCHS = {"cnn": 3, "mlp": 6, "resnet": 3}


def speeds(scratch: Path, network: str, root: str, accelerator: str, devices: int) -> Figures:
    """Return the samples per second of stock Lightning, of ours, and of ours after `tune`."""
    config, tuned = (scratch / f"{network}_{accelerator}{end}.yaml" for end in ("", "_tuned"))
    epochs = _EPOCHS[network]
    model = {"_target_": "unchanged.Model", "network": network, "root": root}
    trainer = {"accelerator": accelerator, "devices": devices, "max_epochs": epochs}
    trainer["strategy"] = "ddp" if devices > 1 else "single"
    config.write_text(json.dumps({"model": model, "trainer": trainer}))
    figures = {}
    if not tuned.exists():
        figures["tuning"] = measure("-m", "groundrod", "tune", str(config))["seconds"]
        print(tuned.read_text())
    stock = [str(HERE / "unchanged.py"), network, root, str(epochs), accelerator, str(devices)]
    runs = {"stock": stock, "ours": ["-m", "groundrod", "train", str(config)]}
    runs["tuned"] = ["-m", "groundrod", "train", str(tuned)]
    samples = 60_000 * (epochs - 1)
    return figures | {name: samples / seconds for name, seconds in training_seconds(runs).items()}


def save_pauses(scratch: Path) -> Figures:
    """Return the seconds for which training stands still for a checkpoint of 720 MB."""
    trainer = {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "max_epochs": 4}
    task = {"model": {"_target_": "large_model.Model"}, "trainer": trainer}
    (config := scratch / "large.yaml").write_text(json.dumps(task))
    return {
        "stock": measure(str(HERE / "large_model.py"), json.dumps(trainer))["pause"],
        "ours": measure("-m", "groundrod", "train", str(config))["pause"],
    }
