"""Open the run that a command names, or whose config it trains anew."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..config.config import Config, load_config, load_stored_config, split_name
from ..config.stored_file import is_a_runs_own
from ..errors import Damaged, Refusal
from ..project import forget_folder, shell_line, short_path
from .remote.local_copy import fetched
from .remote.store import is_url
from .run_folder import RunFolder
from .summary import Summary


def open_run(
    command: str, words: Sequence[str], trust: bool = False, saved_code: bool = False
) -> tuple[RunFolder, Config]:
    """`words` is `[RUN] [key=value ...]`. `trust` is the user's consent to any target."""
    name, overrides = name_and_overrides(words)
    folder = find_run(name)
    forget_folder(folder.path)
    summary = folder.read_summary()
    if summary.script and command not in ("resume", "replay"):
        raise Refusal(
            f"{command} needs a config to build the model from, but {short_path(folder.path)} is "
            "the run of a script.",
            f"your own class's load_from_checkpoint({short_path(folder.last_checkpoint)!r})",
        )
    modules = _module_folders(summary)
    keys = {".".join(word.partition("=")[0].split(".")[:2]) for word in overrides}
    ends = keys & {"trainer.max_steps", "trainer.max_time", "trainer.max_epochs"}
    if summary.default_epochs and ends and "trainer.max_epochs" not in ends:
        overrides = [*overrides, "trainer.max_epochs=null"]
    try:
        config = load_stored_config(
            command, folder.config, modules, overrides, summary.secrets, trust
        )
    except Damaged as damage:
        anew = shell_line([f"run.dir={short_path(folder.path)}", "run.resume=auto"])
        first = summary.command if summary.command and summary.command.isprintable() else "train"
        later = ", with the settings of its later launches" if summary.resumes else ""
        raise Damaged(
            damage.problem, f"restoring it, or writing it anew{later}: {first} {anew}"
        ) from None
    if config.script and not config.source.trusted:
        raise Refusal(
            f"{short_path(folder.path)} was not made by this copy of the project, and would run "
            f"{shell_line(config.secrets.in_arguments(['--', *config.script])[1:])}.",
            "--trust, if you trust whoever made it",
        )
    if summary.script and (home := (folder.path / summary.script.folder).resolve()).is_dir():
        os.chdir(home)  # where its paths start
    return folder, replace(config, source=replace(config.source, saved_code=saved_code))


def name_and_overrides(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """A run that is named by a URL goes on there, although it may have come from elsewhere."""
    name, overrides = split_name(words)
    return name, [f"run.remote={name}", *overrides] if is_url(name) else overrides


def find_run(name: str | None) -> RunFolder:
    """Like `RunFolder.find`, but it also fetches a run by its URL."""
    return RunFolder.find(str(fetched(name)) if name and is_url(name) else name)


def run_that_holds(config_file: Path) -> RunFolder | None:
    return RunFolder(config_file.parent) if is_a_runs_own(config_file) else None


def new_config(words: Sequence[str], places: Mapping[str, str] | None = None) -> Config:
    """Read the config of a new run. An earlier run's config.yaml finds that run's modules."""
    config = load_config(words, places)
    with suppress(Refusal):
        if folder := run_that_holds(config.source.path):
            modules = (*_module_folders(folder.read_summary()), *config.source.modules)
            return replace(config, source=replace(config.source, modules=modules))
    return config


def _module_folders(summary: Summary) -> list[Path]:
    return [*map(Path, (summary.config_folder, *summary.extended_folders))]
