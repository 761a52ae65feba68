"""What each command does with its options: it calls, and prints.

Each imports what it needs itself, so that --help and `train` never load torch here.
"""

import argparse
import io
import json
import os
import re
import sys
import tempfile
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from .common import hash_seed
from .common.errors import Refusal
from .common.project import checkout, command_line, forget_folder, short_path

if TYPE_CHECKING:
    from .common.config.config import Config
    from .common.storage.run_folder import RunFolder
    from .tools.sweeps.pool import Pool

_SETTING = re.compile(r"(model|data|callbacks|trainer|vars)(\.[\w.-]+)?=")


def train(options: argparse.Namespace) -> int:
    from .common.storage.stored_run import new_config
    from .supervisor.others import among_others
    from .supervisor.supervisor import AsTrial, Supervisor

    trial = None
    if "SLURM_JOB_ID" in os.environ:  # where it may be a sweep's
        from .tools.sweeps.halving import Judge

        trial = AsTrial(forked=False, judge=Judge.of_this_job())
    with among_others() as others:
        return Supervisor(new_config(options.settings), trial=trial, others=others).run()


def submit(options: argparse.Namespace) -> int:
    """`options` are those of the command that is sent."""
    from .tools.slurm import submit
    from .tools.slurm.job_pool import JobPool

    if options.call in (sweep, repeat):
        return int(options.call(options, JobPool))
    flags = ["--trust"] * options.trust
    if options.call is train:
        submit.train(options.settings, flags)
        return 0
    if options.checkpoint:
        raise Refusal("a requeued job would go back to --from each time.", "resume by hand first")
    folder, config = _stored(options)
    flags += ["--saved-code"] * options.saved_code
    submit.resume(folder, config, options.settings, flags)
    return 0


def cancel(options: argparse.Namespace) -> int:
    from .tools.slurm.submit import cancel

    cancel(options.runs)
    return 0


def plan(options: argparse.Namespace) -> int:
    from .common.config import listing
    from .common.planning.facts import Facts
    from .common.storage.stored_run import new_config

    if (options.gpus or 0) < 0 or (options.cpus is not None and options.cpus < 1):
        raise Refusal("--gpus must be at least 0, and --cpus at least 1.")
    config = new_config(options.settings)
    config.secrets.mask(sys.stdout)
    config.secrets.mask(sys.stderr)

    from .entries.machine import gather_facts
    from .entries.planner import check_and_plan
    from .entries.script.planning import plan_script

    facts = None
    if options.os or options.gpus is not None or options.cpus:
        real = gather_facts()
        gpus = real.gpus if options.gpus is None else options.gpus
        facts = Facts(options.os or real.os, options.cpus or real.cpus, gpus)
        if facts.os == "macos":
            facts = replace(facts, gpus=min(gpus, 1))

    try:
        plan = plan_script(config, facts) if config.script else check_and_plan(config, facts)
    finally:  # it helps most when a value is refused
        if options.show_config and not options.json:
            print(listing.describe(config), flush=True)
    shown = {"config": listing.entries(config)} if options.show_config else {}
    print(json.dumps(asdict(plan) | shown, indent=2) if options.json else plan.describe())
    return 0


def check(options: argparse.Namespace) -> int:
    from .common.config.script_words import with_settings
    from .common.storage.stored_run import new_config
    from .supervisor.runner import open_runner
    from .supervisor.stop_signals import raising_on_a_signal
    from .tools.check import findings

    if not options.deadline > 0:
        raise Refusal("--deadline must be above 0.")
    with raising_on_a_signal(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        config = new_config(with_settings(options.settings, f"run.dir={Path(scratch, 'run')}"))
        config.secrets.mask(sys.stdout)
        config.secrets.mask(sys.stderr)
        with open_runner() as runner:
            from .tools.check.command import rehearse

            verdicts = []
            with closing(rehearse(runner, config, Path(scratch), options.deadline)) as coming:
                for verdict in coming:
                    verdicts.append(verdict)
                    if not options.json:
                        print(verdict.describe(), flush=True)
    print(findings.to_json(verdicts) if options.json else findings.conclusion(verdicts))
    return 1 if findings.count(verdicts, "error") else 0


def tune(options: argparse.Namespace) -> int:
    from .common.storage.stored_run import new_config
    from .supervisor.runner import open_runner
    from .tools.tune.tuned_file import TunedFile

    config = new_config(options.settings)
    config.secrets.mask(sys.stdout)
    config.secrets.mask(sys.stderr)
    if config.script:
        raise Refusal(
            "tune needs a config, since it writes one, but this is a script.",
            "settings such as run.workers=2 or run.channels_last=true, before the `--` of train",
        )
    output = TunedFile(options.output, options.settings, config)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        open_runner() as runner,
    ):
        from .tools.tune.command import tune

        tune(runner, options.settings, config, Path(scratch), output)
    return 0


def doctor(options: argparse.Namespace) -> int:
    from .tools.doctor import diagnose

    diagnosis = diagnose()
    print(diagnosis.to_json() if options.json else diagnosis.describe())
    return 0 if diagnosis.ok else 1


def _leave_a_runs_folder() -> None:
    """Call this before any import, since `python -m` looks in the working folder first."""
    if Path("summary.json").is_file() or (
        Path("config.yaml").is_file() and Path(".lock").is_file()
    ):
        forget_folder(Path())


