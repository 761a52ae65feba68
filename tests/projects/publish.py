"""Run public Lightning projects unchanged, and publish the table: `make projects`."""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil
from filelock import FileLock

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))

from doc_tables import replace_table

from public_projects import PROJECTS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PAGE = ROOT / "docs/template/projects.md"
REQUIREMENTS = HERE / "requirements.txt"
BORROWED = sysconfig.get_path("purelib")
STEPS = {
    "control": "Plain `python`",
    "one": "One process",
    "ddp": "Two ranks equal one",
    "resume": "Stop and resume",
    "check": "`check`",
}
PASSED = "passes"
STOPPED = 128 + signal.SIGTERM
# Ours are looked for first, since a library may print an exception that it has handled.
ERROR_LINES = (r"^\s*error\b.*", r"^(\[rank\d+\]: )?[\w.]*(Error|Exception)(:.*)?$")
SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPATH": str(ROOT / "src"),
    "PYTHONUNBUFFERED": "1",
    "WANDB_MODE": "disabled",
}
interrupted = threading.Event()


class StepFailed(Exception):
    pass


def install(environment):
    """Make an environment with the projects in it, which borrows this one's other packages."""
    python, stamp = environment / "bin/python", environment / "installed.txt"
    if not python.exists():
        venv.create(environment, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": environment})
    Path(packages, "borrowed.pth").write_text(f"{BORROWED}\n")
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS.read_text():
        # With their dependencies, the projects' own pins could replace torch or Lightning.
        # schnetpack asks for Python 3.12, and trains on 3.11.
        options = ["--quiet", "--no-deps", "--no-compile", "--ignore-requires-python"]
        subprocess.run([python, "-m", "pip", "install", *options, "-r", REQUIREMENTS], check=True)
        shutil.copy(REQUIREMENTS, stamp)


def kill_tree(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def first_error(output):
    lines = re.sub(r"\x1b\[[\d;]*\w", "", output)
    found = (re.search(pattern, lines, re.MULTILINE) for pattern in ERROR_LINES)
    return next((it[0].strip() for it in found if it), None)


class Step:
    """One cell of the table, run in a new folder that holds the inputs, with its log beside it."""

    def __init__(self, project, name, inputs, options):
        self.project, self.name, self.inputs, self.options = project, name, inputs, options
        self.folder = options.folder / project.name / name
        self.log = self.folder.with_suffix(".log")
        self.run = self.folder / "run"
        self.programs = options.folder / "env/bin"
        script, *words = project.command.split()
        self.script = [script if project.has_driver else self.programs / script, *words]

    def verdict(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self.inputs, self.folder)
        self.log.write_text("")
        try:
            getattr(self, self.name)()
        except StepFailed as failure:
            places = (self.folder, self.options.folder, BORROWED, ROOT)
            line = re.sub("|".join(re.escape(f"{it}/") for it in places), "", str(failure))
            return "**fails**: `" + line[:200].replace("`", "'").replace("|", r"\|") + "`"
        return PASSED

    def python(self, *words, stop_at=None):
        """Run Python to its end, or until it has answered a SIGTERM sent once `stop_at` exists."""
        words = [str(it) for it in (self.programs / "python", *words)]
        settings = SETTINGS | {"PWD": str(self.folder)} | dict(self.project.environment)
        expected, deadline = STOPPED if stop_at else 0, time.monotonic() + self.options.deadline
        with self.log.open("a") as log:
            print("$", *words, file=log, flush=True)
            start = log.tell()
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(words, cwd=self.folder, env=os.environ | settings, **streams)
        with process:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    kill_tree(process)
                    raise StepFailed(f"still running after {self.options.deadline} s")
                if stop_at and stop_at.exists():
                    process.terminate()
                    stop_at = None
                time.sleep(0.01 if stop_at else 0.1)
        if process.returncode != expected:
            error = first_error(self.log.read_bytes()[start:].decode(errors="replace"))
            raise StepFailed(error or f"exit code {process.returncode}, not {expected}")

    def train(self, *settings, stop_at=None):
        command = [
            "-m",
            "groundrod",
            "train",
            f"run.dir={self.run}",
            "run.batches_per_step=2",
            *settings,
        ]
        self.python(*command, "--", *self.script, stop_at=stop_at)

    def require_output(self, launches=1):
        found = len(list(self.folder.glob(self.project.leaves)))
        if not 1 <= found <= launches:
            raise StepFailed(f"it left {found} files like {self.project.leaves}")

    def control(self):
        self.python(*self.script)
        self.require_output()

    def one(self, *settings):
        self.train(*settings)
        self.require_output()
        if not (self.run / "checkpoints/last.ckpt").exists():
            raise StepFailed("the run has no last.ckpt")

    def ddp(self):
        self.one("trainer.strategy=ddp", "trainer.devices=2")
        self.python(HERE / "same_weights.py", self.oracle(), self.run / "checkpoints")

    def oracle(self):
        if read_results(self.options.folder).get(self.project.name, {}).get("one") != PASSED:
            raise StepFailed("there is no unbroken run to compare with")
        return self.folder.with_name("one") / "run/checkpoints"

    def resume(self):
        unbroken = self.oracle()
        checkpoints, stopped = self.run / "checkpoints", self.folder / "checkpoints-at-stop"
        self.train(stop_at=checkpoints / "last.ckpt")
        shutil.copytree(checkpoints, stopped)
        self.python("-m", "groundrod", "resume", self.run)
        self.python(HERE / "same_weights.py", unbroken, checkpoints, stopped)
        self.require_output(launches=2)  # Hydra names each launch's folder by the time

    def check(self):
        self.python("-m", "groundrod", "check", "--", *self.script)


def read_results(folder):
    path = folder / "results.json"
    return json.loads(path.read_text()) if path.exists() else {}


def publish(folder, project, step, verdict):
    """Merge one cell into the stored results, and rewrite the table from them."""
    versions = dict(re.findall(r"^(\S+)==(\S+)", REQUIREMENTS.read_text(), re.MULTILINE))
    with FileLock(folder / "results.lock"):
        results = read_results(folder)
        results.setdefault(project.name, {})[step] = verdict
        (folder / "results.new").write_text(json.dumps(results, indent=2))
        (folder / "results.new").replace(folder / "results.json")
        rows = [
            [
                f"{it.name} {versions[it.name]}",
                it.kind,
                f"`{it.imports}`",
                "our driver" if it.has_driver else f"`{it.command.split()[0]}`",
                *(results.get(it.name, {}).get(name, "not run") for name in STEPS),
            ]
            for it in PROJECTS
        ]
        replace_table(PAGE, ["Project", "Kind", "Imports", "Started by", *STEPS.values()], rows)


def run_project(project, steps, inputs, options):
    verdicts = []
    for name in takewhile(lambda _: not interrupted.is_set(), steps):
        step, start = Step(project, name, inputs, options), time.monotonic()
        verdict = step.verdict()
        if interrupted.is_set():  # Ctrl-C reaches the step too, so its verdict means nothing
            return False
        publish(options.folder, project, name, verdict)
        where = "" if verdict == PASSED else f"\n  {step.log}"
        seconds = time.monotonic() - start
        print(f"{project.name} {name} ({seconds:.0f} s): {verdict}{where}", flush=True)
        verdicts.append(verdict)
    return set(verdicts) == {PASSED}


def parse_options():
    names = [*(it.name for it in PROJECTS), *STEPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"projects and steps to run: {', '.join(names)}")
    parser.add_argument(
        "--folder",
        type=lambda it: Path(it).expanduser().resolve(),
        default="~/.cache/groundrod-projects",
        help="for the environment, the runs, their logs and results.json (default: %(default)s)",
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many projects run at once")
    parser.add_argument("--deadline", type=int, default=600, help="seconds for each command")
    options = parser.parse_intermixed_args()
    if unknown := [it for it in options.only if it not in names]:
        parser.error(f"{unknown[0]} is no project or step. Choose from {', '.join(names)}")
    if options.folder.is_relative_to(ROOT):
        parser.error("--folder must be outside the repository")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main():
    options = parse_options()
    projects = [it for it in PROJECTS if it.name in options.only] or PROJECTS
    steps = [it for it in STEPS if it in options.only] or list(STEPS)
    install(options.folder / "env")
    with tempfile.TemporaryDirectory() as inputs, ThreadPoolExecutor(options.jobs) as pool:
        shutil.copytree(HERE / "inputs", inputs, dirs_exist_ok=True)
        make_data = [options.folder / "env/bin/python", HERE / "make_data.py", inputs]
        subprocess.run(make_data, env=os.environ | SETTINGS, check=True)
        signal.signal(signal.SIGINT, lambda *_: interrupted.set())
        passed = list(pool.map(lambda it: run_project(it, steps, inputs, options), projects))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
