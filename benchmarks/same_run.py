"""`make same-run`: how far runs on other devices are from one process, up to 1,000 steps."""

import argparse
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from doc_tables import replace_table
from measuring import HERE, measure
from same_tasks import SAVED_AT, STEPS

PAGE = HERE.parent / "docs/template/same_run.md"
PER_STEP = 4
EXACT = "run.exact_sums=true"
OURS = {  # the ranks of each launch, and further settings
    "one process": ((1,), []),
    "2 ranks": ((2,), []),
    "3 ranks": ((3,), []),
    "4 ranks": ((4,), []),
    "2 ranks, resumed on 3 and then on 1": ((2, 3, 1), []),
    "4 ranks, resumed on 3 and then on 2, with `run.exact_sums`": ((4, 3, 2), [EXACT]),
    "One process with two threads": ((1,), ["run.threads=2"]),
}


def ours(task: str, root: str, folder: Path, launches: tuple[int, ...], more: list[str]) -> None:
    config = {"model": {"_target_": f"same_tasks.{task}", "root": root}}
    config["run"] = {"dir": str(folder), "batches_per_step": PER_STEP, "threads": 1}
    (file := folder.with_suffix(".yaml")).write_text(json.dumps(config))
    for number, ranks in enumerate(launches):
        words = ["resume", str(folder)] if number else ["train", str(file), *more]
        words += [f"trainer.strategy={'ddp_fork' if ranks > 1 else 'single'}"]
        words += [f"trainer.devices={ranks}", "trainer.accelerator=cpu", "wandb.mode=disabled"]
        steps = STEPS * (number + 1) // len(launches)
        measure("-m", "groundrod", *words, f"trainer.max_steps={steps}")


def stock(task: str, root: str, folder: Path, ranks: int) -> None:
    folder.mkdir()
    measure(str(HERE / "same_tasks.py"), task, root, *map(str, (folder, ranks, PER_STEP // ranks)))


def gaps(folder: Path, oracle: Path) -> list[str]:
    """Return the largest difference in a weight at each saved step, and in a buffer at the last."""
    found = []
    for step in SAVED_AT:
        own, other = (torch.load(it / f"{step}.pt") for it in (folder, oracle))
        by_name = {name: float((own[name] - other[name]).abs().max()) for name in own}
        buffers = [by_name.pop(it) for it in own if "running_" in it or "tracked" in it]
        found.append(max(by_name.values()))
    return [f"{it:.0e}" if it else "0" for it in (*found, *([max(buffers)] if buffers else []))]


def table(task: str, root: str, scratch: Path) -> list[list[str]]:
    folders = {name: scratch / f"{task}{number}" for number, name in enumerate(OURS)}
    for name, (launches, more) in OURS.items():
        ours(task, root, folders[name], launches, more)
    oracle = folders.pop("one process")
    rows = [[name, *gaps(folder, oracle)] for name, folder in folders.items()]
    for ranks in (1, 2):
        stock(task, root, scratch / f"{task}-stock{ranks}", ranks)
    theirs = gaps(scratch / f"{task}-stock2", scratch / f"{task}-stock1")
    return [*rows, ["Stock Lightning's 2 ranks, from its own one process", *theirs]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="data", help="holds MNIST/raw, or gets it")
    root = str(Path(parser.parse_args().data).absolute())
    steps = [f"Step {it:,}" for it in SAVED_AT]
    heads = {"Mnist": ["MNIST", *steps, "Its buffers"], "Transformer": ["Transformer", *steps]}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        tables = pool.map(lambda task: table(task, root, Path(scratch)), heads)
        for head, rows in zip(heads.values(), tables, strict=True):
            print(replace_table(PAGE, head, rows))


if __name__ == "__main__":
    main()
