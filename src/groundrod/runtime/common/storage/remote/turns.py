"""Whose turn it is to write a remote run. Each launch takes the next number, in a file of its own.

A launch keeps rewriting its file, so that others can tell that it lives without trusting a clock.
One that was only cut off finds a higher number before its next write, and gives up.
"""

import os
import secrets
import socket
import sys
import time
from contextlib import suppress

import psutil
from pydantic import BaseModel

from ...errors import Refusal
from ...processes import is_alive
from .store import Store

FOLDER = ".launches"
SECONDS_BETWEEN_BEATS, SECONDS_TO_WATCH = 4.0, 20.0


class Launch(BaseModel):
    token: str = ""
    writer: str | None = None  # the token of the latest launch that has written the run
    host: str = ""
    machine: str = ""  # on which its pid means something
    pid: int = 0
    beat: int = 0
    ended: bool = False

    def is_over(self) -> bool:
        return self.ended or (self.machine == _machine() and not is_alive(self.pid))


class TakenOver(Refusal):
    pass


def _machine() -> str:
    pids = os.stat("/proc/self/ns/pid").st_ino if sys.platform == "linux" else 0  # noqa: PTH116
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {pids}"


def _name(number: int) -> str:
    return f"{FOLDER}/{number:06}.json"


def latest(store: Store) -> tuple[int, Launch]:
    names = (it.removeprefix(f"{FOLDER}/").removesuffix(".json") for it in store.files(FOLDER))
    numbers = sorted((int(it) for it in names if it.isdecimal()), reverse=True)
    for number in numbers:
        with suppress(ValueError):  # a kill has cut it short, so the one before it stands
            return numbers[0], Launch.model_validate_json(store.read(_name(number)))
    return max(numbers, default=0), Launch(ended=True)


class Turn:
    def __init__(self, store: Store) -> None:
        """Wait until the launch before is known to be over, or refuse."""
        self._store, (number, before) = store, latest(store)
        deadline = time.monotonic() + (0 if before.is_over() else SECONDS_TO_WATCH)
        if not before.is_over():
            print(f"Waiting to see whether {before.host} still writes {store.url}.", flush=True)
        while time.monotonic() < deadline and not before.ended:
            time.sleep(min(1, SECONDS_TO_WATCH))
            if (now := latest(store)) != (number, before) and not now[1].ended:
                raise Refusal(f"{store.url} is still running on {now[1].host}.", "stopping it")
            number, before = now
        own = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid()}
        self._number = number + 1
        self.launch = Launch(token=secrets.token_hex(8), writer=before.writer, **own)  # type: ignore[arg-type]
        with suppress(FileExistsError):
            store.create(_name(self._number), self.launch.model_dump_json().encode())
        if latest(store) != (self._number, self.launch):
            raise Refusal(f"another launch has just taken {store.url}.")

    def confirm(self) -> None:
        if any(it > _name(self._number) for it in self._store.files(FOLDER)):
            raise TakenOver(
                f"another launch has taken over {self._store.url}, while this one was cut off.",
                "leaving the run to that one",
            )

    def beat(self) -> None:
        self.launch.beat += 1
        self._store.write(_name(self._number), self.launch.model_dump_json().encode())
