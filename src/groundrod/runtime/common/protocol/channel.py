"""The authenticated local connection that carries messages to the supervisor.

A process that loses its supervisor ends itself.
"""

import json
import os
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

from ..project import PACKAGE
from .messages import Answer, Notice, Question

CHANNEL_VARIABLE = f"{PACKAGE.upper()}_CHANNEL"  # how a run's processes reach its supervisor


@dataclass(frozen=True)
class Delivery:
    """A message as it arrives, with the way back to its sender."""

    message: Notice | Question[Any]
    _connection: "Connection[Any, Any]"

    def answer(self, question: Question[Answer], answer: Answer) -> None:
        """Send the answer. `question` is the message, and lets mypy check the answer's type."""
        assert question is self.message
        with suppress(OSError):  # the sender has died meanwhile
            self._connection.send(answer)


class Server:
    """The supervisor's end. It calls `deliver` from a thread for each sending process."""

    def __init__(self, deliver: Callable[[Delivery], None]) -> None:
        self._deliver = deliver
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

    def _read(self, connection: "Connection[Any, Any]") -> None:
        with suppress(EOFError, OSError):
            while True:
                self._deliver(Delivery(connection.recv(), connection))


class _Client:
    def __init__(self) -> None:
        address, key = json.loads(os.environ[CHANNEL_VARIABLE])
        address = address if isinstance(address, str) else tuple(address)
        self.connection = Client(address, authkey=key.encode())
        self.lock = threading.Lock()


@cache
def _client(pid: int) -> _Client:  # by pid, because a forked rank needs a connection of its own
    return _Client()


_answering_here: list[Callable[[Any], Any]] = []  # at most one


def answer_here(answer: Callable[[Any], Any]) -> None:
    """Do without a supervisor: `answer` gets each message, in the thread that sends it."""
    _answering_here[:] = [answer]


def is_answered_here() -> bool:
    return bool(_answering_here)


def _send(message: Notice | Question[Any]) -> Any:
    if _answering_here:
        return _answering_here[0](message)
    try:
        client = _client(os.getpid())
        with client.lock:
            client.connection.send(message)
            return client.connection.recv() if isinstance(message, Question) else None
    except (EOFError, OSError):
        os._exit(1)


def tell(notice: Notice) -> None:
    _send(notice)


def ask(question: Question[Answer]) -> Answer:
    """Wait for the answer. By then the supervisor has handled all earlier messages too."""
    answer: Answer = _send(question)
    return answer
