"""Find the user's own line in a stack that is mostly libraries."""

import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from traceback import FrameSummary

from .project import SOURCE, short_path


@cache
def is_users_file(name: str) -> bool:
    if name.startswith("<"):  # frozen or generated
        return False
    path = Path(name).resolve()
    if path.is_relative_to(SOURCE):  # even when the project is installed
        return not path.is_relative_to(SOURCE / "runtime") and path.name != "__main__.py"
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not installed and not path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def users_line(frames: Iterable[FrameSummary]) -> str | None:
    """Return `file:line, in function` for the last frame that is in the user's code."""
    own = [frame for frame in frames if is_users_file(frame.filename)]
    return f"{short_path(own[-1].filename)}:{own[-1].lineno}, in {own[-1].name}" if own else None
