"""What a task holds where it is stopped, and where it ends."""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torchmetrics import MeanMetric

from ...adapter.checkpointing.periodic import PeriodicCheckpoint
from ...adapter.compat import loop_state
from ...adapter.compat.modules import buffers_of
from ...adapter.loaders.attribute_state import AttributeState, State, differ
from ...adapter.safeguards.repeated_rows import is_stream, row_hashes
from ...common.containers import as_builtin
from ...common.user_code import defined_at
from .holders import members, roots_of
from .shortening import EPOCHS
from .take import Observer, observe

_MOST_VALUES_OF_A_TENSOR = 4096
_MOST_VALUES_OF_AN_ATTRIBUTE = 2**22
_BUFFERS = ":buffers"


@dataclass(frozen=True)
class Stop:
    path: Path
    where: str
    attributes: State
    weights: dict[str, Tensor]
    has_stream: bool
    simulator: str | None  # the path of an object such as a Gymnasium environment


@dataclass(frozen=True)
class Ending:
    attributes: State
    weights: dict[str, Tensor]
    metrics: dict[str, float]
    batches: list[list[int]]  # since the stop
    forgotten: list[str]  # the attributes that differed right after a resume

    def differs_in(self, name: str, other: "Ending") -> bool:
        return name in map(users_name, differences(self.attributes, other.attributes))


class _View:
    """Shows an object's attributes to AttributeState, which stays out of a module itself."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.__dict__ = attributes


class _Attributes(AttributeState):
    def _is_wanted(self, value: Any) -> bool:
        """Asks only the types that can be copied: another object's size may be anything."""
        kind = type(value := as_builtin(value))
        size = value.numel() if kind is Tensor else value.size if kind is np.ndarray else 0
        size = len(value) * 16 if kind in (list, tuple, dict) else size
        return size <= _MOST_VALUES_OF_AN_ATTRIBUTE


def differences(first: State, second: State) -> list[str]:
    internal = {*vars(LightningModule()), *vars(MeanMetric())}
    paths = [
        it for it in first | second if it.count(".") > 1 and internal.isdisjoint(it.split("."))
    ]
    return [
        it for it in paths if it not in first or it not in second or differ(first[it], second[it])
    ]


def users_name(path: str) -> str:
    """Turn a path into the name that the user knows. An object's parts go by the object's name."""
    return ".".join(path.split(".")[1:3]).replace("/", ".").replace(_BUFFERS, "")


def attributes_of(trainer: Trainer) -> AttributeState:
    """Cover the module, its layers, the data, the user's callbacks and their files' globals."""
    roots = roots_of(trainer)
    files = {type(it).__module__ for it in roots.values() if defined_at(type(it))}
    roots |= {name: sys.modules[name] for name in sorted(files) if name in sys.modules}
    layers = dict(trainer.lightning_module.named_modules(prefix="model"))
    tables = {name: vars(it) for name, it in (roots | layers).items()}
    tables |= {name + _BUFFERS: buffers_of(it) for name, it in layers.items()}
    return _Attributes(_View({name.replace(".", "/"): _View(it) for name, it in tables.items()}))


class _Witness(Observer):
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._attributes = attributes_of(trainer)
        self._batches: list[list[int]] = []
        self._forgotten: list[str] = []

    def _weights(self) -> dict[str, Tensor]:
        """Return a sample of each tensor's values."""
        found = {}
        for name, it in self.trainer.lightning_module.state_dict().items():
            if isinstance(it, Tensor) and not torch.nn.parameter.is_lazy(it):
                values = it.detach().to_dense().reshape(-1)
                sample = values[:: 1 + len(values) // _MOST_VALUES_OF_A_TENSOR]
                found[name] = (
                    (sample.abs() if it.is_complex() else sample).double().nan_to_num(0, 0, 0)
                )
        return found

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._batches.append(row_hashes(batch))

    def after_train_end(self) -> None:
        metrics = {name: float(it) for name, it in self.trainer.callback_metrics.items()}
        metrics.pop("perf/samples_per_s", None)
        attributes = self._attributes.get()
        observe(Ending(attributes, self._weights(), metrics, self._batches, self._forgotten))


class Stopper(_Witness):
    """Keeps a checkpoint from within the last epoch, or from its start if the data is a stream."""

    def __init__(self, path: Path) -> None:
        self._path, self._stopped = path, False

    def before_fetch(self) -> None:
        trainer, done = self.trainer, loop_state.batches_done(self.trainer)[0]
        has_stream = any(map(is_stream, loop_state.train_loaders(trainer)))
        savers = [it for it in trainer.checkpoint_callbacks if isinstance(it, PeriodicCheckpoint)]
        if self._stopped or not savers or not self._is_time(done, has_stream):
            return
        if done:
            savers[0].at_meeting()
        shutil.copyfile(savers[0].last_model_path, self._path)
        self._stopped, self._batches = True, []
        held = members(roots_of(trainer) | {"loaders": loop_state.train_loaders(trainer)})
        simulator = next((path for path, it in held if _is_simulator(it)), None)
        where = defined_at(trainer.lightning_module.training_step) or "model"
        state = self._attributes.get(), self._weights()
        observe(Stop(self._path, where, *state, has_stream, simulator))

    def _is_time(self, done: int, has_stream: bool) -> bool:
        trainer = self.trainer
        per_step, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
        few_steps = 0 <= trainer.max_steps <= (batches + 2) / per_step + 1
        last_epoch = 0 if trainer.max_epochs == 1 or few_steps else EPOCHS - 1
        within = 0 if has_stream or batches <= 2 else 2
        return (trainer.current_epoch, done) == (last_epoch, within) != (0, 0)


def _is_simulator(value: object) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in ("step", "reset")) and (
        hasattr(value, "action_space")
    )


class Resumed(_Witness):
    """Notes what the checkpoint has forgotten."""

    def __init__(self, stop: Stop) -> None:
        self._then, self._looked = stop.attributes, False

    def before_fetch(self) -> None:
        if not self._looked:
            paths, self._looked = differences(self._then, self._attributes.get()), True
            self._forgotten = [*dict.fromkeys(map(users_name, paths))]
