"""Hear of each assignment to an attribute, even one that leaves its value as it was."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch


def hearing_assignments(kinds: Iterable[type], hear: Callable[[object, str], None]) -> ExitStack:
    """It lasts until the result is closed."""
    stack = ExitStack()
    for kind in kinds:

        def assign(owner: Any, name: str, value: Any, stock: Any = kind.__setattr__) -> None:
            hear(owner, name)
            stock(owner, name, value)

        with suppress(TypeError):  # a class of Python's own
            stack.enter_context(patch.object(kind, "__setattr__", assign))
    return stack
