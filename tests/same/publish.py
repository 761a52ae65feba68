"""`make reports`: run modules from public bug reports on two ranks, beside one process."""

import argparse
import importlib
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

HERE = Path(__file__).parent
sys.path[:0] = [str(HERE.parent / it) for it in ("", "runtime", "../benchmarks")]

from doc_tables import replace_table  # noqa: E402
from reported_outcomes import FAILS, RIGHT, SAYS, STOPS, WRONG, ours, outcome, stock  # noqa: E402

PAGE = HERE.parents[1] / "docs/template/situations.md"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these modules, and without stock Lightning")
    parser.add_argument("--file", default="reported_second", help="a Python module with CASES")
    options = parser.parse_args()
    cases = importlib.import_module(options.file).CASES
    cases = [it for it in cases if {it.__name__, "all"} & {*options.names} or not options.names]
    counts = {run: Counter() for run in ([ours] if options.names else [stock, ours])}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for module in cases:
            for run, count in counts.items():
                verdict, details = outcome(run, module)
                count[verdict] += 1
                print(f"{module.__name__}, {run.__name__}: {verdict}. {details}", flush=True)
    print(json.dumps({run.__name__: it for run, it in counts.items()}))
    if not options.names and options.file == parser.get_default("file"):
        rows = [
            [it, *(str(each[it]) for each in counts.values())]
            for it in (RIGHT, SAYS, STOPS, FAILS, WRONG)
        ]
        print(replace_table(PAGE, ["Reported, on two ranks", "Stock Lightning", "Groundrod"], rows))


if __name__ == "__main__":
    main()
