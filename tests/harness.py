"""Run the real command line, with a deadline, and read what it leaves behind."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

PACKAGE = "groundrod"
TESTS = Path(__file__).parent
DEADLINE = 240


def start(*arguments, launcher=(), **options):
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)])
    return subprocess.Popen(
        [sys.executable, *launcher, "-m", PACKAGE, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        **options,
    )


def finish(process, expect=0, deadline=DEADLINE):
    try:
        output, _ = process.communicate(timeout=deadline)
    finally:
        process.kill()
    assert process.returncode == expect, output
    return Run(output)


def train(*arguments, expect=0):
    return finish(start("train", *arguments), expect)


def tiny_config():
    path = Path("tiny.yaml")
    path.write_text(
        "model: {_target_: tiny.Line}\n"
        "data: {_target_: tiny.Points}\n"
        "trainer: {accelerator: cpu, log_every_n_steps: 5}\n"
        "run: {monitor: val/loss}\n"
    )
    return str(path)


@dataclass
class Run:
    output: str

    @property
    def folder(self):
        (only,) = Path("runs").iterdir()
        return only

    def read(self, name):
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    @property
    def metrics(self):
        return self.read("summary.json")["metrics"]

    @property
    def rows(self):
        with (self.folder / "metrics.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))
