"""Record where training stands, beyond what Lightning saves, and go on from exactly there."""

import copy
from contextlib import ExitStack
from dataclasses import asdict
from math import ceil, inf
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import ParallelStrategy

from ...common.protocol.messages import Opened
from ...common.storage.run_folder import POSITION
from ...parallel import peers
from ...parallel.rounds import HOGWILD
from ..compat import callbacks, loop_events, loop_state
from ..loaders.callback import LoaderSetup, starts_before_the_hooks
from ..loaders.positions import LoaderPosition, LoaderPositions
from ..safeguards.alarm import Alarm
from ..settings import Settings
from ..steps import Steps
from ..validation_times import ValidationTimes
from . import overrides, rank_state
from .attributes import Attributes
from .frozen_state import changes, get_frozen_state, set_frozen_state
from .migration import migrate
from .plain_state import PlainState
from .position import Position, changed_settings
from .pruned_state import get_pruned_state, set_pruned_state
from .resumable import check_optimizers
from .schedules import replay_changed
from .users_files import moved
from .users_state import reload_users_state

_NO_POSITION = (
    "note: training_step fetches its own batches, from a loader with no saved position. That "
    "begins this epoch anew, so the run will differ from an unbroken one."
)


class Resumer(Callback, loop_events.LoopListener):
    """Every resumed epoch starts as a new one, hooks and all, then skips what was done."""

    def __init__(
        self,
        settings: Settings,
        opened: Opened,
        loaders: LoaderSetup,
        steps: Steps,
        times: ValidationTimes,
        alarm: Alarm,
    ) -> None:
        self._settings, self._times, self._alarm = settings.described, times, alarm
        self._secrets, self._origins = settings.secrets, settings.origins
        self._as_loaded = self._secrets.restored(self._settings)
        self._opened, self._loader_setup, self._steps = opened, loaders, steps
        self._checkpoint: dict[str, Any] = {}
        self._repeat = ExitStack()

    @property
    def _saved(self) -> Position:
        saved: Position = self._checkpoint[POSITION]
        return saved

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._max_epochs = trainer, trainer.max_epochs or 0
        self._parallel = isinstance(trainer.strategy, ParallelStrategy)
        self._loaders = LoaderPositions(trainer, self._loader_setup, self._alarm)
        self._logs, self._plain = rank_state.EpochLogs(trainer), PlainState(trainer)
        callbacks.mend_loading(trainer)
        loop_events.listen(trainer, self)

    def position(self, epoch_over: bool, rows: int) -> Position:
        """Return where training stands. All ranks call this together."""
        trainer, module = self._trainer, self._trainer.lightning_module
        for listener in loop_events.listeners(trainer):
            listener.before_saving()
        done, last = loop_state.batches_done(trainer)
        cut_short = not last and (
            trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        )
        loaders = self._loaders.get(batches_over=last)
        own = rank_state.capture(trainer, self._logs.get(epoch_over), loaders)
        plain = self._plain.capture()
        # Rank 0's may be as large as the model, and it alone writes.
        others = peers.gather_tensors(plain if trainer.global_rank else None, torch.device("cpu"))
        return {
            "epoch": trainer.current_epoch - epoch_over,
            "epoch_over": epoch_over and not cut_short,
            "step": asdict(self._steps.step),
            "batch": done,
            "batches": loop_state.defined_counts(trainer)[1],
            "last_batch": last,
            "validation_due": trainer.validating,
            "validated_at": self._times.validated_at,
            "stopped": epoch_over and trainer.should_stop,
            "stopping": trainer.should_stop,
            "parallel": self._parallel,
            "settings": self._settings,
            "initial": self._initial,
            "attributes": self._attributes.checksums,
            "gradients": rank_state.gradients(trainer, sharded=False),
            "frozen": changes(self._frozen_at_start, get_frozen_state(module)),
            "pruned": get_pruned_state(module),
            "callbacks": callbacks.forgotten_state(trainer),
            "folder": str(self._opened.folder),
            "extra_epochs": (trainer.max_epochs or 0) - self._max_epochs,
            "loaded_at": loop_state.epoch_of_loaders(trainer),
            "loaded_with": self._loaders.made_with,
            "ranks": peers.gather(own),
            "plain": [plain, *filter(None, others[1:])],
            "rows": rows,
        }

    # The rest is in the order in which a resumed run comes to it.

    def before_restoring_modules(self, checkpoint: dict[str, Any]) -> None:
        if hasattr(self, "_attributes"):  # one of Lightning's finders loads its own
            return
        migrate(checkpoint, self._opened.folder, self._opened.last_values, self._secrets.replaced)
        saved: Position | None = checkpoint.get(POSITION)
        earlier = self._secrets.replaced(saved["settings"]) if saved else self._settings
        self._changes = changed_settings(earlier, self._settings)
        then = saved["attributes"] if saved else None
        self._attributes = Attributes(self._trainer, then, self._changes, self._origins)
        self._plain.watch_loading(saved and saved["plain"])

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if POSITION not in checkpoint:  # one of those that Lightning's finders save and load
            return
        saved: Position = checkpoint[POSITION]
        for owner in (checkpoint, checkpoint[POSITION]):
            owner["callbacks"] = moved(owner["callbacks"], saved["folder"], self._opened.folder)
        callbacks.reuse_findings(trainer, saved["callbacks"])
        # Under WeightAveraging, state_dict is the average.
        trained = checkpoint.get("current_model_state", checkpoint["state_dict"])
        self._checkpoint = checkpoint | {"state_dict": trained}

    def after_restoring_modules(self) -> None:
        self._plain.end_loading()
        self._attributes.settle()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._initial = copy.deepcopy(overrides.snapshot(trainer))  # before the checkpoint's load
        self._first = copy.deepcopy(overrides.get_tuning(trainer)) if self._checkpoint else None

    def before_restoring_training(self) -> None:
        if self._checkpoint:
            check_optimizers(self._trainer, self._checkpoint, self._initial)

    def before_fit_loop(self) -> None:
        if not self._checkpoint:
            return
        trainer, saved = self._trainer, self._saved
        epoch = saved["epoch"] + saved["epoch_over"]
        self._times.validated_at = saved["validated_at"]
        # The loaders are made as they were then. If new ones are due, Lightning sees to that.
        loop_state.begin_at_epoch(trainer, saved["loaded_at"])
        if saved["loaded_at"]:
            self._plain.restore(self._attributes.given_anew(), is_early=True)
        self._loaders.make_as_then(saved["loaded_with"], self._positions())
        self._loaders.streams.trained = self._plain.trained
        self._loaders.streams.expects_other_rows = any(
            it.startswith("data.") for it in self._changes
        )
        loop_state.begin_at_epoch(trainer, epoch)
        loaders = loop_state.train_loaders(trainer)
        self._data_is_set = starts_before_the_hooks(loaders, epoch)
        if saved["epoch_over"] or self._data_is_set:
            self._restore_data()

        overrides.apply(trainer, saved["initial"], self._initial, self._stretch())
        if self._first and (self._changes or saved["initial"] != self._initial):
            epochs = saved["epoch"] + (saved["epoch_over"] or saved["last_batch"])
            replay_changed(trainer, saved["initial"], self._initial, self._first, epochs)
        self._tuned = copy.deepcopy(overrides.get_tuning(trainer))
        if pruned := saved["pruned"]:
            callbacks.repeat_lottery(trainer)
            set_pruned_state(trainer.lightning_module, pruned)
        callbacks.restore_forgotten_state(trainer, saved["callbacks"])
        # Early stopping or a reached target still holds, unless a setting has changed.
        trainer.should_stop |= saved["stopped"] and saved["settings"] == self._as_loaded
        if not self._opened.training_ended:
            callbacks.prepare_to_end_averaging(trainer)
            loop_events.end_even_if_done(trainer)

    def _stretch(self) -> tuple[int, int]:
        """Return an epoch's steps now and at the save. The step and the batch size change them."""
        (per_step, now), then = loop_state.defined_counts(self._trainer), self._saved["batches"]
        if self._has_same_batches() and self._steps.step.batches == self._saved["step"]["batches"]:
            return 1, 1
        step = self._saved["step"]
        per_step_then = (
            step["accumulate"] if step["bound"] == HOGWILD else step["batches"] / step["unit"]
        )
        return (ceil(now / per_step), ceil(then / per_step_then)) if now + then < inf else (1, 1)

    def _has_same_batches(self) -> bool:
        """Tell whether the epoch is cut into batches as it was, as far as their counts show."""
        now, then = loop_state.defined_counts(self._trainer)[1], self._saved["batches"]
        units = self._steps.unit, self._saved["step"]["unit"]
        if self._steps.step.bound or self._saved["step"]["bound"]:
            return now == then and units[0] == units[1]
        return now == then == inf or abs(now * units[0] - then * units[1]) < max(units)

    def _items_done(self) -> int:
        """Return how many items of the loaders' readers to pass over."""
        (per_step, now), saved = loop_state.defined_counts(self._trainer), self._saved
        unit = self._steps.unit if self._steps.rounds else 1
        if self._has_same_batches() or now + saved["batches"] == inf:
            done = saved["batch"] * saved["step"]["unit"] * unit // self._steps.unit
        else:
            done = int(saved["batch"] * now // saved["batches"]) * unit
        if saved["last_batch"]:
            return int(min(done, now * unit))
        return int(done - done % (per_step * unit))

    def _positions(self) -> list[LoaderPosition]:
        ranks = self._saved["ranks"]
        own = self._trainer.global_rank if self._trainer.world_size == len(ranks) else 0
        return ranks[own]["loaders"]

    def _restore_data(self) -> None:
        trainer, saved = self._trainer, self._saved
        same_ranks = trainer.world_size == len(saved["ranks"])
        # Unless the ranks have data of their own, rank 0's samplers and streams are everyone's.
        shared = not (self._steps.step.bound or saved["step"]["bound"])
        positions = self._positions()
        if saved["last_batch"] or saved["epoch_over"]:
            self._loaders.set_after_an_epoch(positions if same_ranks or shared else [])
            return
        same = self._has_same_batches()
        if not self._loaders.set_within_an_epoch(positions, self._items_done(), same, same_ranks):
            trainer.print(_NO_POSITION)

    def before_first_epoch(self) -> None:
        self._frozen_at_start = get_frozen_state(self._trainer.lightning_module)
        self._plain.begin()
        if not self._checkpoint:
            return
        self._plain.restore(self._attributes.given_anew())
        self._restore_frozen_state()
        rank_state.restore_metrics(self._trainer, self._saved)
        if self._saved["epoch_over"]:
            self._checkpoint = {}
        elif not self._trainer.fit_loop.done:
            known = self._saved["frozen"] is not None
            self._repeat.enter_context(callbacks.repeating_epoch_start(self._trainer, known))

    def _restore_frozen_state(self) -> None:
        if frozen := self._saved["frozen"]:
            set_frozen_state(self._trainer.lightning_module, frozen)

    def before_epoch(self) -> None:
        """Undo what on_train_epoch_start has changed, which has run twice for this epoch."""
        if not self._checkpoint:
            return
        self._repeat.close()
        trainer, module = self._trainer, self._trainer.lightning_module
        reload_users_state(trainer)
        trainer.strategy.load_model_state_dict(self._checkpoint, module.strict_loading)
        set_pruned_state(module, self._saved["pruned"])
        overrides.set_tuning(trainer, self._tuned)
        callbacks.reload_states(trainer, self._checkpoint["callbacks"])
        self._plain.restore_again(self._attributes.given_anew())
        self._attributes.settle()
        self._restore_frozen_state()

    def before_first_batch(self) -> None:
        if not self._checkpoint:
            return
        trainer, saved = self._trainer, self._saved
        if not self._data_is_set:
            self._restore_data()
        loop_state.continue_at_batch(trainer, self._items_done(), saved["last_batch"])
        rank_state.restore(trainer, saved)
        rank_state.restore_metrics(trainer, saved)
        trainer.should_stop |= saved["stopping"] and saved["settings"] == self._as_loaded
        self._checkpoint = {}
        if saved["validation_due"]:
            loop_state.finish_batch(trainer)
