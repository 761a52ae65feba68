"""`make bench`: run us and each baseline in turn, then write the tables and the chart."""

import argparse
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from many_runs import copies, lengthen
from measuring import HERE, TWO, Figures, baseline, measure, ours
from networks import SCRIPTS, WORK
from paired import save_pauses, speeds
from PIL import Image
from publishing import RESULTS, publish
from scale import CASES
from turns import training_seconds

Jobs = dict[str, Callable[[], Figures]]
FIRST_STEP = "callbacks.t._target_=stopwatch.FirstStep"
SHORT_PONG = ("a3c_pong", "data.total_steps=48000", "data.eval_every=24000")
SHORT_PONG += ("trainer.limit_val_batches=0", "trainer.limit_test_batches=0", "run.monitor=null")


def unchanged(scratch: Path, root: str, repeat: int) -> Jobs:
    variants = dict.fromkeys(WORK, ("tuned",)) | dict.fromkeys(SCRIPTS, ("tuned", "script"))
    variants["mlp"] += ("exact",)
    return {net: partial(speeds, scratch, net, root, "cpu", 2, *it) for net, it in variants.items()}


def ranks(scratch: Path, root: str, repeat: int) -> Jobs:
    return {f"mlp_{it}": partial(speeds, scratch, "mlp", root, "cpu", it) for it in (1, 8, 16)}


def traffic(scratch: Path, root: str, repeat: int) -> Jobs:
    task = {"model": {"_target_": "traffic.Counted"}, "trainer": {"max_steps": 242}}
    (config := scratch / "traffic.yaml").write_text(json.dumps(task))
    forks = partial(ours, str(config), "trainer.strategy=ddp_fork")
    return {
        f"traffic_{count}_{norm}": forks(f"trainer.devices={count}", f"model.normalise={norm}")
        for count in (4, 16)
        for norm in (False, True)
    }


def scale(scratch: Path, root: str, repeat: int) -> Jobs:
    return {
        f"{case.__name__}_{size}": partial(case, size) for case, sizes in CASES for size in sizes
    }


def patches(scratch: Path, root: str, repeat: int) -> Jobs:
    return {"patches": partial(measure, str(HERE / "patches.py"))}


def saves(scratch: Path, root: str, repeat: int) -> Jobs:
    return {"save": partial(save_pauses, scratch)}


def mnist(scratch: Path, root: str, repeat: int) -> Jobs:
    data = (f"data.root={root}", "data.source=full", f"run.seed={repeat}")
    classic = ("mnist_classic", *data, "trainer.max_epochs=4")  # timed as long as the baselines

    def ceiling() -> Figures:
        from groundrod.runtime.supervisor.allocator import ALLOCATOR

        os.environ.update(ALLOCATOR)
        try:
            return baseline("ceiling")()
        finally:
            for name in ALLOCATOR:
                del os.environ[name]

    return {
        "mnist_hogwild": ours("mnist_hogwild", *data),
        "lightning_ddp": baseline("stock_lightning", root),
        "classic_ddp": ours(*classic, "trainer.strategy=ddp"),
        "plain_hogwild": baseline("plain_hogwild", root, "cpu", "2"),
        "classic_hogwild": ours(*classic),
        "ceiling": ceiling,
    }


def memory(scratch: Path, root: str, repeat: int) -> Jobs:
    """Apart from the speeds, because reading PSS slows a process down."""
    classic = ("mnist_classic", f"data.root={root}", "data.source=full", "trainer.max_epochs=2")
    return {
        "hogwild_memory": ours(*classic, memory=True),
        "lightning_memory": baseline("stock_lightning", root, memory=True),
    }


