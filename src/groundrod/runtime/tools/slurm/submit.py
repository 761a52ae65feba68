"""Send one run as a job, or cancel jobs."""

import itertools
import os
import time
from collections.abc import Sequence
from pathlib import Path

from ...common.config.config import Config
from ...common.config.script_words import with_settings
from ...common.errors import Refusal
from ...common.project import command_line, short_path
from ...common.storage.remote.store import Store
from ...common.storage.run_folder import RunFolder
from ...common.storage.stored_run import name_and_overrides, new_config
from ...supervisor.provenance import freeze_code
from ...supervisor.remote_run import require_room
from ...supervisor.select_run import folder_named_by
from . import jobs
from .resources import Resources


def train(words: Sequence[str], flags: Sequence[str]) -> None:
    config = new_config(words)
    folder = Path(folder_named_by(config, None) or _new_name(config)).expanduser().absolute()
    if config.run.resume != "auto" and (taken := RunFolder(folder).in_the_way()):
        raise Refusal(
            f"{short_path(folder)} already holds a run, or files that one would overwrite: "
            f"{taken[0].name}.",
            "a new or empty run.dir, or run.resume=auto to continue it",
        )
    own = with_settings(words, f"run.dir={short_path(folder)}", "run.resume=auto")
    _send(["train", *flags, *own], config, folder)


def resume(folder: RunFolder, config: Config, words: Sequence[str], flags: Sequence[str]) -> None:
    if folder.is_locked():
        raise Refusal(f"{short_path(folder.path)} is still running.")
    _send(["resume", str(folder.path), *flags, *name_and_overrides(words)[1]], config, folder.path)


def _new_name(config: Config) -> str:
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{config.source.path.stem}"
    names = (stem if it == 1 else f"{stem}-{it}" for it in itertools.count(1))
    return next(it for it in names if not any(map(os.path.lexists, (it, f"{it}.log"))))


def _send(words: Sequence[str], config: Config, folder: Path) -> None:
    if job := jobs.active().get(folder):
        fix = command_line("cancel", job.number)
        raise Refusal(f"{short_path(folder)} is job {job.number} already.", fix)
    if config.run.remote:
        with (store := Store(config.run.remote)).refusing("use"):
            require_room(store, config, None)
    freeze_code(config)
    (resources := Resources(config)).check()
    log = folder.with_name(f"{folder.name}.log")
    job = jobs.send(words, resources.options(), folder, log, {})
    log.touch()
    print(f"job: {job.number}\nrun: {short_path(folder)}\nlog: {short_path(log)}")
    print(f"to cancel: {command_line('cancel', job.number)}")


def cancel(names: Sequence[str]) -> None:
    """Each name is a job's number, a run, or the folder of a sweep or a repeat."""
    active, chosen = jobs.active().values(), []
    for name in names:
        places = {Path(name).expanduser().absolute(), Path("runs", name).absolute()}
        found = [it for it in active if it.number == name or places & {it.folder, it.folder.parent}]
        if not found:
            problem = f"no job of this project is queued or running for {name}."
            raise Refusal(problem, f"{command_line('runs')}, which lists them")
        chosen += found
    jobs.cancel(chosen)
    for job in chosen:
        print(f"cancelled job {job.number}, {short_path(job.folder)}")
