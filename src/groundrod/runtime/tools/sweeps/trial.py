"""One run of a sweep or a repeat: what it is, what it needs, and its process's work."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ...common import frozen_code
from ...common.config.config import Config
from ...common.config.script_words import with_settings
from ...common.config.sections import users_values
from ...common.errors import Refusal, portable
from ...common.protocol.outcome import Outcome
from ...common.storage.run_folder import RunFolder
from ...common.storage.stored_run import new_config
from ...supervisor.supervisor import AsTrial, Supervisor

DONE = ("finished", "stopped_early")


@dataclass(eq=False)
class Trial:
    number: int
    folder: RunFolder
    settings: dict[str, Any]  # those that vary, without secrets
    words: Sequence[str]  # for `train`
    places: Mapping[str, str]  # where each word was written
    config: Config | None  # None if it is refused, which the trial will say itself
    status: str = "waiting"

    def __post_init__(self) -> None:
        if (status := self.recorded_status()) in DONE:
            self.status = status

    def recorded_status(self) -> str:
        with suppress(Refusal):
            return self.folder.read_summary().status
        return "waiting"

    @cached_property
    def fingerprint(self) -> str | None:
        return fingerprint(self.config) if self.config else None

    def preview(self) -> Config:
        return preview(self.words, self.places)

    def config_has_changed(self) -> bool:
        try:
            return fingerprint(self.preview()) != self.fingerprint
        except Refusal:
            return self.config is not None

    def command(self, *settings: str) -> list[str]:
        """Return the words for `train`, with which it starts or goes on."""
        own = [f"run.dir={self.folder.path}", "run.resume=auto", *settings]
        if remote := self.config and self.config.run.remote:
            own.append(
                f"run.remote={remote.rstrip('/')}/{self.folder.path.parent.name}/{self.name}"
            )
        return with_settings(self.words, *own)

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def log(self) -> Path:
        return self.folder.path.with_suffix(".log")


def folder_of(parent: Path, number: int) -> RunFolder:
    return RunFolder(parent / f"trial-{number:03}")


def preview(words: Sequence[str], places: Mapping[str, str]) -> Config:
    """Return a trial's config as it would be in any folder."""
    return new_config(with_settings(words, "run.dir=trial"), places)


def fingerprint(config: Config) -> str:
    """Return a text that changes with whatever in the config can change a result."""
    values = config.stored_values()
    ours = [
        it.model_dump(exclude_defaults=True, exclude={"remote"})
        for it in (config.run, config.hogwild)
    ]
    text = ascii([*ours, *users_values(values)])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def train(trial: Trial, words: Sequence[str], terms: AsTrial) -> int:
    """Do what the `train` command does, in a process of the runner."""
    sys.argv[1:] = ["train", *words]  # which W&B records
    try:
        frozen_code.apply()
        config = new_config(words, trial.places)
        if trial.config_has_changed():
            raise Refusal("the config was edited while this trial started.")
        return Supervisor(config, trial=terms).run()
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        Outcome(error=portable(refusal)).send()
        return 2
