"""Messages between the supervisor and the processes of its run.

A message is a name and its arguments. A process that loses its supervisor ends itself.
"""

import json
import os
import queue
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any

from ..project import LINK_VARIABLE


@dataclass(frozen=True)
class Opened:
    """The supervisor's answer to "open"."""

    folder: Path
    resumed: bool
    checkpoint: Path | None  # to resume from
    wandb_run: bytes | None  # pickled, so that the other ranks need not import wandb
    environment: dict[str, str]


@dataclass(frozen=True)
class Message:
    name: str
    arguments: tuple[Any, ...] = ()
    reply: Callable[[Any], None] | None = None


class Server:
    """The supervisor's end. Messages from all processes arrive in one queue."""

    def __init__(self, inbox: "queue.Queue[Message]") -> None:
        self._inbox = inbox
        key = secrets.token_hex(16)
        try:
            self._listener = Listener(authkey=key.encode(), backlog=64)
        except OSError:  # the temporary folder's path is too long for a socket
            self._listener = Listener(("127.0.0.1", 0), authkey=key.encode(), backlog=64)
        self.token = json.dumps([self._listener.address, key])
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            with suppress(AuthenticationError, EOFError, ConnectionError):
                connection = self._listener.accept()
                threading.Thread(target=self._read, args=(connection,), daemon=True).start()

    def _read(self, connection: Any) -> None:
        with suppress(EOFError, OSError):
            while True:
                name, arguments, wants_reply = connection.recv()
                self._inbox.put(Message(name, arguments, connection.send if wants_reply else None))


class _Line:
    def __init__(self) -> None:
        address, key = json.loads(os.environ[LINK_VARIABLE])
        address = address if isinstance(address, str) else tuple(address)
        self.connection = Client(address, authkey=key.encode())
        self.lock = threading.Lock()


@cache
def _line(pid: int) -> _Line:  # by pid, because a forked rank needs a line of its own
    return _Line()


def _send(name: str, arguments: tuple[Any, ...], wants_reply: bool) -> Any:
    try:
        line = _line(os.getpid())
        with line.lock:
            line.connection.send((name, arguments, wants_reply))
            return line.connection.recv() if wants_reply else None
    except (EOFError, OSError):
        os._exit(1)


def tell(name: str, *arguments: Any) -> None:
    _send(name, arguments, wants_reply=False)


def ask(name: str, *arguments: Any) -> Any:
    """Returns once the supervisor has handled this message, and so all earlier ones."""
    return _send(name, arguments, wants_reply=True)
