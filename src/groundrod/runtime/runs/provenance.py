"""What a run was made from."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ..project import CONFIGS, PACKAGE, shell_line

_PACKAGES = "torch torchvision lightning torchmetrics numpy wandb gymnasium ale-py"


def provenance(arguments: list[str]) -> dict[str, Any]:
    command = shell_line(["python", "-m", PACKAGE, *arguments])
    return {"command": command, "git": _git(Path()) or _git(CONFIGS), "versions": versions()}


def versions() -> dict[str, str]:
    found = {"platform": platform.platform(), "python": platform.python_version()}
    for name in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def _git(folder: Path) -> dict[str, Any] | None:
    command = [
        "git",
        "--no-optional-locks",
        "-c",
        "core.fsmonitor=",
        "status",
        "--porcelain=v2",
        "-b",
    ]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = done.stdout.decode(errors="replace").splitlines()
    commit = next(line.split()[-1] for line in lines if line.startswith("# branch.oid"))
    return {"commit": commit, "dirty": any(not line.startswith("#") for line in lines)}
