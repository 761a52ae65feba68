"""Kill machines at random moments, and go on from S3 on other devices: `make remote-kills`."""

import argparse
import multiprocessing
import os
import random
import shutil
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

sys.path += [str(Path(__file__).parents[1] / it) for it in (".", "runtime")]

import private_s3

from groundrod.runtime.supervisor import mirror

import faults
import fragile
import warm
from launching import assert_same_run

TASK = ["fragile.yaml", "trainer.max_epochs=12", "run.batches_per_step=3", "run.exact_sums=true"]
TASK += ["model.schedule=cycle", "run.threads=1", "run.dir=run", "run.resume=auto"]
KILLS_PER_RUN, AT_ONCE = 10, 3


def kill_the_machine():
    while family := faults.survivors(faults.working_in(Path.cwd()), 0):
        for process in family:
            with suppress(psutil.Error):
                process.kill()


def torment(server, root, name):
    numbers, tally = random.Random(name), Counter()
    (root / name).mkdir()
    os.chdir(root / name)
    fragile.config()
    while True:
        devices = numbers.randint(1, 3)
        words = ["train", *TASK, f"run.remote=s3://bucket/{name}", "run.checkpoint_every=0.05"]
        words += [f"trainer.strategy={'ddp_fork' if devices > 1 else 'single'}"]
        with Path("output").open("ab") as log:
            pid = warm.launch([*words, f"trainer.devices={devices}"], log.fileno())
        process, outgoing = psutil.Process(pid), Path("run/.outgoing")
        if tally["kills"] < KILLS_PER_RUN:
            if numbers.random() < 0.15:  # while it starts, and fetches the run
                time.sleep(numbers.uniform(0, 3))
            else:
                while faults.is_running(process) and not (outgoing / "checkpoints").exists():
                    time.sleep(0.005)
                time.sleep(numbers.uniform(0, 1))
            if faults.is_running(process):
                kill_the_machine()
                tally.update(["kills"] + ["kills in an upload"] * outgoing.exists())
        if (code := warm.wait(pid, faults.DEADLINE)) != -9 or tally["launches"] >= KILLS_PER_RUN:
            break
        tally["launches"] += 1
        for folder in ("run", ".run.partial"):
            shutil.rmtree(folder, ignore_errors=True)
    try:
        assert code == 0, Path("output").read_text()[-2000:]
        assert_same_run(server.fetch(name, "copy"), root / "run", tolerance=1e-6)
        ours, theirs = (warm.checkpoint(it)["state_dict"] for it in ("copy", root / "run"))
        assert all(ours[it].equal(theirs[it]) for it, _ in fragile.Model().named_parameters())
    except (AssertionError, OSError) as error:
        print(root / name, str(error)[:2000], flush=True)
        return tally + Counter(["different runs"])
    tally["resumes"] = Path("output").read_text().count("resumed from")
    shutil.rmtree(root / name)
    return tally + Counter(["identical runs"])


def work(root, kills, seed):
    total, number = Counter(), 0
    while total["kills"] < kills and not total["different runs"]:
        total += torment(SERVER, root, f"{seed}-{(number := number + 1)}")
    return total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    mirror._SHARE_OF_A_CPU, mirror._SECONDS_BETWEEN_LOOKS = 1000, 0.02  # it uploads all the time
    os.chdir(home := Path(tempfile.mkdtemp()).resolve())
    fragile.config()
    warm.command("train", *TASK)
    with private_s3.running() as SERVER:
        os.environ.update(SERVER.variables)
        seeds = [f"{options.seed}.{it}" for it in range(AT_ONCE)]
        with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
            total = sum(pool.map(partial(work, home, options.kills / AT_ONCE), seeds), Counter())
    print(dict(sorted(total.items())))
    sys.exit(total["different runs"] or shutil.rmtree(home))
