"""The real supervisor and ranks, forked from this process, which spares them the imports."""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from functools import cache
from multiprocessing import connection
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from lightning.fabric.utilities import registry
from lightning_utilities.core.imports import RequirementCache

from groundrod import cli
from groundrod.runtime.adapter.checkpointing import shards
from groundrod.runtime.common import early_ranks
from groundrod.runtime.common.config import secret_scan, trainer_keys
from groundrod.runtime.common.protocol import channel
from groundrod.runtime.supervisor import job, reaper
from groundrod.runtime.supervisor.forked_job import ForkedJob
from groundrod.runtime.supervisor.git_state import Repository
from groundrod.runtime.supervisor.supervisor import prepare_for_forks

from forking import BASELINES, fork
from harness import DEADLINE, TESTS, Run

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")

# Do once what each of hundreds of runs would do anew.
for module in (
    "groundrod.runtime.entries.run",
    "multiprocessing.popen_fork",
    "multiprocessing.synchronize",
    "torch._dynamo",
    "torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook",
    "torch.utils.serialization",
):
    with contextlib.suppress(ImportError):  # not every version or build has each
        importlib.import_module(module)
prepare_for_forks()
platform.processor()
entry_points = cache(registry.entry_points)  # which reads a file of every installed package
entry_points(group="lightning.pytorch.callbacks_factory")
entry_points(group="torch.distributed.backends")
for module in (
    "lightning.fabric.accelerators.xla",
    "lightning.pytorch.loggers.wandb",
    "torchmetrics.metric",
):
    for value in vars(importlib.import_module(module)).values():
        if isinstance(value, RequirementCache):
            bool(value)
trainer_keys._trainers_arguments()
# With each seed, torch formats the whole stack, pytest's too, for a GPU that may come up later.
for name in ("cuda", "mtia", "xpu"):
    getattr(torch, name).traceback = SimpleNamespace(format_stack=list)


@cache
def primed_secret_scan():
    """Every run searches this checkout's uncommitted files for secrets."""
    with patch.object(secret_scan, "secrets_in_file", cache(secret_scan.secrets_in_file)) as scan:
        if checkout := Repository.around(TESTS):
            checkout.patch("HEAD", known=())
    return scan


class GroupedJob(ForkedJob):
    """With no reaper, a process group finds the forks that a dead job leaves behind."""

    def __init__(self, module, environment):
        super().__init__(module, environment)
        os.setpgid(self.pid, self.pid)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


def listener_that_forks_close(*arguments, **options):
    """Or a job would wait at its own door for a dead supervisor."""
    listener = connection.Listener(*arguments, **options)
    os.register_at_fork(after_in_child=listener._listener._socket.close)
    return listener


def command(*arguments, expect=0, **options):
    code, output = run_command(*arguments, **options)
    assert code == expect, output
    return Run(output)


def train(*arguments, expect=0):
    """Do what `harness.train` does. Only the ranks that must be new programs import anything."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)])
    variables = {"WANDB_MODE": "auto", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    with patch.dict(os.environ, variables):
        return command("train", *arguments, expect=expect, deadline=DEADLINE)


def baseline(folder, *arguments):
    """Train into `folder`, or copy the run that a test of this session made of the same words.

    It is only for a run to compare with, whose code no test writes or patches.
    """
    texts = [Path(it).read_text() if it.endswith(".yaml") else it for it in arguments]
    kept = Path(os.environ[BASELINES], hashlib.sha256(repr([folder, texts]).encode()).hexdigest())
    if kept.exists():
        shutil.copytree(kept, folder, symlinks=True)
        return
    command("train", *arguments, f"run.dir={folder}")
    copy = shutil.copytree(folder, kept.with_suffix(f".{os.getpid()}"), symlinks=True)
    with contextlib.suppress(OSError):  # another worker was quicker
        copy.rename(kept)


def launch(arguments, output, fault=None):
    """Start a command that prints to the descriptor `output`, and return its pid."""
    scan = primed_secret_scan()

    def main():
        os.environ.update(OMP_NUM_THREADS="1", SUPERVISOR=str(os.getpid()), FAULT=fault or "")
        os.environ.setdefault("WANDB_MODE", "disabled")
        patch.object(job, "_new_process", GroupedJob).start()
        patch.object(early_ranks, "asking_for", lambda ranks, cpus: {}).start()
        patch.object(channel, "Listener", listener_that_forks_close).start()
        patch.object(reaper, "watching", lambda name: contextlib.nullcontext({})).start()
        patch.object(registry, "entry_points", entry_points).start()
        patch.object(importlib.metadata, "entry_points", entry_points).start()
        patch.object(secret_scan, "secrets_in_file", scan).start()
        return cli.main([str(word) for word in arguments])

    return fork(main, output, output)


def wait(pid, deadline=60):
    with os.fdopen(os.pidfd_open(pid)) as ended:
        if not connection.wait([ended], deadline):
            os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def run_command(*arguments, fault=None, deadline=60):
    with tempfile.TemporaryFile() as log:
        code = wait(launch(arguments, log.fileno(), fault), deadline)
        log.seek(0)
        return code, log.read().decode()


def show_lightnings_log(monkeypatch):
    """Its handlers hold the stream that pytest had as they were imported."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        for handler in logging.getLogger(name).handlers:
            if type(handler) is logging.StreamHandler:
                monkeypatch.setattr(handler, "stream", sys.__stderr__)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text(encoding="utf-8"))


def checkpoint(folder, name="last"):
    path = Path(folder, "checkpoints", f"{name}.ckpt")
    return shards.whole(shards.located(torch.load(path, "cpu", weights_only=True), path))


def contents(folder):
    """A link is held as a link: W&B's leads to a log in its cache, one for each second."""
    return {
        path: path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def offline_records(folder):
    (path,) = folder.glob("*.wandb")
    reader = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", path]
    records, offline = {}, os.environ | {"WANDB_MODE": "offline"}
    for line in subprocess.check_output(reader, timeout=60, env=offline).splitlines():
        record = json.loads(line)
        records.setdefault(record["type"], []).append(record[record["type"]])
    return records
