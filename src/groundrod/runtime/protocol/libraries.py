"""Note what the user's code imports, so that a runner of trials can import it just once."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..project import PACKAGE
from .messages import Libraries


@contextmanager
def noting_libraries(report: Callable[[Libraries], None]) -> Iterator[None]:
    """Report what the block imports, for `Runner.learn`."""
    modules, environment = set(sys.modules), dict(os.environ)
    yield
    new = [
        name
        for name, module in list(sys.modules.items())
        if name not in modules and name.split(".")[0] != PACKAGE
        if "-packages" in str(getattr(module, "__dict__", {}).get("__file__"))
    ]
    if not sys.modules["torch"].cuda.is_initialized():
        report(Libraries(new, dict(os.environ.items() - environment.items())))
