"""What a run was made from."""

import platform
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ..project import CONFIGS, PACKAGE, shell_line
from ..storage.summary import GitState, Provenance

_PACKAGES = "torch torchvision lightning torchmetrics numpy wandb gymnasium ale-py"


def provenance(arguments: Sequence[str]) -> Provenance:
    command = shell_line(["python", "-m", PACKAGE, *arguments])
    return Provenance(command=command, git=_git(Path()) or _git(CONFIGS), versions=versions())


def versions() -> dict[str, str]:
    found = {"platform": platform.platform(), "python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _git(folder: Path) -> GitState | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor="]
    command += ["status", "--porcelain=v2", "--branch"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
    return GitState(commit=commit, dirty=any(not line.startswith("#") for line in lines))
