"""The commands that start runs, here or under SLURM."""

import argparse
import os
from typing import TYPE_CHECKING

from ..common.errors import Refusal
from ..common.project import short_path
from .stored import leave_a_runs_folder, open_stored

if TYPE_CHECKING:
    from ..tools.sweeps.pool import Pool


def train(options: argparse.Namespace) -> int:
    from ..common.storage.stored_run import new_config
    from ..supervisor.others import among_others
    from ..supervisor.supervisor import AsTrial, Supervisor

    trial = None
    if "SLURM_JOB_ID" in os.environ:  # where it may be a sweep's
        from ..tools.sweeps.halving import Judge

        trial = AsTrial(forked=False, judge=Judge.of_this_job())
    with among_others() as others:
        return Supervisor(new_config(options.settings), trial=trial, others=others).run()


def resume(options: argparse.Namespace) -> int:
    leave_a_runs_folder()
    from ..common.storage.remote.local_copy import Record
    from ..supervisor.others import among_others

    with among_others() as others:
        folder, config = open_stored(options)
        given = [it for it in config.source.arguments[2:] if not it.startswith("run.remote=")]
        is_sent = not config.run.remote or Record.of(folder.path).has_nothing_to_send()
        unchanged = is_sent and not given and not options.checkpoint
        if unchanged and folder.read_summary().status == "finished":
            name = short_path(folder.path)
            print(
                f"{name} has finished. To extend it, raise its limit, such as trainer.max_epochs."
            )
            return 0

        from ..supervisor.supervisor import Supervisor

        return Supervisor(config, options.checkpoint, others=others).run()


def sweep(options: argparse.Namespace, *pool: "type[Pool]") -> int:
    from ..tools.sweeps.sweep import Sweep

    if any(number is not None and number < 1 for number in (options.count, options.jobs)):
        raise Refusal("--count and --jobs must be at least 1.")
    return Sweep(options.file, options.count, options.jobs, *pool).run()


def repeat(options: argparse.Namespace, *pool: "type[Pool]") -> int:
    from ..tools.sweeps.repeat import Repeat

    if options.jobs is not None and options.jobs < 1:
        raise Refusal("--jobs must be at least 1.")
    return Repeat(options.settings, options.jobs, options.over, *pool).run()


def submit(options: argparse.Namespace) -> int:
    """`options` are those of the command that is sent."""
    from ..tools.slurm import submit
    from ..tools.slurm.job_pool import JobPool

    if options.call in (sweep, repeat):
        return int(options.call(options, JobPool))
    flags = ["--trust"] * options.trust
    if options.call is train:
        submit.train(options.settings, flags)
        return 0
    if options.checkpoint:
        raise Refusal("a requeued job would go back to --from each time.", "resume by hand first")
    folder, config = open_stored(options)
    flags += ["--saved-code"] * options.saved_code
    submit.resume(folder, config, options.settings, flags)
    return 0


def cancel(options: argparse.Namespace) -> int:
    from ..tools.slurm.submit import cancel

    cancel(options.runs)
    return 0
