"""Share one audit hook, because Python calls each hook for every event, even for each `id`."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

Listener = Callable[[str, tuple[Any, ...]], None]
_listeners: dict[str, list[Listener]] = {}


def hear(events: Iterable[str], listener: Listener) -> None:
    """It lasts as long as the process."""
    if not _listeners:
        sys.addaudithook(_announce)
    for event in events:
        _listeners.setdefault(event, []).append(listener)


def _announce(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _listeners:
        for listener in _listeners[event]:
            listener(event, arguments)