def safeguards(scratch: Path, root: str, repeat: int) -> Jobs:
    def cost(strategy: str) -> Figures:
        words = ["-m", "groundrod", "train", "mnist_classic", *TWO, f"trainer.strategy={strategy}"]
        words += [f"data.root={root}", "data.source=full", "trainer.max_epochs=2"]
        modes = ["stop", "off", "off", "stop"]  # mirrored, as a run's place shifts its time by 1%
        runs = {str(place): [*words, f"run.checks={mode}"] for place, mode in enumerate(modes)}
        first, second, third, fourth = map(training_seconds(runs).__getitem__, runs)
        return {"stop": (first + fourth) / 2, "off": (second + third) / 2}

    return {f"checks_{name}": partial(cost, name) for name in ("hogwild", "ddp")}


def remote(scratch: Path, root: str, repeat: int) -> Jobs:
    def cost() -> Figures:
        words = ["-m", "groundrod", "train", "mnist_classic", *TWO, "trainer.strategy=ddp"]
        words += [f"data.root={root}", "data.source=full", "trainer.max_epochs=8"]
        url = f"{os.environ.get('REMOTE', scratch.as_uri())}/{secrets.token_hex(4)}"
        runs = [("with", [*words, f"run.remote={url}"]), ("without", words)]
        # Only two at a time: the copy's timers also run during the others' turns.
        return training_seconds(dict(runs[:: -1 if repeat % 2 else 1]))

    return {"remote": cost}


def shards(scratch: Path, root: str, repeat: int) -> Jobs:
    def peak(ranks: int) -> Figures:
        """Of any rank, as it trains, saves and tests, and then resumes."""
        with tempfile.TemporaryDirectory() as name:
            (Path(name) / "large.yaml").write_text("model: {_target_: sharded_task.Model}")
            command = partial(measure, "-m", "groundrod", inside=Path(name))
            devices = (
                f"trainer.devices={ranks}",
                f"trainer.strategy={'fsdp2' if ranks > 1 else 'auto'}",
            )
            command("train", "large.yaml", *devices, "trainer.max_epochs=1", "run.dir=run")
            command("resume", "run", "trainer.max_epochs=2")
            return {"memory": max(map(float, Path(name, "peaks").read_text().split()))}

    return {f"shards_{it}": partial(peak, it) for it in (1, 2, 4)}


def commands(scratch: Path, root: str, repeat: int) -> Jobs:
    if not (scratch / "runs").exists():
        short = ("mnist", "data.source=sample", "trainer.max_steps=1", "run.dir=runs/0")
        measure("-m", "groundrod", "train", *short, inside=scratch)
        for copy in range(1, 10):
            shutil.copytree(scratch / "runs/0", scratch / f"runs/{copy}")
    words = {"help": "--help", "runs": "runs"}
    return {
        name: partial(measure, "-m", "groundrod", word, inside=scratch)
        for name, word in words.items()
    }


def _starter_config(scratch: Path) -> str:
    starter = "groundrod.runtime.tools.scaffold.starter"
    task = f"model: {{_target_: {starter}.Model}}\ndata: {{_target_: {starter}.Data}}\n"
    (config := scratch / "starter.yaml").write_text(task + "run: {monitor: val/loss}\n")
    return str(config)


def launch(scratch: Path, root: str, repeat: int) -> Jobs:
    task = _starter_config(scratch), "trainer.max_epochs=1", FIRST_STEP
    jobs = {name: ours(*task, f"trainer.strategy={name}") for name in ("ddp", "ddp_spawn")}
    return jobs | {"import_beside_launch": partial(measure, "-c", "import lightning")}


def experiments(scratch: Path, root: str, repeat: int) -> Jobs:
    many, long, task = scratch / "many", scratch / "long", _starter_config(scratch)
    if not many.exists():
        measure("-m", "groundrod", "train", task, "model.lr=0.01", "run.dir=one", inside=scratch)
        copies(scratch / "one", many, 1000)
        for run in copies(scratch / "one", long, 20):
            lengthen(run, 200_000)
    sweep = {"method": "grid", "command": ["train", task, "trainer.max_epochs=1", "${args}"]}
    sweep["parameters"] = {"run.seed": {"min": 1, "max": 8}}
    (scratch / "eight.yaml").write_text(json.dumps(sweep))
    command = partial(measure, "-m", "groundrod")

    def compare() -> Figures:
        figures = command("compare", "runs", inside=long)
        return figures | {"bytes": (long / "runs/compare.html").stat().st_size}

    return {
        "thousand_runs": partial(command, "runs", inside=many),
        "compare": compare,
        "eight_trials": partial(command, "sweep", str(scratch / "eight.yaml")),
        "import_beside_sweep": partial(measure, "-c", "import lightning"),
    }


