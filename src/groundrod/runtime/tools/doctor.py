"""Try each mechanism for real, all at once and under a deadline."""

import json
import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..common.planning.facts import GB, Facts, this_system
from ..common.planning.gpu_builds import unusable_gpu
from ..common.planning.limits import usable_cpus
from ..common.planning.request import Request
from ..common.planning.rules import make_plan
from ..common.project import PACKAGE, python_module
from ..entries.probes.gpu_link import EXPLANATION, try_link
from ..entries.probes.probe_result import ProbeResult
from ..entries.probes.probe_runner import PROBES, run_together
from ..entries.probes.same_run import compare_runs
from ..supervisor.provenance import versions

# Windows imports torch several times more slowly, and a spawned child imports it again.
SECONDS = 150 if this_system() == "windows" else 50
_REINSTALL = "install the project again into a fresh environment: delete .venv, then make install"
_FIXES = {
    "torch": _REINSTALL,
    "libraries": _REINSTALL,
    "cpu": _REINSTALL,
    "spawn": "check process limits (ulimit -u) and antivirus rules, or use trainer.strategy=single",
    "fork": "use trainer.strategy=ddp, or hogwild.start_method=spawn",
    "shared memory": "enlarge /dev/shm (Docker: --shm-size=2g) or Windows's paging file",
    "loader workers": "enlarge /dev/shm or the paging file, or use data.num_workers=0",
    "two ranks": "let Python connect to 127.0.0.1 (firewall, VPN), or use trainer.strategy=single",
    "gpu link": f"train falls back to a slower link by itself. {EXPLANATION}",
    "gpus agree": "one GPU at a time (CUDA_VISIBLE_DEVICES), and a bug report with this output",
    "wandb": "run `wandb login` and check the network; until then, runs are logged offline",
}
_GPU_FIX = "update the GPU's driver and free its memory, or use trainer.accelerator=cpu"


@dataclass(frozen=True)
class Check:
    name: str
    status: str  # ok, failed or skipped
    detail: str
    fix: str | None = None

    @property
    def blocks_training(self) -> bool:
        optional = self.name.startswith(("fork", "wandb", "gpu", "cuda", "mps"))
        return self.status == "failed" and not optional


@dataclass(frozen=True)
class Diagnosis:
    facts: dict[str, Any]
    checks: list[Check]

    @property
    def ok(self) -> bool:
        return not any(check.blocks_training for check in self.checks)

    def to_json(self) -> str:
        return json.dumps({"ok": self.ok, **asdict(self)}, indent=2)

    def describe(self) -> str:
        facts = dict(self.facts)
        for name in ("memory", "shared_memory"):
            if facts.get(name) is not None:
                facts[name] = f"{facts[name] / GB:.2f} GB free"
        lines = [f"{name}: {value}" for name, value in facts.items() if value not in (None, [])]
        lines.append("")
        for check in self.checks:
            lines.append(f"{check.status:<8}{check.name:<16}{check.detail}")
            lines += [f"{'':<8}try: {check.fix}"] if check.fix else []
        return "\n".join([*lines, "", "Training can work." if self.ok else "Training can't work."])


def diagnose(seconds: float = SECONDS, probes: Sequence[str] = PROBES) -> Diagnosis:
    deadline = time.monotonic() + seconds
    pending: dict[str, Future[ProbeResult]] = {}
    extra: list[Check] = []
    with ThreadPoolExecutor(max_workers=32) as pool:

        def begin(name: str, attempt: Callable[..., ProbeResult], *arguments: Any) -> None:
            pending[name] = pool.submit(attempt, *arguments)

        def probe(*words: str) -> ProbeResult:
            return run_together([[*probes, *words]], deadline - time.monotonic())

        def link(backend: str, devices: list[str], environment: dict[str, str]) -> ProbeResult:
            left = deadline - time.monotonic()
            return try_link(backend, devices, environment, left, probes, deadline=left)

        # What a CPU run would use needs no torch to plan, so those probes start at once.
        facts = Facts(this_system(), usable_cpus())
        on_cpu = make_plan(facts, Request(strategy="ddp", devices=2))
        method = on_cpu.worker_start_method
        begin("torch", probe, "facts")
        begin("libraries", probe, "libraries")
        begin("spawn", probe, "start", "spawn")
        if method == "fork":
            begin("fork", probe, "start", "fork")
        else:
            extra.append(Check("fork", "skipped", f"never used on {facts.os}"))
        begin("shared memory", probe, "shared_memory", method)
        begin("loader workers", probe, "workers", method)
        begin("two ranks", link, "gloo", ["cpu", "cpu"], on_cpu.environment)
        begin("cpu", probe, "compute", "cpu")
        begin("wandb", probe, "wandb")

        if (found := pending["torch"].result()).ok:
            facts = Facts(**json.loads(found.detail) | {"cluster": None})
            del pending["torch"]
        gpus = [f"cuda:{index}" for index in facts.usable_gpus]
        for gpu in ["mps"] if gpus and facts.os == "macos" else gpus:
            begin(gpu, probe, "compute", gpu)
        if len(gpus) > 1:
            on_gpus = make_plan(facts, Request(devices=len(gpus)))
            # With a run's own limits, since NCCL's start alone may outlast the deadline.
            with_limits = partial(try_link, probes=probes)
            begin("gpu link", with_limits, on_gpus.backend, gpus, on_gpus.environment)
            begin("gpus agree", compare_runs, "cuda", len(gpus))
        if facts.unusable_gpu:
            request = Request(python=tuple(python_module(PACKAGE)[:1]))
            extra.append(
                Check("gpu", "failed", "unusable", _shareable(unusable_gpu(facts, request)))
            )

    checks = [_check(name, future.result()) for name, future in pending.items()]
    known = asdict(facts) if "torch" not in pending else {"os": facts.os, "cpus": facts.cpus}
    return Diagnosis(known | versions(), checks + extra)


def _check(name: str, result: ProbeResult) -> Check:
    if result.ok:
        return Check(name, "ok", _shareable(result.detail))
    return Check(name, "failed", _shareable(result.detail), _FIXES.get(name, _GPU_FIX))


def _shareable(text: str) -> str:
    """Hide keys, passwords in URLs and the home folder, for a public bug report."""
    if key := os.environ.get("WANDB_API_KEY"):
        text = text.replace(key, "[hidden]")
    text = re.sub(r"(?<=://)[^/\s]*@|[\w-]{40,}", "[hidden]", text)
    return text.replace(str(Path.home()), "~") if Path.home().name else text
