"""Where training stood, beyond what Lightning saves, and how to go on from exactly there."""

import copy
import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from .. import upstream
from ..config.layers import Config
from ..errors import Refusal
from ..parallel.loading import Shard
from . import retuning
from .checkpoints import read_checkpoint, require_fit

POSITION = "run_position"  # its key in last.ckpt


def check_resumable(path: Path, model: LightningModule, config: Config) -> int:
    """Returns how many rows of metrics.csv the checkpoint has behind it."""
    checkpoint = read_checkpoint(path)
    if POSITION not in checkpoint:
        raise Refusal(
            f"{path.name} does not say where training stood, so it can't be resumed.",
            "a new run from its weights, with run.init_from",
        )
    require_fit(model, checkpoint, path)
    for key, done in (("epochs", checkpoint["epoch"] + 1), ("steps", checkpoint["global_step"])):
        limit = config.values["trainer"].get(f"max_{key}")
        if limit not in (None, -1) and limit < done:
            label = config.label(f"trainer.max_{key}")
            raise Refusal(f"{label} is {limit}, but the run has come to {done} {key}.")
    rows: int = checkpoint[POSITION]["rows"]
    return rows


class Resumer(Callback, upstream.LoopHooks):
    """Every resumed epoch starts as a new one, hooks and all, then skips what was done."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._settings = json.dumps([values[key] for key in ("model", "data", "callbacks")])
        self._settings += json.dumps(values["trainer"])
        self._checkpoint: dict[str, Any] = {}
        self._logs: list[dict[str, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        self._parallel = isinstance(trainer.strategy, ParallelStrategy)
        upstream.hook_into_loops(trainer, self)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if POSITION in checkpoint:  # not one of those that Lightning's finders save and load
            # Under WeightAveraging, state_dict is the average.
            trained = checkpoint.get("current_model_state", checkpoint["state_dict"])
            self._checkpoint = checkpoint | {"state_dict": trained}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._initial = copy.deepcopy(retuning.settings(trainer))  # before the checkpoint's load
        if self._checkpoint:
            retuning.check(self._checkpoint[POSITION]["initial"], self._initial)

    def after_last_batch(self) -> None:
        self._logs = upstream.epoch_logs(self._trainer)

    def after_epoch(self) -> None:
        upstream.forget_epoch_logs(self._trainer)

    def position(self, epoch_over: bool) -> dict[str, Any]:
        """All ranks call this together."""
        trainer, module = self._trainer, self._trainer.lightning_module
        done, last = upstream.batches_done(trainer)
        cut_short = not last and (
            trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        )
        own: dict[str, Any] = {"random": _random_state(module.device)}
        own["logs"] = self._logs if epoch_over else upstream.epoch_logs(trainer)
        own["metrics"] = {name: each.metric_state for name, each in _updated_metrics(module)}
        ranks = [move_data_to_device(own, "cpu")] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(ranks, ranks[0])
        gradients = {}
        if not module.automatic_optimization and not last:  # it may be accumulating by hand
            gradients = {n: p.grad for n, p in module.named_parameters() if p.grad is not None}
        return {
            "epoch": trainer.current_epoch - epoch_over,
            "epoch_over": epoch_over and not cut_short,
            "batch": done,
            "batches": trainer.num_training_batches,
            "last_batch": last,
            "validation_due": trainer.validating,
            "stopped": epoch_over and trainer.should_stop,
            "parallel": self._parallel,
            "settings": self._settings,
            "initial": self._initial,
            "gradients": gradients,
            "ranks": ranks,
        }

    def before_fit_loop(self) -> None:
        if not self._checkpoint:
            return
        trainer, saved = self._trainer, self._checkpoint[POSITION]
        upstream.begin_at_epoch(trainer, saved["epoch"] + saved["epoch_over"])
        trainer.fit_loop.setup_data()
        retuning.apply(trainer, saved["initial"], self._initial, self._stretch(saved))
        # Early stopping or a reached target still holds, unless a setting has changed.
        trainer.should_stop |= saved["stopped"] and saved["settings"] == self._settings
        self._tuned = copy.deepcopy(retuning.group_options(trainer))
        if saved["epoch_over"]:
            self._checkpoint = {}

    def _stretch(self, saved: dict[str, Any]) -> tuple[int, int]:
        """Batches in an epoch, now and then. Another device count or batch size changes them."""
        now, then = self._trainer.num_training_batches, saved["batches"]
        return (int(now), int(then)) if now + then < float("inf") else (1, 1)

    def before_epoch(self) -> None:
        """on_train_epoch_start has now run twice for this epoch. Undo what it changed again."""
        if self._checkpoint:
            strict = self._trainer.lightning_module.strict_loading
            self._trainer.strategy.load_model_state_dict(self._checkpoint, strict)
            retuning.set_group_options(self._trainer, self._tuned)

    def before_first_batch(self) -> None:
        if not self._checkpoint:
            return
        trainer, module = self._trainer, self._trainer.lightning_module
        saved, self._checkpoint = self._checkpoint[POSITION], {}
        now, then = self._stretch(saved)
        done = saved["batch"] * now // then
        if not saved["last_batch"]:
            done -= done % trainer.accumulate_grad_batches
        self._skip(done, saved["last_batch"])
        upstream.continue_at_batch(trainer, done, saved["last_batch"])

        own = saved["ranks"][trainer.global_rank % len(saved["ranks"])]
        if trainer.world_size == len(saved["ranks"]):
            _set_random_state(own["random"], module.device)
        for name, state in move_data_to_device(own["metrics"], module.device).items():
            upstream.restore_metric(module.get_submodule(name), state)
        # Lightning forgets sync_dist on one device, and refuses a name that is logged in two ways.
        if saved["last_batch"] or saved["parallel"] == self._parallel:
            upstream.restore_epoch_logs(module, move_data_to_device(own["logs"], module.device))
        for name, gradient in saved["gradients"].items():
            module.get_parameter(name).grad = gradient.to(module.device)
        if saved["validation_due"]:
            upstream.finish_batch(trainer)

    def _skip(self, batches: int, last: bool) -> None:
        for loader in upstream.train_loaders(self._trainer):
            if isinstance(shard := getattr(loader, "sampler", None), Shard):
                shard.skip = batches
            elif not hasattr(loader, "load_state_dict") and not last:
                self._trainer.print(
                    "note: this training loader has no saved position, so the run will differ from "
                    "an unbroken one. The rest of this epoch starts the data again: some samples "
                    "repeat and others are skipped. loader() resumes a map-style dataset exactly."
                )


def _updated_metrics(module: LightningModule) -> list[tuple[str, Metric]]:
    found = module.named_modules()
    return [(name, each) for name, each in found if isinstance(each, Metric) and each.update_called]


def _random_state(device: torch.device) -> dict[str, Any]:
    numpy: Any = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        device.type: torch.get_device_module(device).get_rng_state() if device.type != "cpu" else 0,
        "numpy": json.dumps([numpy[0], numpy[1].tolist(), *numpy[2:]]),
        "random": json.dumps(random.getstate()),
    }


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["torch"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type])
    np.random.set_state(tuple(json.loads(state["numpy"])))
    version, words, gauss = json.loads(state["random"])
    random.setstate((version, tuple(words), gauss))