def check(scratch: Path, root: str, repeat: int) -> Jobs:
    return {
        "check": partial(measure, "-m", "groundrod", "check", _starter_config(scratch)),
        "import_beside_check": partial(measure, "-c", "import lightning"),
    }


def pong(scratch: Path, root: str, repeat: int) -> Jobs:
    return {
        "pong": ours(*SHORT_PONG),
        "stepwise_a3c": baseline("stepwise_a3c", "2"),
        "sb3_pong": baseline("sb3_a2c", "pong"),
    }


def images(scratch: Path, root: str, repeat: int) -> Jobs:
    noise = np.random.default_rng(0)
    for number in range(0 if (scratch / "photos").exists() else 1000):
        path = scratch / "photos" / str(number % 4) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise.integers(0, 256, (24, 32, 3), np.uint8)).resize((640, 480)).save(path)
    short = ("image_folder", f"data.root={scratch / 'photos'}", "trainer.max_epochs=6")
    return {f"workers_{n}": ours(*short, f"data.num_workers={n}") for n in ("auto", 0, 1, 2)}


def gpu(scratch: Path, root: str, repeat: int) -> Jobs:
    cuda, four = "trainer.accelerator=cuda", "trainer.devices=4"
    classic = ("mnist_classic", f"data.root={root}", "data.source=full", cuda)
    return {
        **{f"gpu_{net}": partial(speeds, scratch, net, root, "cuda", 1) for net in WORK},
        "gpu_classic": ours(*classic, "trainer.strategy=single", "trainer.devices=1"),
        "gpu_lightning": baseline("stock_lightning", root, "0"),
        "gpu_lightning_8": baseline("stock_lightning", root, "8"),
        "gpu_hogwild": ours(*classic, four),
        "gpu_plain_hogwild": baseline("plain_hogwild", root, "cuda", "4"),
        "gpu_pong": ours(*SHORT_PONG, cuda, four),
        "gpu_pong_on_cpu": ours(*SHORT_PONG, four),
        "gpu_stepwise_a3c": baseline("stepwise_a3c", "4"),
    }


GROUPS = {
    each.__name__: (each, repeats)
    for repeats, groups in (
        (1, (unchanged, ranks, traffic, saves, scale, patches, mnist, memory, safeguards, remote)),
        (1, (shards, experiments, pong, images)),
        (3, (launch, commands, check, gpu)),  # which are short, and don't take turns
    )
    for each in groups
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", help="holds MNIST/raw, or gets it")
    parser.add_argument("--repeats", type=int, help="in place of each group's own number")
    parser.add_argument("--only", nargs="*", choices=GROUPS, help="gpu runs only if it is named")
    parser.set_defaults(only=[name for name in GROUPS if name != "gpu"])
    options = parser.parse_args()
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    root = str(Path(options.data).absolute())
    with tempfile.TemporaryDirectory() as scratch:
        for group, repeats in (GROUPS[it] for it in options.only):
            fresh: dict[str, list[Figures]] = {}
            for repeat in range(options.repeats or repeats):
                for name, job in group(Path(scratch), root, repeat).items():
                    figures = {key: float(f"{value:.6g}") for key, value in job().items()}
                    fresh.setdefault(name, []).append(figures)
                    print(name, figures, flush=True)
            results |= fresh
            lines = (f"{json.dumps(name)}: {json.dumps(runs)}" for name, runs in results.items())
            RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    publish(results)


if __name__ == "__main__":
    main()
