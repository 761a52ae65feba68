"""This project's name and folders, and how its commands are typed."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .errors import Refusal

PACKAGE = __name__.partition(".")[0]
RUNTIME = f"{PACKAGE}.runtime"

SOURCE = Path(__file__).resolve().parents[2]  # the package's folder
# A wheel carries the configs inside the package; a checkout has them beside src/.
CONFIGS = SOURCE / "configs" if (SOURCE / "configs").is_dir() else SOURCE.parents[1] / "configs"


def short_path(path: Path | str) -> str:
    """Return `path`, relative to the working folder when it lies inside."""
    path = Path(path)
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def absolute(name: str | os.PathLike[str]) -> Path:
    """Unlike `Path.absolute` it drops each `..`, and unlike `resolve` it follows no link."""
    return Path(os.path.abspath(os.fsdecode(name)))  # noqa: PTH100


def is_foreign(folder: Path) -> bool:
    """Tell whether `folder` may hold a stranger's code, as any but the project's own may."""
    return not SOURCE.is_relative_to(folder.resolve())


def forget_folder(folder: Path) -> None:
    """Import nothing from `folder`, here or in child processes: it may be a stranger's."""
    if not is_foreign(folder):
        return
    inside = [entry for entry in sys.path if Path(entry).resolve().is_relative_to(folder.resolve())]
    sys.path[:] = [entry for entry in sys.path if entry not in inside]
    if Path.cwd().is_relative_to(folder.resolve()):
        os.environ["PYTHONSAFEPATH"] = "1"


def checkout(command: str) -> Path:
    """Return the project's root folder, for a command that writes into its source."""
    if SOURCE.parent.name != "src":
        raise Refusal(
            f"{command} writes into the project's source, but this copy was installed from it."
        )
    return SOURCE.parents[1]


def home_folder() -> Path:
    """Return the project's root from a folder in it, such as notebooks/, or else that folder."""
    is_inside = Path.cwd().resolve().is_relative_to(SOURCE.parents[1])
    return SOURCE.parents[1] if is_inside and SOURCE.parent.name == "src" else Path.cwd()


def python_module(module: str) -> list[str]:
    """Return the words that run `module` in this environment, activated or not."""
    on_path = shutil.which("python")
    active = on_path is not None and Path(on_path).parent == Path(sys.executable).parent
    return ["python" if active else short_path(sys.executable), "-m", module]


def command_line(*words: str) -> str:
    """Return one of this project's commands as the user would type it."""
    return shell_line([*python_module(PACKAGE), *words])


def shell_line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
