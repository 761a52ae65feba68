"""SLURM's own commands, and the record of this project's jobs."""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...common.errors import Refusal
from ...common.project import PACKAGE
from ...common.storage.atomic_write import write_text

_RECORDS = Path("runs/.jobs")
_OVER = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL"}
_OVER |= {"DEADLINE", "PREEMPTED"}
# A run ends with 143 once it has saved before the time limit. SLURM itself requeues a job that it
# has pre-empted, and scancel ends this script before it comes that far.
_SCRIPT = """#!/bin/bash
# The name that SLURM has for this node, rank 0's, need not be one that the others can look up.
if [[ $SLURM_NNODES -gt 1 && $(scontrol show node "$SLURMD_NODENAME") =~ NodeAddr=([^ ]+) ]]; then
    export MASTER_ADDR=${MASTER_ADDR:-${BASH_REMATCH[1]}}
fi
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" COMMAND
status=$?
if [ "$status" -eq 143 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
"""


@dataclass(frozen=True)
class Job:
    number: str
    folder: Path  # of its run
    state: str = "queued"  # or running
    reason: str = ""  # SLURM's, for which it is queued


def _call(*words: str, script: str = "", variables: Mapping[str, str] | None = None) -> str:
    # Within another job, these would describe that one.
    own = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_") or k == "SLURM_CONF"}
    own |= variables or {}
    try:
        done = subprocess.run(
            words, input=script, env=own, capture_output=True, text=True, timeout=120
        )
    except FileNotFoundError:
        raise Refusal(f"there is no {words[0]} here.", "a login node of a SLURM cluster") from None
    except subprocess.TimeoutExpired:
        raise Refusal(f"{words[0]} has not answered for two minutes.") from None
    if done.returncode:
        raise Refusal(" ".join(done.stderr.split()) or f"{words[0]} has failed.")
    return done.stdout


def send(
    words: Sequence[str],
    options: Sequence[str],
    folder: Path,
    log: Path,
    variables: Mapping[str, str],
) -> Job:
    """Queue this project's command with these words. `options` are the resources, for sbatch."""
    script = _SCRIPT.replace("COMMAND", shlex.join([sys.executable, "-m", PACKAGE, *words]))
    for place in (log.parent, _RECORDS):
        place.mkdir(parents=True, exist_ok=True)
    own = ["--parsable", "--requeue", "--export=ALL", "--open-mode=append", f"--chdir={Path.cwd()}"]
    own += [f"--output={str(log).replace('%', '%%')}", f"--job-name={folder.name}"]
    own.append(f"--comment={_mark(folder)}")
    # Before the job, since a command that is killed in between must find it again.
    write_text(_RECORDS / f"{_mark(folder)}.json", json.dumps(str(folder)))
    answer = _call("sbatch", *own, *options, script=script, variables=variables)
    return Job(answer.strip().partition(";")[0], folder)


def _mark(folder: Path) -> str:
    return f"{PACKAGE}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}"


def active() -> dict[Path, Job]:
    """Return the queued and the running jobs of this project, by their runs' folders."""
    if not any(_RECORDS.glob("*.json")):
        return {}
    listed = _call("squeue", "--me", "--noheader", "--states=all", "--format=%i|%T|%r|%k")
    found = {}
    for number, state, reason, mark in re.findall(r"^(\d+)\|(\w+)\|(.*)\|([\w-]+)$", listed, re.M):
        if state not in _OVER and mark.startswith(f"{PACKAGE}-"):
            with suppress(OSError, ValueError):  # it is another project's
                folder = Path(json.loads((_RECORDS / f"{mark}.json").read_bytes()))
                is_queued = state == "PENDING" or state.startswith("REQUEUE")
                why = reason if is_queued and reason != "None" else ""
                found[folder] = Job(number, folder, "queued" if is_queued else "running", why)
    return found


def cancel(jobs: Sequence[Job]) -> None:
    _call("scancel", *(it.number for it in jobs))
