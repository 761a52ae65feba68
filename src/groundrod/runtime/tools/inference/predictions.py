"""Run a module over files, or over its own predict_dataloader, and write each batch at once."""

import inspect
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities.core.apply_func import apply_to_collection

from ...adapter.checkpointing.reading import weights_only
from ...adapter.compat.loaders import predict_with_loaders_as_given
from ...adapter.compat.modules import replace_hook
from ...adapter.helpers.callback import job_for
from ...adapter.helpers.team import Devices, Team
from ...adapter.task import Task
from ...common.errors import Refusal
from .columns import Columns, Lists, columns, forwards_columns, steps_columns
from .input_files import FileBatches
from .prediction_table import PredictionTable


class Predictor(Callback):
    def __init__(self, task: Task, names: list[str] | None, table: PredictionTable) -> None:
        self._task, self._names, self._table = task, names, table
        self._has_step = is_overridden("predict_step", task.model)
        self._sources: deque[Columns] = deque()  # the Trainer reads a batch ahead
        self._counts: Counter[int] = Counter()
        self._lists: Lists = {}

    def from_loader(self, trainer: Trainer, checkpoint: Path) -> None:
        self._predict(
            trainer,
            datamodule=self._task.data,
            ckpt_path=checkpoint,
            weights_only=weights_only(checkpoint),
        )

    def from_rows(self, trainer: Trainer, batches: FileBatches) -> None:
        """The module has its weights. Nothing is set up, so the training data need not be here."""
        model, data = self._task.model, self._task.data
        for owner in filter(None, (model, data)):
            for hook in ("prepare_data", "setup", "teardown"):
                replace_hook(owner, hook, partial(_nothing))
        replace_hook(data or model, "predict_dataloader", partial(self._noting_sources, batches))
        self._predict(trainer, datamodule=data)

    @torch.no_grad()
    def from_files(self, batches: FileBatches, devices: Devices) -> None:
        """Use no Trainer, whose hooks would expect more than the bare inputs of `read_input`."""
        model, team = self._task.model, Team(devices)
        with closing(team):
            for number, (sources, batch) in team.ahead(
                enumerate(batches), lambda it: (it[1][1], it[:1])
            ):
                on_device = move_data_to_device(batch, model.device)
                team.job = team.job or job_for(model, self._step_for(on_device))
                outputs = team.result((number,), partial(team.job.step, model, on_device, number))
                self._write(sources, outputs, len(sources["file"]))

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._names = self._names or self._task.class_names()

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._sources:
            sources = self._sources.popleft()
            self._write(sources, outputs, len(sources["file"]))
            return
        found = self._columns(outputs, _size_of(batch))
        first, rows = self._counts[dataloader_idx] + 1, len(next(iter(found.values()), []))
        self._counts[dataloader_idx] += rows
        loader = {"loader": [dataloader_idx] * rows} if len(trainer.num_predict_batches) > 1 else {}
        self._table.add(loader | {"row": [*range(first, first + rows)]}, found)
        if (batches := sum(trainer.num_predict_batches)) < float("inf") and not batch_idx:
            self._table.bar.total = batches * rows

    def _predict(self, trainer: Trainer, **options: Any) -> None:
        if not self._has_step:
            replace_hook(self._task.model, "predict_step", partial(_forward, self._task.model))
        vars(trainer)["callbacks"].append(self)
        predict_with_loaders_as_given(trainer)
        trainer.predict(self._task.model, return_predictions=False, **options)

    def _noting_sources(self, batches: FileBatches) -> Iterator[Any]:
        for sources, batch in batches:
            self._sources.append(sources)
            yield batch

    def _columns(self, outputs: Any, rows: int) -> Columns:
        split = steps_columns if self._has_step else forwards_columns
        return split(outputs, rows, self._names, self._lists)

    def _write(self, sources: Columns, outputs: Any, rows: int) -> None:
        self._table.add(sources, self._columns(outputs, rows))

    def _step_for(self, batch: Any) -> Callable[[LightningModule, Any, int], Any]:
        """Choose `forward` where `predict_step` was written for batches that have labels too."""
        model = self._task.model
        step = partial(_predict_step, model)
        if self._has_step and isinstance(batch, torch.Tensor):
            try:
                for rows in (7, 5):  # `inputs, labels = batch` would take a batch of two apart
                    found = columns(step(batch[[0] * rows], 0), rows, self._lists)
                    if {len(cells) for cells in found.values()} != {rows}:
                        raise ValueError("it gave no row for each sample")
            except Exception as error:  # the user's code may raise anything
                self._has_step = False
                print(
                    f"note: forward() is used, as predict_step() can't take a batch of what "
                    f"read_input returns: {error}",
                    file=sys.stderr,
                )
        return _predict_step if self._has_step else _forward


def _predict_step(model: LightningModule, batch: Any, number: int) -> Any:
    takes_number = len(inspect.signature(model.predict_step).parameters) > 1
    return model.predict_step(batch, number) if takes_number else model.predict_step(batch)


def _forward(
    model: LightningModule, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
) -> Any:
    """Call `forward`, with the parts of a dict or a tuple if it takes them one by one."""
    if not isinstance(batch, Mapping | list | tuple):
        return model(batch)
    taken = inspect.signature(model.forward).parameters.values()
    named = [it.name for it in taken if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    try:
        if isinstance(batch, Mapping):
            return model(batch) if named and named[0] not in batch else model(**batch)
        texts = all(isinstance(item, str) for item in batch)
        if len(batch) == 1 and not texts:  # as a TensorDataset of the inputs alone gives them
            return model(batch[0])
        return model(*batch) if len(named) >= len(batch) and not texts else model(batch)
    except (TypeError, AttributeError) as error:
        form = apply_to_collection(batch, torch.Tensor, lambda it: f"tensor{list(it.shape)}")
        raise Refusal(
            f"forward() can't take a batch such as {str(form)[:200]}: {error}",
            "def predict_step(self, batch): return self(batch[0]), or the like",
        ) from None


def _size_of(batch: Any) -> int:
    """Return the number of samples in a batch, as far as its first part shows."""
    while isinstance(batch, Mapping | list | tuple) and batch:
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(first, str):
            return len(batch)
        batch = first
    return len(batch) if getattr(batch, "ndim", 0) else 1


def _nothing(*arguments: Any, **options: Any) -> None:
    pass
