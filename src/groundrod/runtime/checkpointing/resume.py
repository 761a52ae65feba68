"""Record where training stands, beyond what Lightning saves, and go on from exactly there."""

import copy
import json
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from ..compat import logged_values, loop_events, loop_state
from ..config.config import Config
from ..errors import Refusal
from ..loaders.shard import Shard
from ..safeguards import peers
from . import overrides
from .files import read_checkpoint
from .frozen_state import changes, get_frozen_state, set_frozen_state
from .position import POSITION, Position, RankState
from .random_state import get_random_state, set_random_state
from .weights import require_fit


def check_resumable(path: Path, model: LightningModule, config: Config) -> int:
    """Refuse a checkpoint that this run can't go on from, or return its rows of metrics.csv."""
    checkpoint = read_checkpoint(path)
    if POSITION not in checkpoint:
        raise Refusal(
            f"{path.name} does not say where training stood, so it can't be resumed.",
            "a new run from its weights, with run.init_from",
        )
    require_fit(model, checkpoint, path)
    for key, done in (("epochs", checkpoint["epoch"] + 1), ("steps", checkpoint["global_step"])):
        limit = config.trainer.get(f"max_{key}")
        if limit not in (None, -1) and limit < done:
            label = config.origins.label(f"trainer.max_{key}")
            raise Refusal(f"{label} is {limit}, but the run has come to {done} {key}.")
    rows: int = checkpoint[POSITION]["rows"]
    return rows


class Resumer(Callback, loop_events.LoopListener):
    """Every resumed epoch starts as a new one, hooks and all, then skips what was done."""

    def __init__(self, config: Config) -> None:
        self._settings = json.dumps([config.model, config.data or None, config.callbacks])
        self._settings += json.dumps(config.trainer)
        self._checkpoint: dict[str, Any] = {}
        self._logs: list[dict[str, Any]] = []

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        self._parallel = isinstance(trainer.strategy, ParallelStrategy)
        loop_events.listen(trainer, self)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if POSITION in checkpoint:  # not one of those that Lightning's finders save and load
            # Under WeightAveraging, state_dict is the average.
            trained = checkpoint.get("current_model_state", checkpoint["state_dict"])
            self._checkpoint = checkpoint | {"state_dict": trained}

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._initial = copy.deepcopy(overrides.snapshot(trainer))  # before the checkpoint's load
        if self._checkpoint:
            overrides.check(self._checkpoint[POSITION]["initial"], self._initial)

    def after_last_batch(self) -> None:
        self._logs = logged_values.epoch_logs(self._trainer)

    def after_epoch(self) -> None:
        logged_values.forget_epoch_logs(self._trainer)

    def position(self, epoch_over: bool, rows: int) -> Position:
        """Return where training stands. All ranks call this together."""
        trainer, module = self._trainer, self._trainer.lightning_module
        done, last = loop_state.batches_done(trainer)
        cut_short = not last and (
            trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        )
        own: RankState = {
            "random": get_random_state(module.device),
            "logs": self._logs if epoch_over else logged_values.epoch_logs(trainer),
            "metrics": {name: each.metric_state for name, each in _updated_metrics(module)},
        }
        ranks = peers.gather(move_data_to_device(own, "cpu"))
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
            "frozen": changes(self._frozen_at_start, get_frozen_state(module)),
            "ranks": ranks,
            "rows": rows,
        }

    def before_fit_loop(self) -> None:
        if not self._checkpoint:
            return
        trainer = self._trainer
        saved: Position = self._checkpoint[POSITION]
        loop_state.begin_at_epoch(trainer, saved["epoch"] + saved["epoch_over"])
        trainer.fit_loop.setup_data()
        overrides.apply(trainer, saved["initial"], self._initial, self._stretch(saved))
        # Early stopping or a reached target still holds, unless a setting has changed.
        trainer.should_stop |= saved["stopped"] and saved["settings"] == self._settings
        self._tuned = copy.deepcopy(overrides.group_options(trainer))

    def before_first_epoch(self) -> None:
        self._frozen_at_start = get_frozen_state(self._trainer.lightning_module)
        if self._checkpoint:
            self._restore_frozen_state()
            if self._checkpoint[POSITION]["epoch_over"]:
                self._checkpoint = {}

    def _restore_frozen_state(self) -> None:
        if frozen := self._checkpoint[POSITION].get("frozen"):
            set_frozen_state(self._trainer.lightning_module, frozen)

    def _stretch(self, saved: Position) -> tuple[int, int]:
        """Return an epoch's batches now and at the save. Devices and batch size change them."""
        now, then = self._trainer.num_training_batches, saved["batches"]
        return (int(now), int(then)) if now + then < float("inf") else (1, 1)

    def before_epoch(self) -> None:
        """Undo what on_train_epoch_start has changed, which has run twice for this epoch."""
        if self._checkpoint:
            strict = self._trainer.lightning_module.strict_loading
            self._trainer.strategy.load_model_state_dict(self._checkpoint, strict)
            overrides.set_group_options(self._trainer, self._tuned)
            self._restore_frozen_state()

    def before_first_batch(self) -> None:
        if not self._checkpoint:
            return
        trainer, module = self._trainer, self._trainer.lightning_module
        saved: Position = self._checkpoint[POSITION]
        self._checkpoint = {}
        now, then = self._stretch(saved)
        done = saved["batch"] * now // then
        if not saved["last_batch"]:
            done -= done % trainer.accumulate_grad_batches
        self._skip(done, saved["last_batch"])
        loop_state.continue_at_batch(trainer, done, saved["last_batch"])

        own = saved["ranks"][trainer.global_rank % len(saved["ranks"])]
        if trainer.world_size == len(saved["ranks"]):
            set_random_state(own["random"], module.device)
        for name, state in move_data_to_device(own["metrics"], module.device).items():
            logged_values.restore_metric(module.get_submodule(name), state)
        # Lightning forgets sync_dist on one device, and refuses a name that is logged in two ways.
        if saved["last_batch"] or saved["parallel"] == self._parallel:
            logged_values.restore_epoch_logs(
                module, move_data_to_device(own["logs"], module.device)
            )
        for name, gradient in saved["gradients"].items():
            module.get_parameter(name).grad = gradient.to(module.device)
        if saved["validation_due"]:
            loop_state.finish_batch(trainer)

    def _skip(self, batches: int, last: bool) -> None:
        for loader in loop_state.train_loaders(self._trainer):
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
