"""The job: the process that the supervisor starts, and everything that this starts in turn."""

import codecs
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, TextIO

from ..common import early_ranks
from ..common.config.config import Config
from ..common.planning.cluster import RANK_VARIABLES, Cluster
from ..common.planning.limits import usable_cpus
from ..common.planning.plan import PLAN_VARIABLE, SELF_LAUNCHING
from ..common.project import RUNTIME
from ..common.protocol.channel import CHANNEL_VARIABLE
from .allocator import ALLOCATOR
from .forked_job import ForkedJob
from .reaper import kill_marked


@dataclass(frozen=True)
class Printed:
    text: str
    stream: TextIO


@dataclass(frozen=True)
class Exited:
    status: int


def _new_process(module: str, environment: Mapping[str, str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-m", module],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # deaf to Ctrl-C
    )


def _ranks_to_start(config: Config) -> int:
    """Return how many ranks Lightning will start as programs, if that is known before the plan."""
    strategy, devices = config.trainer.get("strategy", "auto"), config.trainer.get("devices")
    if sys.platform == "win32" or not isinstance(strategy, str):  # the former can't pass a pipe on
        return 1
    count = len(devices) if isinstance(devices, list) else devices
    as_programs = not strategy.lower().startswith(SELF_LAUNCHING)
    return count if as_programs and isinstance(count, int) else 1


class Job:
    def __init__(
        self,
        token: str,
        deliver: Callable[[Printed | Exited], None],
        cluster: Cluster | None,
        config: Config,
        forked: bool,
    ) -> None:
        self._token = token
        self._deliver = deliver
        environment = ALLOCATOR | dict(os.environ) | {CHANNEL_VARIABLE: token}
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
        environment.setdefault("PYTHONFAULTHANDLER", "1")  # a crash shows where it happened
        environment.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # older versions record nothing
        # Makes torch.cuda.is_available() ask NVML, after which a fork is safe.
        environment["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        if config.trainer.get("accelerator") == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        if config.wandb.mode != "auto":  # for a script's own W&B run
            environment["WANDB_MODE"] = config.wandb.mode
        elif environment.get("WANDB_MODE") == "auto":  # which wandb rejects
            del environment["WANDB_MODE"]
        environment.pop(PLAN_VARIABLE, None)
        if cluster and cluster.starts_ranks:
            environment["RANK"] = str(cluster.rank)
        else:
            for name in (*RANK_VARIABLES, "TORCHELASTIC_USE_AGENT_STORE"):
                environment.pop(name, None)
            environment |= early_ranks.asking_for(_ranks_to_start(config), usable_cpus())
        self._process = (ForkedJob if forked else _new_process)(
            f"{RUNTIME}.entries.job", environment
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
                    self._deliver(Printed(text, stream))

    def _wait(self) -> None:
        self._deliver(Exited(self._process.wait()))

    def kill(self) -> None:
        self._process.kill()
        kill_marked(CHANNEL_VARIABLE, self._token, os.getpid())
        for relay in self._relays:
            relay.join(timeout=1)
