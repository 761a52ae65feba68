"""Find the batch and the operation from which a NaN or an infinity has come."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from traceback import extract_tb
from types import TracebackType
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import Subset

from ...adapter.compat import loop_events
from ...adapter.compat.fetched_rows import fetched_rows, note_rows
from ...adapter.compat.operations import Operation, Origins, is_finite
from ...adapter.safeguards.alarm import Alarm
from ...adapter.safeguards.finite import FiniteCheck
from ...common.errors import Refusal
from ...common.user_code import defined_at, users_line

_OPENINGS = ("The first operation that was not finite is", "The first NaN came from")
_DEEPEST = 4  # of a batch's containers


class NonFinite(Refusal):
    trace: TracebackType | None = None  # the stack of the first such operation


@dataclass(frozen=True)
class _Batch:
    epoch: int
    number: int
    values: Any
    rows: list[tuple[Any, Any]]  # each loader's dataset and indices


def is_near(trainer: Trainer, step: int, steps_before: int = 0) -> bool:
    """Under manual optimization, each optimizer may take a step in one batch."""
    at_once = 1 if trainer.lightning_module.automatic_optimization else len(trainer.optimizers)
    return trainer.global_step + max(at_once, 1) * (1 + steps_before) > step


class NonFiniteWatch(Callback, loop_events.LoopListener):
    """Checks each step's losses and weights, and each operation of the last two steps.

    Two, because a loss is often the first sign of what the step before has done to the weights.
    Unless it is `strict`, the run has gone on after a bad loss.
    """

    def __init__(self, step: int, strict: bool, folder: Path) -> None:
        self._last, self._strict, self._folder = step, strict, folder
        self._weights, self._origins = FiniteCheck(Alarm("off")), Origins()
        self._batches: list[_Batch] = []  # of the step under way
        self._step, self._tracing, self._is_traced = -1, ExitStack(), False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)
        note_rows()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weights.start(pl_module)
        if name := self._weights.bad_weight(pl_module):
            done = trainer.global_step
            fix = f"--step {done - 1}" if done else None
            raise Refusal(f"{name} holds NaN before step {done} begins.", fix)

    def after_fetch(self, number: int | None) -> None:
        self._number = number or 0  # as one process counts, which `batch_idx` may not

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._step != trainer.global_step:
            self._step, self._batches = trainer.global_step, []
        self._is_traced = is_near(trainer, self._last, steps_before=1)
        with suppress(Exception):  # the step may change it in place
            batch = copy.deepcopy(batch) if self._is_traced else batch
        rows = fetched_rows(trainer)
        self._batches.append(_Batch(trainer.current_epoch, self._number, batch, rows))
        if self._is_traced:
            self._origins.label = self._batches[-1]
            torch.compiler.set_stance("force_eager")
            self._tracing.enter_context(self._origins)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        scaled = getattr(trainer.precision_plugin, "scaler", None) is not None
        counts = (self._strict and not scaled) or is_near(trainer, self._last)
        if counts and not is_finite(loss):
            self._tracing.close()
            what = f"the loss became {float(loss.detach().sum())}"
            self._raise(what, trainer.global_step, loss, self._batches[-1:])

    def after_batch(self) -> None:
        self._tracing.close()
        module, done = self._trainer.lightning_module, self._trainer.global_step
        if done != self._step and (name := self._weights.bad_weight(module)):
            weight = module.get_parameter(name)
            self._raise(f"{name} became NaN or infinite", done - 1, weight, self._batches)

    def _raise(self, what: str, step: int, tensor: Tensor, batches: list[_Batch]) -> None:
        lines, operations = [f"{what} at step {step}."], self._origins.of(tensor)
        for opening, it in zip(_OPENINGS, operations, strict=False):
            lines.append(f"{opening} {self._describe(it)}.")
        if operations and operations[0].stage != "the optimizer's step":
            batches = [operations[0].label]
        lines += [line for batch in batches for line in self._describe_batch(batch)]
        fix = None if self._is_traced else f"--step {step}, which also names the operation"
        error = NonFinite("\n  ".join(lines), fix)
        error.trace = operations[0].trace if operations else None
        raise error

    def _describe(self, operation: Operation) -> str:
        place = users_line(extract_tb(operation.trace))
        if not place and operation.stage == "the optimizer's step":
            place = defined_at(self._trainer.lightning_module.configure_optimizers)
        text = f"{operation.name}, which gave {operation.value} in {operation.stage}"
        return f"{text}, from {place}" if place else text

    def _describe_batch(self, batch: _Batch) -> Iterator[str]:
        yield f"That was batch {batch.number} of epoch {batch.epoch}."
        for dataset, rows in batch.rows:
            yield f"Its rows are {rows} of the {type(dataset).__name__}."
            while isinstance(dataset, Subset) and isinstance(rows, list):
                rows = [int(dataset.indices[it]) for it in rows]
                dataset = dataset.dataset
                yield f"Those are {rows} of the {type(dataset).__name__} below it."
        rows = batch.rows[0][1] if len(batch.rows) == 1 else None
        for name, tensor in _tensors("batch", batch.values):
            if not is_finite(tensor):
                where = _bad_rows(tensor, rows)
                yield f"The batch itself is not finite: {name} holds NaN or infinity{where}."
        path = self._folder / f"epoch-{batch.epoch}-batch-{batch.number}.pt"
        try:
            torch.save(move_data_to_device(batch.values, "cpu"), path)
            yield f"The batch is saved in {path}"
        except Exception as error:  # whatever pickle or the disk raises
            path.unlink(missing_ok=True)
            yield f"The batch can't be saved: {error}"


def _bad_rows(tensor: Tensor, rows: Any) -> str:
    if not isinstance(rows, list) or tensor.is_sparse or tensor.shape[:1] != (len(rows),):
        return ""
    return f", in rows {[row for row, it in zip(rows, tensor, strict=True) if not is_finite(it)]}"


def _tensors(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
        return
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        parts = {f"{name}[{key!r}]": it for key, it in items}
    else:
        parts = {f"{name}.{key}": it for key, it in getattr(value, "__dict__", {}).items()}
    for path, part in parts.items() if depth < _DEEPEST else ():
        yield from _tensors(path, part, depth + 1)
