"""Find the user's own line in a stack that is mostly libraries."""

import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path
from traceback import FrameSummary, walk_stack
from types import FrameType
from typing import Any

from .project import RUNTIME, SOURCE, short_path

STARTS_OF_A_STACK = ("_bootstrap", "run_job")


@cache
def is_users_file(name: str) -> bool:
    if name.startswith("<"):  # frozen or generated
        return False
    path = Path(name).resolve()
    if path.is_relative_to(SOURCE):  # even when the project is installed
        return not path.is_relative_to(SOURCE / "runtime") and path.name != "__main__.py"
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    pythons = (Path(sysconfig.get_path(it)).resolve() for it in ("stdlib", "scripts"))
    return not installed and not any(map(path.is_relative_to, pythons))


def is_users_module(name: str) -> bool:
    return is_users_file(getattr(sys.modules.get(name), "__file__", None) or "<built in>")


def is_foreign_hook(hook: object) -> bool:
    """Tell whether a hook is neither Lightning's nor ours."""
    return not str(getattr(hook, "__module__", "")).startswith(("lightning.", f"{RUNTIME}."))


def users_line(frames: Iterable[FrameSummary]) -> str | None:
    """Return `file:line, in function` for the last frame that is in the user's code."""
    own = [frame for frame in frames if is_users_file(frame.filename)]
    return f"{short_path(own[-1].filename)}:{own[-1].lineno}, in {own[-1].name}" if own else None


def place_in(line: str | None) -> str | None:
    """Return the `file:line` of what `users_line` has returned."""
    return line and (line.rpartition(", in ")[0] or None)


def own_stack(frame: FrameType) -> Iterator[tuple[FrameType, int]]:
    """Yield a stack from the inside out, without what a fork has inherited from its parent."""
    return takewhile(lambda it: it[0].f_code.co_name not in STARTS_OF_A_STACK, walk_stack(frame))


def current_place() -> str | None:
    """Return the `file:line` of the user's code that has led to this call."""
    for frame, line in own_stack(sys._getframe()):
        if is_users_file(frame.f_code.co_filename):
            return f"{short_path(frame.f_code.co_filename)}:{line}"
    return None


def defined_at(definition: Any) -> str | None:
    """Return the `file:line` of a function or a class, if it is the user's."""
    with suppress(OSError, TypeError):  # it has no source
        definition = inspect.unwrap(definition)
        if is_users_file(file := inspect.getfile(definition)):
            return f"{short_path(file)}:{inspect.getsourcelines(definition)[1]}"
    return None
