"""The process that trains, and everything that it starts."""

import codecs
import os
import queue
import subprocess
import sys
import threading
from typing import IO, TextIO

from ..config.layers import Config
from ..planning.cluster import RANK_VARIABLES, Cluster
from ..planning.plan import PLAN_VARIABLE
from ..project import LINK_VARIABLE, PACKAGE
from .link import Message
from .reaper import kill_marked

# glibc returns freed tensors to the kernel and faults them in again at every step. These keep
# them, and mean nothing elsewhere.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


class Job:
    def __init__(
        self, token: str, inbox: "queue.Queue[Message]", config: Config, cluster: Cluster | None
    ) -> None:
        self._token = token
        self._inbox = inbox
        environment = ALLOCATOR | dict(os.environ)
        environment |= {LINK_VARIABLE: token, "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        environment.setdefault("PYTHONFAULTHANDLER", "1")  # a crash shows where it happened
        # Makes torch.cuda.is_available() ask NVML, after which a fork is safe.
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        trainer = config.values["trainer"]
        if isinstance(trainer, dict) and trainer.get("accelerator") == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        environment.pop(PLAN_VARIABLE, None)
        if cluster and cluster.launcher == "srun":
            environment["RANK"] = str(cluster.rank)
        if not (cluster and cluster.starts_ranks):
            for name in (*RANK_VARIABLES, "TORCHELASTIC_USE_AGENT_STORE"):
                environment.pop(name, None)
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{PACKAGE}.launch"],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # deaf to Ctrl-C
        )
        self.pid = self._process.pid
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
        self._process.kill()
        kill_marked(LINK_VARIABLE, self._token, os.getpid())
        for relay in self._relays:
            relay.join(timeout=1)
