"""Time and memory at a usual size and at a large one. It needs Linux."""

import json
import resource
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import psutil
import torch
from measuring import HERE, Figures, footprints, measure, start
from torch.utils.data import DataLoader

from groundrod.runtime import loader
from groundrod.runtime.tools.scaffold import samples as made_up

CONFIG = "trainer: {accelerator: cpu, max_epochs: 1, log_every_n_steps: 1}\n"


def train(folder: Path, model: str, *settings: str) -> list[str]:
    (folder / "scale.yaml").write_text(CONFIG)
    target = f"model._target_=scale_tasks.{model}"
    return ["-m", "groundrod", "train", "scale.yaml", "run.dir=run", target, *settings]


def long_log(rows: int) -> Figures:
    """Give a run that many rows of 50 metrics, resume it, and stop it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        measure(*train(folder, "Logging"), inside=folder)
        header, *logged = (folder / "run/metrics.csv").read_text().splitlines()
        with (folder / "run/metrics.csv").open("w") as file:
            print(header, file=file)
            for step in range(rows):
                print(step, logged[step % 8].partition(",")[2], sep=",", file=file)
        saved = torch.load(last := folder / "run/checkpoints/last.ckpt")
        saved["run_position"]["rows"] = rows
        torch.save(saved, last)
        first, (resumed, stopped, peak) = resume_and_stop(folder)[0], resume_and_stop(folder)
    return {"resumed": resumed, "parsed": first, "stopped": stopped, "peak": peak}


def long_epoch(steps: int) -> Figures:
    """Put a run that many steps into a shuffled epoch of 70 million rows, and resume it."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        measure(*train(folder, "LongEpoch", "trainer.max_steps=8"), inside=folder)
        saved = torch.load(last := folder / "run/checkpoints/last.ckpt")
        saved["run_position"]["batch"] = steps
        torch.save(saved, last)
        resumed = resume_and_stop(folder)[0]
        assert torch.load(last)["run_position"]["batch"] > steps
    return {"resumed": resumed}


def resume_and_stop(folder: Path) -> tuple[float, float, float]:
    (folder / "training").unlink()
    endless, began = ("trainer.max_epochs=-1", "trainer.max_steps=-1"), time.perf_counter()
    process = start(["-m", "groundrod", "resume", "run", *endless], folder)
    while not (folder / "training").exists() and process.poll() is None:
        time.sleep(0.05)
    resumed = time.perf_counter() - began
    time.sleep(2)
    supervisor, peak, began = psutil.Process(process.pid), 0, time.perf_counter()
    process.terminate()
    while process.poll() is None:
        status = Path(f"/proc/{supervisor.pid}/status").read_text().partition("VmHWM:")[2]
        peak = max(peak, int(status.split()[0]) if status else 0)
        time.sleep(0.02)
    assert process.returncode == 143, (folder / "output").read_text()
    stopped = time.perf_counter() - began
    return resumed, stopped, peak / 1024


def hogwild_save(millions: int) -> Figures:
    """Compare the peaks of the summed PSS, with and without checkpoints."""
    peaks, seconds = {}, {}
    for saves in (False, True):
        with tempfile.TemporaryDirectory() as scratch:
            settings = ["trainer.strategy=hogwild", "trainer.devices=2", "trainer.max_epochs=2"]
            settings += [f"model.millions={millions}", f"trainer.enable_checkpointing={saves}"]
            process = start(train(Path(scratch), "Saving", *settings), Path(scratch))
            peaks[saves] = max(memory for memory, _ in footprints(process, 0.05))
            output = Path(scratch, "output").read_text()
            assert process.returncode == 0, output
            seconds[saves] = json.loads(next(it for it in output.splitlines() if it[:1] == "{"))
    return {"plain": peaks[False], "saving": peaks[True], "save": seconds[True]["save"]}


def first_batch(kind: str, samples: int) -> None:
    make, before = {"loader": loader, "DataLoader": DataLoader}[kind], peak_memory()
    began = time.perf_counter()
    next(iter(make(range(samples), 64, shuffle=True)))
    print(json.dumps({"first": time.perf_counter() - began, "added": peak_memory() - before}))


def peak_memory() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def epoch_start(samples: int) -> Figures:
    found = {kind: measure(__file__, kind, str(samples)) for kind in ("loader", "DataLoader")}
    return {f"{kind}_{name}": it[name] for kind, it in found.items() for name in ("first", "added")}


def first_step(rows: int) -> Figures:
    """A plain shuffled DataLoader on two ranks, from the command's start. Medians."""
    found: dict[str, list[Figures]] = {"ours": [], "stock": []}
    for _ in range(3 if rows <= 10**7 else 1):
        with tempfile.TemporaryDirectory() as scratch:
            two = ["trainer.strategy=ddp", "trainer.devices=2", "trainer.max_steps=1"]
            words = train(Path(scratch), "ManyRows", f"model.rows={rows}", *two)
            found["ours"].append(measure(*words, inside=Path(scratch)))
        found["stock"].append(measure(str(HERE / "scale_tasks.py"), str(rows)))
    return {
        f"{side}_{name}": median(it[name] for it in runs)
        for side, runs in found.items()
        for name in ("first_step", "peak")
    }


def predictions(rows: int) -> Figures:
    """Predict that many rows of a CSV file, with the starting point for tables."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        header, *lines = made_up.table("flats")["flats.csv"].splitlines(keepends=True)
        (folder / "flats.csv").write_text(header + "".join(lines))
        (folder / "new.csv").write_text(header + "".join(islice(cycle(lines), rows)))
        (folder / "scale.yaml").write_text(CONFIG)
        table = "groundrod.runtime.tools.scaffold.table"
        task = [f"model._target_={table}.Model", f"data._target_={table}.Data"]
        task += ["data.path=flats.csv", "data.target=sold", "run.dir=run"]
        measure("-m", "groundrod", "train", "scale.yaml", *task, inside=folder)
        began = time.perf_counter()
        process = start(["-m", "groundrod", "predict", "run", "new.csv", "--output=p.csv"], folder)
        peak = max(memory for memory, _ in footprints(process, 0.2))
        seconds = time.perf_counter() - began
        assert (folder / "p.csv").read_text().count("\n") == rows + 1
    return {"seconds": seconds, "peak": peak}


CASES = [
    (first_step, [10_000_000, 100_000_000]),
    (long_epoch, [1000, 1_000_000]),
    (long_log, [1000, 1_000_000]),
    (hogwild_save, [10, 100]),
    (epoch_start, [5_000_000, 50_000_000]),
    (predictions, [100_000, 1_000_000]),
]

if __name__ == "__main__":
    first_batch(sys.argv[1], int(sys.argv[2]))
