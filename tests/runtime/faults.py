"""Kill runs' processes at random moments, and resume each time: `make faults`.

Each run has a strategy, a loader, a stock callback and a scheduler that are drawn from the seed.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

sys.path.append(str(Path(__file__).parents[1]))

import fragile
import ordinary
import warm

# Each one's share of the runs. The first two start their ranks anew, which takes ten times as long.
STRATEGIES = {"ddp": 0.3, "ddp_spawn": 0.05, "hogwild": 0.15, "ddp_fork": 0.25, "single": 0.25}
COLD = ("ddp", "ddp_spawn")
KILLS_PER_RUN, EPOCHS, DEADLINE = 20, 30, 180
AT_ONCE = 4  # runs, which spend much of their time waiting
HELPERS = ("wandb-core", "reaper", "resource_tracker")


def survivors(family, seconds=10):
    def alive(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    end = time.monotonic() + seconds
    while (left := [*filter(alive, family)]) and time.monotonic() < end:
        time.sleep(0.05)
    return left


def same_weights(first, second):
    ours, theirs = (warm.checkpoint(folder)["state_dict"] for folder in (first, second))
    return all(torch.equal(ours[name], theirs[name]) for name in theirs)


def working_in(folder):
    """Finds orphans too, and without the marks that the product relies on."""
    found = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(folder)]
    return [process for process in found if process.pid != os.getpid()]


def shared_files(family):
    inodes = set()
    for process in family:
        with suppress(OSError):
            lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
            inodes |= {int(line.split()[4]) for line in lines if "/dev/shm/" in line}
    return inodes


def draw_settings(numbers, strategy):
    settings = [f"trainer.strategy={strategy}", f"trainer.devices={1 + (strategy != 'single')}"]
    settings += [f"trainer.max_epochs={EPOCHS}", "run.monitor=val/loss"]
    if numbers.random() < 0.5:  # so that it saves in the background
        settings.append("callbacks.ballast._target_=fragile.Ballast")
    if numbers.random() < 0.1:  # with loader()
        return [fragile.config(), *settings, "data.num_workers=1", "model.schedule=cycle"]
    # Lightning refuses to look for a batch size on several ranks, and to average over a stream.
    callbacks = [it for it in ordinary.CALLBACKS if strategy == "single" or it != "BatchSizeFinder"]
    callback = numbers.choice(callbacks)
    unsized = ("unsized", "stream") if callback.startswith("Stochastic") else ()
    loader = numbers.choice([it for it in ordinary.LOADERS if not it.startswith(unsized)])
    loader = "fixed" if callback == "BatchSizeFinder" else loader
    scheduler = ordinary.FOR_FINETUNING.get(callback) or numbers.choice([*ordinary.SCHEDULERS])
    parts = {"loader": loader, "callback": callback, "scheduler": scheduler}
    return [ordinary.config(), *settings, *(f"model.{key}={it}" for key, it in parts.items())]


class Torment:
    """One run, in the working folder. It counts the kills, and whatever went wrong."""

    def __init__(self, name, strategy=None):
        self.numbers, self.tally = random.Random(name), Counter()
        self.strategy = strategy or self.numbers.choices([*STRATEGIES], STRATEGIES.values())[0]
        self.cold = self.strategy in COLD  # or else forked from this process, without a reaper
        self.settings = draw_settings(self.numbers, self.strategy)
        self.wandb = "offline" if self.cold or self.numbers.random() < 0.15 else "disabled"

    def launch(self, *words):
        words = (*words, f"wandb.mode={self.wandb}") if words[0] == "train" else words
        with Path("output").open("ab") as log:
            if not self.cold:
                return psutil.Process(warm.launch(words, log.fileno()))
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            command = [sys.executable, "-m", "groundrod", *words]
            return psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)

    def go_on(self):
        if Path("run/summary.json").exists():
            return self.launch("resume", "run")
        # Saving all the time, so that kills land inside a save too.
        return self.launch("train", *self.settings, "run.dir=run", "run.checkpoint_every=0.02")

    def ends(self, process):
        """A run that keeps saving may only be slow, so it gets up to five deadlines."""
        for _ in range(5):
            before = saved_at()
            with suppress(psutil.TimeoutExpired):
                return process.wait(DEADLINE)
            if saved_at() == before:
                break
        process.kill()
        self.tally["hangs"] += 1
        return None

    def wait_for_a_moment(self, process, saved_before):
        if self.numbers.random() < 0.15:  # while it starts
            time.sleep(self.numbers.uniform(0, 8 if self.cold else 1))
            return
        end = time.monotonic() + DEADLINE
        while saved_at() == saved_before and is_running(process) and time.monotonic() < end:
            time.sleep(0.005)
        time.sleep(self.numbers.uniform(0, 0.12))

    def kill_one(self, process):
        family, victims = working_in(Path.cwd()), [process]
        if self.numbers.random() < 2 / 3:
            with suppress(psutil.Error):
                others = process.children(recursive=True)
                others = [p for p in others if not any(h in str(p.cmdline()) for h in HELPERS)]
                victims = others or victims
        mapped = shared_files(family)
        with suppress(psutil.NoSuchProcess):
            self.numbers.choice(victims).kill()
            self.tally.update(["kills", f"kills under {self.strategy}"])
        code = self.ends(process)  # 0 if the victim's work was done
        self.tally["wrong exit codes"] += code not in (0, 1, -9, None)
        for orphan in survivors(working_in(Path.cwd())):
            self.tally["orphans"] += 1
            with suppress(psutil.Error):
                print("orphan:", *orphan.cmdline()[:3], flush=True)
                orphan.kill()
        self.tally["shared files"] += sum(e.inode() in mapped for e in os.scandir("/dev/shm"))
        for path in Path().glob("run/checkpoints/*.ckpt"):
            try:
                torch.load(path, weights_only=True)
            except FileNotFoundError:  # the user's link, between two of its targets
                pass
            except Exception:
                self.tally["unloadable checkpoints"] += 1
        return code

    def run(self, kills):
        code = None
        while self.tally["kills"] < kills and code != 0:
            before, process = saved_at(), self.go_on()
            self.wait_for_a_moment(process, before)
            if not is_running(process):
                self.tally["failed resumes"] += self.ends(process) != 0
                break
            code = self.kill_one(process)
        self.tally["failed resumes"] += self.ends(self.go_on()) != 0
        self.tally["failed unbroken runs"] += (
            self.ends(self.launch("train", *self.settings, "run.dir=whole")) != 0
        )
        try:
            self.compare()
            self.tally["runs"] += 1
        except (AssertionError, ValueError, OSError) as error:
            print(str(error)[:500])
            self.tally["different runs"] += 1

    def compare(self):
        if self.strategy != "hogwild":
            ordinary.assert_same_run("whole", "run")
            self.tally["identical runs"] += 1
            return
        ours, theirs = (
            [row["epoch"] for row in fragile.rows(folder) if "val/loss" in row]
            for folder in ("whole", "run")
        )
        assert ours == theirs, (ours, theirs)


def saved_at():
    with suppress(OSError):
        return [it.stat().st_mtime_ns for it in Path().glob("*/checkpoints/last.ckpt")]


def is_running(process):
    return process.status() != psutil.STATUS_ZOMBIE


def failures(tally):
    return [name for name in +tally if not name.startswith(("kills", "runs", "identical"))]


def work(root, strategy, kills, seed):
    """Torment runs until there have been enough kills. The folder of one that failed stays."""
    total, number = Counter(), 0
    while total["kills"] < kills:
        (folder := root / f"{seed}-{(number := number + 1)}").mkdir()
        os.chdir(folder)
        torment = Torment(folder.name, strategy)
        torment.run(min(KILLS_PER_RUN, kills - total["kills"]))
        os.chdir(root)
        total += torment.tally
        if wrong := failures(torment.tally):
            print(folder, wrong, *torment.settings, flush=True)
        else:
            shutil.rmtree(folder)
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--strategy", choices=STRATEGIES, help="instead of drawing one for each run"
    )
    options = parser.parse_args()
    os.environ.update(WANDB_MODE="", WANDB_ERROR_REPORTING="false")
    os.environ.update(CUDA_VISIBLE_DEVICES="-1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    torch.set_num_threads(1)
    root = Path(tempfile.mkdtemp()).resolve()
    shares = [len(range(part, options.kills, AT_ONCE)) for part in range(AT_ONCE)]
    seeds = [f"{options.seed}.{part}" for part in range(AT_ONCE)]
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
        total = sum(pool.map(partial(work, root, options.strategy), shares, seeds), Counter())
    print(dict(sorted(total.items())))
    with suppress(OSError):
        root.rmdir()
    return bool(failures(total))


if __name__ == "__main__":
    sys.exit(main())