def _stored(options: argparse.Namespace) -> "tuple[RunFolder, Config]":
    _leave_a_runs_folder()
    from .common.storage.changes import note_of_changes
    from .common.storage.stored_run import open_run

    folder, config = open_run(options.command, options.settings, options.trust, options.saved_code)
    config.secrets.mask(sys.stderr)
    if options.command != "resume":  # whose supervisor sees to both
        options.restart_with(hash_seed.for_run(folder.read_summary().hash_seed))
        if note := note_of_changes(folder, config, options.command):
            print(note, file=sys.stderr)
    return folder, config


def resume(options: argparse.Namespace) -> int:
    _leave_a_runs_folder()
    from .common.storage.remote.local_copy import Record
    from .supervisor.others import among_others

    with among_others() as others:
        folder, config = _stored(options)
        given = [it for it in config.source.arguments[2:] if not it.startswith("run.remote=")]
        is_sent = not config.run.remote or Record.of(folder.path).has_nothing_to_send()
        unchanged = is_sent and not given and not options.checkpoint
        if unchanged and folder.read_summary().status == "finished":
            name = short_path(folder.path)
            print(
                f"{name} has finished. To extend it, raise its limit, such as trainer.max_epochs."
            )
            return 0

        from .supervisor.supervisor import Supervisor

        return Supervisor(config, options.checkpoint, others=others).run()


def replay(options: argparse.Namespace) -> int:
    from .tools.replay.route import find_route

    folder, config = _stored(options)
    config.secrets.mask(sys.stdout)
    route = find_route(folder, options.step)

    from .adapter.compat.versions import require_tried_lightning

    require_tried_lightning()

    from .tools.replay.command import Replay

    Replay(route, config, options.pdb).run()


def eval_(options: argparse.Namespace) -> int:
    stored = _stored(options)

    from .tools.inference.trained_run import TrainedRun

    stored[1].secrets.mask(sys.stdout)
    trained = TrainedRun(*stored, options.checkpoint)
    metrics = trained.evaluate()
    print(f"{short_path(trained.checkpoint)}, on one process:")
    print("\n".join(f"{name}={value:.7g}" for name, value in metrics.items()))
    return 0


def predict(options: argparse.Namespace) -> int:
    words = options.settings
    if flags := [it for it in words if it.startswith("--") and not Path(it).exists()]:
        raise Refusal(f"predict has no option {flags[0]}.")
    if options.batch_size is not None and options.batch_size < 1:
        raise Refusal("--batch-size must be at least 1.")
    given = [it for it in words if _SETTING.match(it) and not Path(it).exists()]
    run, *paths = [it for it in words if it not in given] or ["latest"]
    options.settings = [run, *given]
    stored = _stored(options)

    from .tools.inference.trained_run import TrainedRun

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    output = options.output and options.output.expanduser()
    return (
        2
        if TrainedRun(*stored, options.checkpoint).predict(paths, output, options.batch_size)
        else 0
    )


def export(options: argparse.Namespace) -> int:
    stored = _stored(options)
    if options.format == "ckpt":
        from .tools.inference.whole_checkpoint import write_whole

        path = write_whole(*stored, options.checkpoint)
        print(f"{short_path(path)} is a whole checkpoint, as stock Lightning's are.")
        return 0

    from .tools.inference.trained_run import TrainedRun

    stored[1].secrets.mask(sys.stdout)
    print(TrainedRun(*stored, options.checkpoint).export(options.format))
    return 0


def sweep(options: argparse.Namespace, *pool: "type[Pool]") -> int:
    from .tools.sweeps.sweep import Sweep

    if any(number is not None and number < 1 for number in (options.count, options.jobs)):
        raise Refusal("--count and --jobs must be at least 1.")
    return Sweep(options.file, options.count, options.jobs, *pool).run()


def repeat(options: argparse.Namespace, *pool: "type[Pool]") -> int:
    from .tools.sweeps.repeat import Repeat

    if options.jobs is not None and options.jobs < 1:
        raise Refusal("--jobs must be at least 1.")
    return Repeat(options.settings, options.jobs, options.over, *pool).run()


def runs(options: argparse.Namespace) -> int:
    from .supervisor.reports import run_list
    from .tools.slurm import jobs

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
    from .common.storage.atomic_write import write_text
    from .common.storage.run_folder import RunFolder
    from .supervisor.reports.comparison import Comparison
    from .supervisor.reports.pages import write_own_page
    from .supervisor.reports.run_view import RunView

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
    from .tools.sweeps.prune import prune

    return prune(options.runs, options.yes)


def lock(options: argparse.Namespace) -> int:
    from .common.packages import LOCK_FILE, installed, pins
    from .common.storage.atomic_write import write_text

    path = checkout("lock") / LOCK_FILE
    mark = "# Written by `make lock`."
    if path.exists() and mark.encode() not in path.read_bytes():
        raise Refusal(f"{short_path(path)} was not written by this command.", "moving it away")
    write_text(path, f"{mark} `make install` keeps to these versions.\n{pins()}")
    print(f"{short_path(path)} pins {len(installed())} packages. Commit it.")
    return 0


def new(options: argparse.Namespace) -> int:
    from .tools.scaffold.new_task import add_dependencies, write_task

    root = checkout("new")
    for path in write_task(options.name, root, options.kind):
        print(f"wrote {short_path(path)}")
    if needed := add_dependencies(root, options.kind):
        print(needed)
    print(f"To train it: {command_line('train', options.name)}")
    return 0


def update(options: argparse.Namespace) -> int:
    from .scaffold.update import update_runtime

    print(update_runtime(checkout("update"), options.source, options.force))
    return 0
