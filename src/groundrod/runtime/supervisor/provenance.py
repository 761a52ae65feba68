"""What a run was made from, and how to repeat it."""

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..common import frozen_code
from ..common.config.config import Config
from ..common.config.secret_forms import logins_in
from ..common.config.stored_file import paths_into_run
from ..common.errors import Refusal
from ..common.packages import installed, pins
from ..common.project import CONFIGS, PACKAGE, SOURCE, command_line, shell_line, short_path
from ..common.storage.atomic_write import replacing
from ..common.storage.run_folder import RunFolder
from ..common.storage.summary import Provenance
from ..common.user_code import is_users_file
from .git_state import Patch, Repository

_MAIN_PACKAGES = "torch torchvision lightning torchmetrics numpy wandb gymnasium ale-py"


@dataclass(frozen=True)
class Launch:
    provenance: Provenance
    packages: bytes
    patch: bytes
    with_secrets: tuple[str, ...] = ()  # the files that the patch leaves out for them
    remote: str = field(default="", repr=False)

    @classmethod
    def of(cls, config: Config, secrets: list[str]) -> Self:
        repository, code = _repository(), frozen_code.notes() or _state_of_the_code(secrets)
        command = shell_line(["python", "-m", PACKAGE, *config.source.arguments])
        return cls(
            Provenance(command=command, git=code["git"], versions=versions()),
            pins().encode(),
            code["patch"].encode(errors="surrogateescape"),
            tuple(code["with_secrets"]),
            repository.git("config", "remote.origin.url").strip() if repository else "",
        )

    def for_wandb(self) -> dict[str, Any]:
        """Return the settings that keep secrets out of what W&B itself takes from git."""
        settings: dict[str, Any] = {"save_code": False} if self.with_secrets else {}
        if logins_in(self.remote):  # W&B drops a password, but not a token in the user's place
            settings["git_remote_url"] = re.sub(r"://.*@", "://", self.remote)
        return settings

    def keep(self, folder: RunFolder, number: int) -> None:
        """Write this launch's files. A later launch numbers them, and skips those it has in common
        with the first.
        """
        for first, content in ((folder.packages, self.packages), (folder.patch, self.patch)):
            if content != _content(first):
                with replacing(folder.of_launch(first, number)) as file:
                    file.write(content)

    def differences(self, folder: RunFolder) -> list[str]:
        """Say what has changed since a run that this launch repeats."""
        notes, name = [], short_path(folder.path)
        with suppress(Refusal, OSError):
            then, now = folder.read_summary().git, self.provenance.git
            recorded = folder.packages.exists()  # the first release kept neither file
            edited = recorded and _content(folder.patch) != self.patch
            if then and (edited or not now or then.commit != now.commit):
                patch = f" with {short_path(folder.patch)}" if folder.patch.exists() else ""
                notes.append(f"the code has changed. {name} ran commit {then.commit[:8]}{patch}.")
            if recorded and _content(folder.packages) != self.packages:
                notes.append(f"the packages differ from those in {short_path(folder.packages)}.")
        return notes


def _repository() -> Repository | None:
    return Repository.around(Path()) or Repository.around(CONFIGS)


def _state_of_the_code(secrets: list[str]) -> dict[str, Any]:
    git = repository.state() if (repository := _repository()) else None
    patch = repository.patch(git.commit, secrets) if repository and git and git.dirty else Patch()
    return {
        "git": git and git.model_dump(),
        "patch": patch.text,
        "with_secrets": patch.with_secrets,
    }


def freeze_code(config: Config | None) -> None:
    """From now on, this process and the runs that it starts have today's code and configs."""
    places = [Path(), SOURCE, CONFIGS, *(Path(it) for it in sys.path if is_users_file(it or "."))]
    if config:
        places += [*config.source.modules, *([] if config.source.stored else [config.source.path])]
        places += [config.source.path.parent] if config.script and not config.source.stored else []
        named = (word.rpartition("=")[2] for word in config.script)
        places += [Path(it) for it in named if frozen_code.may_be_kept(it)]
    secrets = [*(config.secrets.spellings() if config else ()), os.environ.get("WANDB_API_KEY")]
    frozen_code.freeze(places, _state_of_the_code([*filter(None, secrets)]))


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def versions() -> dict[str, str]:
    found = {"platform": platform.platform(), "python": platform.python_version()}
    return found | {it: installed()[it] for it in _MAIN_PACKAGES.split() if it in installed()}


def repeat_command(folder: RunFolder, config: Config) -> str:
    """Return the command that trains the run's stored settings anew, and leaves the run alone."""
    words = ["train", short_path(folder.config)]
    if config.run.dir:
        named = paths_into_run(config.to_dict())
        words.append(f"run.dir={short_path(folder.path)}-again" if named else "run.dir=null")
    return command_line(*words, *["run.remote=null"] * bool(config.run.remote))
