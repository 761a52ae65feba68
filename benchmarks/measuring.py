"""Run one command alone, and measure it."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import harmonic_mean

import psutil

from groundrod.runtime.common.storage.metrics_file import MetricsFile

HERE = Path(__file__).resolve().parent
RATE = "perf/samples_per_s"
TWO = ("trainer.devices=2", "trainer.accelerator=cpu")
Figures = dict[str, float]


def start(words: list[str], folder: Path) -> "subprocess.Popen[bytes]":
    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": str(HERE)}
    with (folder / "output").open("wb") as log:
        command = [sys.executable, *words]
        return subprocess.Popen(
            command, cwd=folder, env=os.environ | settings, stdout=log, stderr=log
        )


def footprints(process: "subprocess.Popen[bytes]", seconds: float) -> Iterator[tuple[float, int]]:
    """Summed PSS in MB, and open files, of the process and its descendants, until it ends."""
    while process.poll() is None:
        with suppress(psutil.Error):
            root = psutil.Process(process.pid)
            family = [root, *root.children(recursive=True)]
            memory = sum(each.memory_full_info().pss for each in family) / 2**20
            yield memory, sum(each.num_fds() for each in family)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)


def measure(*words: str, memory: bool = False, inside: Path | None = None) -> Figures:
    """`seconds`, `memory`, whatever it printed as JSON, and the metrics of a run."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, began = inside or Path(scratch), time.time()
        process = start(list(words), folder)
        figures = {"memory": max(pss for pss, _ in footprints(process, 2))} if memory else {}
        code = process.wait()
        figures["seconds"] = time.time() - began
        output = (folder / "output").read_text()
        if code:
            sys.exit(f"{' '.join(words)} failed:\n{output}")
        for line in (line for line in output.splitlines() if line.startswith("{")):
            figures |= json.loads(line)
        for summary in Path(scratch).glob("runs/*/summary.json"):
            figures |= json.loads(summary.read_bytes())["metrics"]
            rows = MetricsFile(summary.with_name("metrics.csv")).read()
            rates = [row[RATE] for row in rows if RATE in row]
            figures[RATE] = harmonic_mean(rates[1:] or rates)  # without the first epoch's warm-up
    if "first_step_at" in figures:
        figures["first_step"] = figures.pop("first_step_at") - began
    return figures


def ours(config: str, *settings: str, memory: bool = False) -> Callable[[], Figures]:
    return partial(measure, "-m", "groundrod", "train", config, *TWO, *settings, memory=memory)


def baseline(name: str, *arguments: str, memory: bool = False) -> Callable[[], Figures]:
    return partial(measure, str(HERE / "baselines" / f"{name}.py"), *arguments, memory=memory)
