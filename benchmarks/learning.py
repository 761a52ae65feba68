"""`make bench-learning`: how well A3C and a search learn. It rewrites the docs' tables."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path

from doc_tables import replace_table, shown
from measuring import HERE, baseline, ours
from searching import steps_to_match

from groundrod.runtime.common.storage.metrics_file import MetricsFile

Rows = Iterator[list[str]]
_SEEDS = range(5)


def pong(runs: Path) -> Rows:
    yield ["Pong's seed", "Training time, min", "Agent steps", "Last evaluation", "Test"]
    for seed in (12, 13, 14):
        folder = runs / f"pong{seed}"
        limits = "model.target_return=18", "trainer.max_time=00:00:25:00"
        ours("a3c_pong", *limits, f"run.seed={seed}", f"run.dir={folder}")()
        rows = [row for row in MetricsFile(folder / "metrics.csv").read() if "eval/return" in row]
        *_, last, test = rows
        figures = last["train/seconds"] / 60, last["env_steps"], last["eval/return"]
        yield [str(seed), *(shown([it]) for it in (*figures, test["eval/return"]))]


def cartpole(runs: Path) -> Rows:
    yield ["CartPole", "Training time, s"]
    times = [ours("a3c_cartpole", f"run.seed={it}")()["train/seconds"] for it in _SEEDS]
    yield ["`a3c_cartpole`", shown(times)]
    for name, count in (("as it comes", "1"), ("with 8 environments", "8")):
        times = [baseline("sb3_a2c", "cartpole", str(it), count)()["training"] for it in _SEEDS]
        yield [f"SB3's A2C, {name}", shown(times)]


def continuous(runs: Path) -> Rows:
    yield ["Continuous task", "Training time, s", "Untrained", "`a3c_continuous`", "SB3's A2C"]
    for task in ("Pendulum-v1", "HalfCheetah-v5", "Hopper-v5"):
        run = ours("a3c_continuous", f"data.env_id={task}", "run.seed=0")()
        theirs = baseline("sb3_a2c", "continuous", task, "0", str(run["train/seconds"]))()
        figures = run["train/seconds"], theirs["untrained"], run["eval/return"], theirs["sb3"]
        yield [task, *(shown([it]) for it in figures)]


def search(runs: Path) -> Rows:
    yield ["Search", "Steps of all trials"]
    found = [*map(steps_to_match, _SEEDS)]
    yield ["30 random trials", shown([it["random"] for it in found])]
    yield ["`bayes` with `early_terminate`", shown([it["bayes"] for it in found])]


PAGES = dict.fromkeys((pong, cartpole, continuous), "examples/a3c.md") | {search: "sweeps.md"}

if __name__ == "__main__":
    names = [it.__name__ for it in PAGES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--runs", type=Path, help="keeps Pong's runs, for curve.py")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for table, page in PAGES.items():
            if table.__name__ in options.only:
                head, *rows = table((options.runs or Path(scratch)).absolute())
                print(replace_table(HERE.parent / "docs" / page, head, rows))
