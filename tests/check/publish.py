"""Check every mistake and every look-alike, and publish the counts: `make rehearsals`."""

import argparse
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path

sys.path.extend(
    str(Path(__file__).resolve().parents[1] / it) for it in ("", "runtime", "../benchmarks")
)

from doc_tables import replace_table

import corpus
from corpus import DESCRIPTIONS, LOOK_ALIKES, MISTAKES

ROOT = corpus.HERE.parents[1]
PAGE = ROOT / "docs/template/rehearsals.md"


def row(target):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        _, result = corpus.check(target)
    findings = result["findings"]
    if target in MISTAKES:
        right = corpus.catch(target, result)
        verdict = right and f"{right['severity']}, {right['rehearsal']}"
    else:
        right = not findings
        skipped = [it["name"] for it in result["rehearsals"] if it["skipped"]]
        verdict = f"no finding; skipped {', '.join(skipped)}" if skipped else "no finding"
    verdict = verdict if right else "**missed**" if target in MISTAKES else "**wrongly flagged**"
    print(target, verdict, "" if right and "skipped" not in verdict else result, flush=True)
    return [f"`{target.partition('.')[2]}`", (DESCRIPTIONS | LOOK_ALIKES)[target], verdict]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", help="check only these, and publish nothing")
    chosen = parser.parse_args().modules
    os.environ |= {"CUDA_VISIBLE_DEVICES": "-1", "HF_HUB_OFFLINE": "1"}
    targets = [it for it in MISTAKES | LOOK_ALIKES if not chosen or it.split(".")[1] in chosen]
    with ProcessPoolExecutor(2) as pool:
        rows = dict(zip(targets, pool.map(row, targets), strict=True))
    wrong = {target for target, cells in rows.items() if "**" in cells[2]}
    if not chosen:
        replace_table(PAGE, ["Mistake", "What it does", "check gives"], [*map(rows.get, MISTAKES)])
        head = ["Correct module", "What it does", "check gives"]
        replace_table(PAGE, head, [*map(rows.get, LOOK_ALIKES)])
        caught, flagged = len(MISTAKES.keys() - wrong), len(LOOK_ALIKES.keys() & wrong)
        totals = [
            ["Mistakes that are caught", f"{caught} of {len(MISTAKES)}"],
            ["Correct modules that are wrongly flagged", f"{flagged} of {len(LOOK_ALIKES)}"],
        ]
        replace_table(PAGE, ["Result", "Modules"], totals)
    sys.exit(bool(wrong))
