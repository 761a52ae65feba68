"""Run trial processes under a deadline, and leave none behind."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psutil

PROBES = (sys.executable, "-m", f"{__package__}.probes")
_GRACE_FOR_SLOW_MACHINES = 240


@dataclass(frozen=True)
class Outcome:
    problem: str | None
    answer: str = ""  # what it printed after "answer: "
    hung: bool = False


def run_together(
    commands: Sequence[Sequence[str]], seconds: float, environment: Mapping[str, str] | None = None
) -> Outcome:
    """All must succeed. The first failure ends the rest."""
    deadline = time.monotonic() + seconds
    variables = {**os.environ, "PYTHONIOENCODING": "utf-8", **(environment or {})}
    with ExitStack() as stack:
        children = {}
        for command in commands:
            # A pipe would block when full, and stay open while any grandchild lives.
            log = stack.enter_context(tempfile.TemporaryFile())
            child = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            stack.callback(_end, child)
            children[child] = log
        while True:
            codes = [child.poll() for child in children]
            if any(codes) or None not in codes:
                break
            if (late := time.monotonic() - deadline) > 0:
                slow = late < _GRACE_FOR_SLOW_MACHINES and _computing(children)
                if not slow and codes == [child.poll() for child in children]:
                    return Outcome(f"no answer in {seconds + late:.0f} s", hung=True)
            time.sleep(0.05)
        outputs = []
        for child, log in children.items():
            if child.returncode or not any(codes):
                log.seek(0)
                outputs.append(log.read().decode(errors="replace").strip())

    lines = [line for output in outputs for line in output.splitlines()]
    if any(line.startswith("Timeout (") for line in lines):  # from the child's own faulthandler
        return Outcome("it hung", hung=True)
    answers = [line.removeprefix("answer: ") for line in lines if line.startswith("answer: ")]
    if not any(codes):
        return Outcome(None, answers[0] if answers else "")
    return Outcome((answers or lines[-1:] or [f"exit status {next(filter(None, codes))}"])[0])


def _computing(children: "Iterable[subprocess.Popen[bytes]]") -> bool:
    """Still importing torch, most likely, which is slow but not stuck."""

    def sample() -> tuple[float, int]:
        seconds, memory = 0.0, 0  # Wine reports only the memory
        for child in children:
            seconds += usage(child.pid)[0]
            with suppress(psutil.Error):
                memory += sum(each.memory_info().rss for each in _family(child.pid))
        return seconds, memory

    before = sample()
    time.sleep(4)
    after = sample()
    return abs(after[0] - before[0]) > 0.1 or after[1] > before[1]


def _end(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        for process in _family(child.pid):
            with suppress(psutil.Error):
                process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process stuck in a driver can't be killed
            child.wait(2)


def usage(pid: int) -> tuple[float, float]:
    """CPU seconds, and bytes read or written, of a process and its descendants."""
    seconds = moved = 0.0
    with suppress(psutil.Error):
        for process in _family(pid):
            seconds += sum(process.cpu_times()[:4])
            if counters := getattr(process, "io_counters", None):  # macOS has none
                io = counters()
                moved += getattr(io, "read_chars", io.read_bytes)
                moved += getattr(io, "write_chars", io.write_bytes)
    return seconds, moved


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []
