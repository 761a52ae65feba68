"""This project's name and folders, and how its commands are typed."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

PACKAGE = __name__.partition(".")[0]
LINK_VARIABLE = f"{PACKAGE.upper()}_LINK"  # how a run's processes reach its supervisor
FOLDER_NOTE_VARIABLE = f"{PACKAGE.upper()}_FOLDER_NOTE"  # a file in which it names its folder

_SOURCE = Path(__file__).resolve().parent.parent
# A wheel carries the configs inside the package; a checkout has them beside src/.
CONFIGS = _SOURCE / "configs" if (_SOURCE / "configs").is_dir() else _SOURCE.parents[1] / "configs"


def short_path(path: Path | str) -> str:
    """`path`, relative to the working folder when it lies inside."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def is_foreign(folder: Path) -> bool:
    """Not so if a run was written straight into the project's own folder."""
    return not _SOURCE.is_relative_to(folder.resolve())


def forget_folder(folder: Path) -> None:
    """Import nothing from `folder`, here or in child processes: it may be a stranger's."""
    if not is_foreign(folder):
        return
    inside = [entry for entry in sys.path if Path(entry).resolve().is_relative_to(folder.resolve())]
    sys.path[:] = [entry for entry in sys.path if entry not in inside]
    if Path.cwd().is_relative_to(folder.resolve()):
        os.environ["PYTHONSAFEPATH"] = "1"


def python_module(module: str) -> list[str]:
    """The words that run `module` in this environment, whether or not it is activated."""
    on_path = shutil.which("python")
    active = on_path is not None and Path(on_path).parent == Path(sys.executable).parent
    return ["python" if active else short_path(sys.executable), "-m", module]


def shell_line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
