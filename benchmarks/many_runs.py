"""Make folders with many runs, or long ones, from one real run."""

import json
import random
import shutil
from pathlib import Path

_FILES = ("config.yaml", "metrics.csv", "summary.json")


def copies(run: Path, project: Path, count: int) -> list[Path]:
    """Return runs in the project's runs/ that differ in their seed and learning rate."""
    folders = [project / "runs" / str(number) for number in range(count)]
    for number, folder in enumerate(folders):
        folder.mkdir(parents=True)
        for name in _FILES:
            shutil.copy(run / name, folder)
        config = (run / "config.yaml").read_text().replace("seed: 0", f"seed: {number % 2}")
        (folder / "config.yaml").write_text(config.replace("lr: 0.01", f"lr: {number // 2}.01"))
    return folders


def lengthen(run: Path, rows: int) -> None:
    """Log a training loss at each step, and two validation metrics at each hundredth."""
    noise = random.Random(run.name).random
    with (run / "metrics.csv").open("w") as file:
        file.write("step,epoch,train/loss,val/loss,val/acc\n")
        for step in range(rows):
            cells = f",{noise()},{noise()}" if step % 100 == 99 else f"{noise()},,"
            file.write(f"{step},{step // 100},{cells}\n")
    summary = json.loads((run / "summary.json").read_bytes())
    (run / "summary.json").write_text(json.dumps(summary | {"best": None}))
