"""Hear of each use of an attribute, through a descriptor that its class has for a while."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

_ABSENT = object()
_BOOKKEEPERS = ("torch.nn.modules.module", "torchmetrics.metric")
# It gets the object, the attribute's name, and the frame that reads it, or None for a write.
Listener = Callable[[object, str, FrameType | None], None]


def has_compiled() -> bool:
    return bool(counters.get("frames"))


@contextmanager
def hearing_uses(attributes: Iterable[tuple[object, str]], listener: Listener) -> Iterator[None]:
    """Compiled code runs uncompiled within the block."""
    with ExitStack() as patches:
        if has_compiled():
            patches.enter_context(torch.compiler.set_stance("force_eager"))
        for kind, name in {(type(owner), name) for owner, name in attributes}:
            default = next((vars(it)[name] for it in kind.__mro__ if name in vars(it)), _ABSENT)
            default = default.default if isinstance(default, _Heard) else default
            if kind.__flags__ & _ON_THE_HEAP and not hasattr(default, "__get__"):
                heard = _Heard(name, default, listener)
                patches.enter_context(patch.object(kind, name, heard, create=True))
        yield


_ON_THE_HEAP = 1 << 9  # and so not built in


class _Heard:
    def __init__(self, name: str, default: object, listener: Listener) -> None:
        self._name, self.default, self._listener = name, default, listener

    def __get__(self, owner: object, kind: type) -> Any:
        value = self.default
        if owner is not None:
            if (frame := sys._getframe(1)).f_globals.get("__name__") not in _BOOKKEEPERS:
                self._listener(owner, self._name, frame)
            value = vars(owner).get(self._name, value)
        if value is _ABSENT:  # a module then looks among its buffers
            raise AttributeError(f"{kind.__name__!r} object has no attribute {self._name!r}")
        return value

    def __set__(self, owner: object, value: object) -> None:
        self._listener(owner, self._name, None)
        vars(owner)[self._name] = value

    def __delete__(self, owner: object) -> None:
        if vars(owner).pop(self._name, _ABSENT) is _ABSENT:
            raise AttributeError(self._name)
