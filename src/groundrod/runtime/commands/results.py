"""The commands that list, compare and prune runs."""

import argparse
import sys
from pathlib import Path

from ..common.errors import Refusal


def runs(options: argparse.Namespace) -> int:
    from ..supervisor.reports import run_list
    from ..tools.slurm import jobs

    if options.mode and not options.sort:
        raise Refusal("--mode says which value of the metric in --sort is best.", "--sort METRIC")
    rankings = run_list.rank_runs(options.sort, options.mode)
    try:
        for job in jobs.active().values():
            run_list.note_job(rankings, job.folder, job.number, job.state, job.reason)
    except Refusal as refusal:
        print(f"note: the jobs are not shown, because {refusal.problem}", file=sys.stderr)
    print(run_list.to_json(rankings) if options.json else run_list.describe(rankings))
    return 0


def compare(options: argparse.Namespace) -> int:
    from ..common.storage.atomic_write import write_text
    from ..common.storage.run_folder import RunFolder
    from ..supervisor.reports.comparison import Comparison
    from ..supervisor.reports.pages import write_own_page
    from ..supervisor.reports.run_view import RunView

    page = (options.output or Path("runs/compare.html")).expanduser()
    if page.exists() and page.suffix.lower() not in (".html", ".htm"):
        raise Refusal(f"--output would replace {page}, which is not a page.", "a name with .html")
    views = [RunView(folder) for folder in RunFolder.find_many(options.runs)]
    comparison = Comparison(views)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        text = comparison.page(f"Comparison of {len(views)} run{'s' * (len(views) > 1)}")
        if options.output:
            write_text(page, text)
        else:
            page = write_own_page(page, text)
    except OSError as error:
        raise Refusal(f"can't write {page}: {error.strerror}.", "another --output") from None
    print(f"{comparison.describe()}\npage: {page}")
    return 0


def prune(options: argparse.Namespace) -> int:
    from ..tools.sweeps.prune import prune

    return prune(options.runs, options.yes)
