"""A helper's process: compute a batch with a copy of the module, and say all that it has done."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import Precision
from torchmetrics import Metric

from ...parallel.changes import equal
from ...parallel.packing import Packed, pack, unpack
from ...parallel.random_state import get_random_state
from ..compat.detached import transferred, without_a_trainer
from ..compat.metric_states import take_share, unsynced
from ..compat.muted_effects import MutedWrites
from ..state.held import Held

Step = Callable[..., Any]  # it gets the module, the batch and the numbers


@dataclass
class Done:
    output: Any = None
    logs: list[tuple[str, Any, tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    but: str | None = None  # why it can't stand for the batch


@dataclass(frozen=True)
class MetricAt:
    path: str


@dataclass
class Job:
    module: LightningModule
    step: Step
    precision: Precision | None  # None without a Trainer, whose hooks then don't run either
    gradients: bool
    threads: int
    matmul: str


class _Worker:
    current: "_Worker"

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job, self._device, self._writes = job, device, MutedWrites()
        torch.set_num_threads(job.threads)
        torch.set_float32_matmul_precision(job.matmul)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        module = without_a_trainer(job.module.to(device), self._log)
        self._held = Held(module)
        self._paths = {id(it): MetricAt(path) for path, it in self._held.metrics.items()}
        for metric in self._held.metrics.values():
            take_share(metric)
        self._writes.begin()

    def _log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        logged = self._paths[id(value)] if isinstance(value, Metric) else value
        self._done.logs.append((name, logged, args, kwargs))

    def compute(self, batch: Any, numbers: tuple[int, ...]) -> Done:
        job, done = self._job, Done()
        self._done, drawn, computed = done, get_random_state(self._device), unsynced.computed
        context: AbstractContextManager[Any] = nullcontext()
        with torch.set_grad_enabled(job.gradients), self._writes, unsynced:
            if job.precision:
                batch, context = job.precision.convert_input(batch), job.precision.forward_context()
            batch = transferred(job.module, batch, self._device, numbers, bool(job.precision))
            with context:
                done.output = job.step(job.module, batch, *numbers)
        done.metrics = {path: take_share(it) for path, it in self._held.metrics.items()}
        if changed := self._held.changed():
            done.but = f"its batches change {changed[0].path}"
        elif self._writes.written:
            done.but = f"its batches write {self._writes.written}"
        elif not equal(drawn, get_random_state(self._device)):
            done.but = "its batches draw random numbers"
        elif unsynced.computed != computed or None in done.metrics.values():
            done.but = "a metric needs the earlier batches"
        return done


def start(job: bytes, home: torch.device, device: torch.device) -> None:
    """`home` is the device from which the job comes."""
    loaded = torch.load(io.BytesIO(job), {str(home): str(device)}, weights_only=False)
    _Worker.current = _Worker(loaded, device)


def compute(batch: Packed, numbers: tuple[int, ...]) -> Packed:
    """Only copies in the host's memory cross between the processes."""
    return pack(_Worker.current.compute(unpack(batch, torch.device("cpu")), numbers))
