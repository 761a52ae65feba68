"""The process that trains, and everything that it starts."""

import codecs
import os
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO, TextIO

import psutil

from ..planning.plan import PLAN_VARIABLE
from ..project import PACKAGE
from .link import LINK_VARIABLE, Message

# glibc returns freed tensors to the kernel and faults them in again at every step. These keep
# them, and mean nothing elsewhere.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


class Job:
    def __init__(self, token: str, inbox: "queue.Queue[Message]", cpu_only: bool) -> None:
        self._token = token
        self._inbox = inbox
        environment = _ALLOCATOR | dict(os.environ)
        environment |= {LINK_VARIABLE: token, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        environment.setdefault("PYTHONFAULTHANDLER", "1")  # a crash shows where it happened
        # Makes torch.cuda.is_available() ask NVML, after which a fork is safe.
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        if cpu_only:
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        environment.pop(PLAN_VARIABLE, None)
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{PACKAGE}.train"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
        )
        self._relays = [
            threading.Thread(target=self._relay, args=pair, daemon=True)
            for pair in ((self._process.stdout, sys.stdout), (self._process.stderr, sys.stderr))
        ]
        for thread in (*self._relays, threading.Thread(target=self._wait, daemon=True)):
            thread.start()

    def _relay(self, pipe: IO[bytes], stream: TextIO) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        with pipe:
            while chunk := pipe.read(2**16):
                if text := decoder.decode(chunk).replace("\r\n", "\n"):
                    self._inbox.put(Message("output", (text, stream)))

    def _wait(self) -> None:
        self._inbox.put(Message("exited", (self._process.wait(),)))

    def kill(self) -> None:
        """End every process of the run. Orphans too are known by the token that they inherited."""
        self._process.kill()
        while doomed := [p for p in psutil.process_iter() if self._owns(p)]:
            for process in doomed:
                with suppress(psutil.Error):
                    process.kill()
            if psutil.wait_procs(doomed, timeout=2)[1]:
                break
        for relay in self._relays:
            relay.join(timeout=2)

    def _owns(self, process: psutil.Process) -> bool:
        try:
            # These two remove what killed processes leave in shared memory, then end themselves.
            sweepers = ("multiprocessing.resource_tracker", "torch_shm_manager")
            return process.environ().get(LINK_VARIABLE) == self._token and not any(
                name in word for name in sweepers for word in process.cmdline()
            )
        except (psutil.Error, OSError):
            return False
