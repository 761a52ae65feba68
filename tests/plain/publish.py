"""Run every situation here and in stock Lightning, and publish the table: `make situations`."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "benchmarks"))
sys.path.append(str(Path(__file__).resolve().parents[1] / "runtime"))

from doc_tables import replace_table

import preloading
import situations
from situations import SITUATIONS, Outcome, needs_one_process

HERE = Path(__file__).resolve().parent
PAGE = HERE.parents[1] / "docs/template/situations.md"
STRATEGIES = ("ddp", "ddp_spawn", "ddp_fork", "hogwild")
DEADLINE = 90
RIGHT, SOUND = "right", "another run"
NAMED, WARNED = "stops with the cause", "warns with the fix"
# What Lightning and torch print that leads to the cause.
STOCK_CAUSES = "dummy forward|returning None in distributed|is killed by signal"
STOCK_WARNING = "recommended to use `self.log"
STOCK_FLAG = "ddp_find_unused_parameters_true"


def outcome(words_in):
    """Run Python in a new folder, with the words that `words_in` makes for it."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        options = {"stdout": log, "stderr": log, "start_new_session": True, "cwd": folder}
        words = [sys.executable, *words_in(Path(folder))]
        with subprocess.Popen(words, **options) as process:
            try:
                code = process.wait(DEADLINE)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                code = None
        log.seek(0)
        return Outcome.read(code, log.read(), Path(folder, "run" if "train" in words else ""))


def ours(situation, strategy):
    command = ["-m", "groundrod", "train"]
    return outcome(lambda it: [*command, *situations.settings(situation, strategy, 2, it / "run")])


def stock(situation, strategy, devices):
    words = [situation.module, strategy, devices, situation.epochs, situation.monitor or ""]
    words.append(situations.accumulated(situation, 2) if devices == 1 else 1)
    return outcome(lambda _: [HERE / "stock.py", *map(str, words)])


def passes(check, *outcomes):
    try:
        check(*outcomes)
    except (AssertionError, KeyError):
        return False
    return True


def our_verdict(situation, strategy, alone):
    if strategy == "hogwild" and situation.under_hogwild is None:
        return "does not apply"
    run = ours(situation, strategy)
    warned = "\nwarning: " in run.output
    judged = passes(situations.judge, situation, strategy, run, alone)
    if not judged or warned:
        print(run.output)
        return "**FAILS**"
    if run.code:
        return NAMED
    if strategy == "hogwild":
        return SOUND
    return f"{SOUND}: {situation.unlike_one}" if situation.unlike_one else RIGHT


def stock_verdict(situation, strategy="ddp"):
    run = stock(situation, strategy, 2)
    if run.code is None:
        return "**hangs**"
    if run.code and STOCK_FLAG in run.output and strategy != STOCK_FLAG:
        return f"{stock_verdict(situation, STOCK_FLAG)}, with the flag that its error names"
    if run.code:
        return NAMED if re.search(STOCK_CAUSES, run.output) else "**fails without the cause**"
    alone = stock(situation, "auto", 1)
    if passes(situation.check, run, alone):
        return RIGHT if passes(situations.same_run, run, alone) else SOUND
    return f"wrong, but {WARNED}" if STOCK_WARNING in run.output else "**silently wrong**"


def row(situation):
    compared = any(needs_one_process(situation, it) for it in STRATEGIES)
    alone = ours(situation, "single") if compared else None
    verdicts = [our_verdict(situation, strategy, alone) for strategy in STRATEGIES]
    cells = [situation.title, stock_verdict(situation), *verdicts]
    print(" | ".join(cells), flush=True)
    return cells


def totals(rows):
    kinds = {
        "Right: equals one process": rf"{RIGHT}\b",
        "Sound, but another run": SOUND,
        "Stops or warns with the cause": f"{NAMED}|(wrong, but )?{WARNED}",
        "Fails without the cause, or hangs": r"\*\*(fails|hangs|FAILS)",
        "Finishes with a wrong result, silently": r"\*\*silently",
    }
    counts = [
        Counter(kind for cells in rows for kind, it in kinds.items() if re.match(it, cells[column]))
        for column in (1, 2)
    ]
    return [[kind, *(str(count[kind]) for count in counts)] for kind in kinds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="run only these, and publish nothing")
    chosen = parser.parse_args().modules
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE)]))
    os.environ.update(PYTHONPATH=paths, WANDB_MODE="disabled", CUDA_VISIBLE_DEVICES="-1")
    with ExitStack() as stack:
        if sys.platform == "linux":
            variables = stack.enter_context(preloading.server())
            os.environ.update(variables())
        pool = stack.enter_context(ThreadPoolExecutor(3))  # some runs only wait
        rows = list(pool.map(row, [it for it in SITUATIONS if not chosen or it.module in chosen]))
    if not chosen:
        names = [f"`{name}`" for name in STRATEGIES]
        replace_table(PAGE, ["Situation", "Stock Lightning's `ddp`", *names], rows)
        for path in (PAGE, HERE.parents[1] / "README.md"):
            replace_table(path, ["On two ranks", "Stock Lightning", "Groundrod"], totals(rows))
    sys.exit(any("**FAILS**" in cells for cells in rows))
