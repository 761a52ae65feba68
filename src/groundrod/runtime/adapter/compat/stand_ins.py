"""Replace torch.distributed's functions, also where they have been imported by name."""

import sys
from collections.abc import Callable
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

from torch import distributed
from torch.distributed import distributed_c10d as c10d

from ...common.project import RUNTIME

Change = tuple[Any, str, Any]  # an object or a table, a name in it, and a value
_current: dict[str, Callable[..., Any]] = {}


def standing_in(functions: dict[str, Callable[..., Any]]) -> list[Change]:
    """Return the changes that do so."""
    modules = tuple(it for it in [*sys.modules.values()] if type(it) is ModuleType)
    places = [(distributed, name, name) for name in functions]
    places += (
        (module, alias, stock.__name__)
        for module, alias, stock in _imported(modules)
        if stock.__name__ in functions and vars(module).get(alias) is stock
    )
    changes: list[Change] = [(_current, *it) for it in functions.items()]
    return changes + [(module, alias, partial(_call, name)) for module, alias, name in places]


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Look it up anew, since a module that is imported meanwhile keeps this for good."""
    return (_current.get(name) or getattr(distributed, name))(*args, **kwargs)


@lru_cache(1)
def _imported(modules: tuple[ModuleType, ...]) -> list[tuple[ModuleType, str, FunctionType]]:
    return [
        (module, alias, it)
        for module in modules
        if not module.__name__.startswith(("torch.", f"{RUNTIME}."))
        for alias, it in [*vars(module).items()]
        if type(it) is FunctionType and it.__module__ == c10d.__name__
    ]
