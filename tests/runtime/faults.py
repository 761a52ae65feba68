"""Kill a run's processes at random moments, and resume it each time: `make faults`."""

import argparse
import math
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, suppress
from pathlib import Path

import psutil
import torch

import fragile

# Each one's share of the kills. A launch of the first two takes twice as long.
STRATEGIES = {"ddp": 0.15, "ddp_spawn": 0.1, "hogwild": 0.3, "ddp_fork": 0.25, "single": 0.2}
DEADLINE = 180


def survivors(family, seconds=10):
    def alive(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    end = time.monotonic() + seconds
    while (left := [*filter(alive, family)]) and time.monotonic() < end:
        time.sleep(0.05)
    return left


def same_weights(first, second):
    ours, theirs = (
        torch.load(Path(folder, "checkpoints/last.ckpt"), weights_only=True)["state_dict"]
        for folder in (first, second)
    )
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


def torment(root, strategy, kills, seed):
    """Counts the kills, and whatever went wrong."""
    folder, stream, tally = root / strategy, random.Random(f"{strategy} {seed}"), Counter()
    folder.mkdir()
    settings = [root / "fragile.yaml", f"trainer.strategy={strategy}", "data.num_workers=1"]
    settings += [f"trainer.devices={1 if strategy == 'single' else 2}", "model.schedule=cycle"]
    settings += [f"trainer.max_epochs={(epochs := 2 * kills + 4)}"]
    if not (root / "fragile.yaml").exists():
        fragile.config()

    def launch(*words):
        with (folder / "output").open("ab") as log:
            command = [sys.executable, "-m", "groundrod", *words]
            return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def go_on():
        if (folder / "run/summary.json").exists():
            return launch("resume", "run")
        # Saving all the time, so that kills land inside a save too.
        return launch(
            "train", *settings, "run.dir=run", "run.checkpoint_every=0.05", "model.pause=0.03"
        )

    def saved_at():
        with suppress(OSError):
            return (folder / "run/checkpoints/last.ckpt").stat().st_mtime_ns

    def ends(process):
        try:
            return process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            process.kill()
            tally["hangs"] += 1

    def judge(process):
        """A run that has come to its end, against an unbroken one."""
        tally["failed resumes"] += ends(process) != 0
        rows = fragile.rows(folder / "run")
        tally["wrong rows"] += [row["epoch"] for row in rows if "val/loss" in row] != [
            *range(epochs)
        ]
        if strategy != "hogwild":
            if not (folder / "whole").exists():
                ends(launch("train", *settings, "run.dir=whole"))
            steps = [
                [row["step"] for row in each] for each in (rows, fragile.rows(folder / "whole"))
            ]
            same = same_weights(folder / "run", folder / "whole") and steps[0] == steps[1]
            tally["identical" if same else "different"] += 1
        shutil.rmtree(folder / "run")

    while tally["kills"] < kills and not tally["failed resumes"]:
        before, process, end = saved_at(), go_on(), time.monotonic() + DEADLINE
        if stream.random() < 0.15:  # while it starts
            time.sleep(stream.uniform(0.5, 5))
        else:
            while saved_at() == before and process.poll() is None and time.monotonic() < end:
                time.sleep(0.01)
            time.sleep(stream.uniform(0, 0.4))
        if process.poll() is not None:
            judge(process)
            continue
        family, victims = working_in(folder), [psutil.Process(process.pid)]
        if stream.random() < 2 / 3:
            with suppress(psutil.Error):
                helpers = ("wandb-core", "reaper", "resource_tracker")
                others = victims[0].children(recursive=True)
                victims = [
                    p for p in others if not any(h in str(p.cmdline()) for h in helpers)
                ] or victims
        mapped = shared_files(family)
        with suppress(psutil.NoSuchProcess):
            stream.choice(victims).kill()
        tally["kills"] += 1
        code = ends(process)  # 0 if the victim's work was done
        tally["wrong exit codes"] += code not in (0, 1, -9, None)
        tally["orphans"] += len(survivors(working_in(folder)))
        tally["shared files"] += sum(e.inode() in mapped for e in os.scandir("/dev/shm"))
        for path in folder.glob("run/checkpoints/*.ckpt"):
            try:
                torch.load(path, weights_only=True)
            except Exception:
                tally["unloadable checkpoints"] += 1
        if code == 0:
            judge(process)

    judge(go_on())
    return +tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    root = Path(tempfile.mkdtemp()).resolve()
    kills = {name: math.ceil(share * options.kills) for name, share in STRATEGIES.items()}
    print(f"working in {root}", flush=True)
    with chdir(root), ThreadPoolExecutor(2) as pool:
        fragile.config()
        total = Counter()
        tallies = pool.map(lambda name: torment(root, name, kills[name], options.seed), STRATEGIES)
        for name, tally in zip(STRATEGIES, tallies, strict=True):
            print(name, dict(tally), flush=True)
            total += tally
    print("total", dict(total))
    sys.exit(bool(total.keys() - {"kills", "identical"}))
