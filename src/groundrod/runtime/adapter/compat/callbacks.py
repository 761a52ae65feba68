"""What Lightning's own callbacks need, beyond their `state_dict`, to go on as if never stopped."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    LearningRateFinder,
    ModelCheckpoint,
    ModelPruning,
    SpikeDetection,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.tuner.lr_finder import _determine_lr_attr_name
from lightning.pytorch.utilities.parsing import lightning_getattr, lightning_setattr

from .patching import replace
from .trainer import callbacks_of

# The attributes that each one's state_dict leaves out.
_FORGOTTEN: dict[type[Callback], tuple[str, ...]] = {
    ModelCheckpoint: (
        "_last_global_step_saved",
        "_last_checkpoint_saved",
        "_defer_save_until_validation",
        "current_score",
    ),
    WeightAveraging: ("_latest_update_epoch",),
}
_FINDERS = (LearningRateFinder, BatchSizeFinder)


def forgotten_state(trainer: Trainer) -> dict[str, dict[str, Any]]:
    """Return it by each callback's `state_key`."""
    states = {}
    for callback in callbacks_of(trainer):
        for kind, names in _FORGOTTEN.items():
            if isinstance(callback, kind):
                states[callback.state_key] = {name: getattr(callback, name) for name in names}
        if isinstance(callback, _FINDERS) and (name := _tuned_name(callback, trainer)):
            found = lightning_getattr(trainer.lightning_module, name)
            states[callback.state_key] = {"found": found}
    return states


def restore_forgotten_state(trainer: Trainer, states: dict[str, dict[str, Any]]) -> None:
    for callback in callbacks_of(trainer):
        for kind, names in _FORGOTTEN.items():
            if isinstance(callback, kind):
                state = states.get(callback.state_key, {})
                for name in state.keys() & names:
                    replace(callback, name, state[name])


def reuse_findings(trainer: Trainer, states: dict[str, dict[str, Any]]) -> None:
    """Replace each finder's `on_fit_start`, which would search again with the trained weights."""
    for finder in callbacks_of(trainer):
        if isinstance(finder, _FINDERS) and (state := states.get(finder.state_key)):
            replace(finder, "on_fit_start", partial(_apply_finding, finder, state["found"]))


def _tuned_name(finder: LearningRateFinder | BatchSizeFinder, trainer: Trainer) -> str | None:
    if isinstance(finder, BatchSizeFinder):
        return finder._batch_arg_name
    if not finder._update_attr or (
        finder.optimal_lr is None and "on_fit_start" not in vars(finder)
    ):
        return None
    return _determine_lr_attr_name(trainer.lightning_module, finder._attr_name)


def _apply_finding(
    finder: LearningRateFinder | BatchSizeFinder,
    found: Any,
    trainer: Trainer,
    module: LightningModule,
) -> None:
    replace(trainer.fit_loop, "_combined_loader", None)  # a search ends by making the loaders anew
    lightning_setattr(module, _tuned_name(finder, trainer) or "", found)
    if isinstance(finder, BatchSizeFinder):
        finder.optimal_batch_size = found
        return
    for optimizer in trainer.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = found


def mend_loading(trainer: Trainer) -> None:
    """Give SpikeDetection the attribute that its `load_state_dict` fails for want of."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, SpikeDetection):
            vars(callback).setdefault("running", callback.running_mean)


def reload_states(trainer: Trainer, states: dict[str, Any]) -> None:
    """Give the callbacks their saved states once more."""
    for callback in callbacks_of(trainer):
        state = states.get(callback.state_key)
        if state and not isinstance(callback, ModelCheckpoint):  # whose files may have changed
            callback.load_state_dict(copy.deepcopy(state))


@contextmanager
def repeating_epoch_start(trainer: Trainer, frozen_is_known: bool) -> Iterator[None]:
    """Leave out of `on_train_epoch_start` what must not happen twice in an epoch."""
    once = (*_FINDERS, BaseFinetuning) if frozen_is_known else _FINDERS
    skipped = [each for each in callbacks_of(trainer) if isinstance(each, once)]
    with _without(skipped, "on_train_epoch_start"), _without(trainer.loggers, "log_metrics"):
        yield


def _without(owners: Iterable[object], method: str) -> ExitStack:
    stack = ExitStack()
    for owner in owners:
        stack.enter_context(patch.object(owner, method, _nothing))
    return stack


def _nothing(*args: object, **kwargs: object) -> None:
    pass


def repeat_lottery(trainer: Trainer) -> None:
    """Reset the weights as ModelPruning did, which on a CPU ties them to its first copies."""
    for callback in callbacks_of(trainer):
        if isinstance(callback, ModelPruning) and callback._original_layers:
            callback.apply_lottery_ticket_hypothesis()


def averagers(trainer: Trainer) -> list[StochasticWeightAveraging]:
    return [each for each in callbacks_of(trainer) if isinstance(each, StochasticWeightAveraging)]


def prepare_to_end_averaging(trainer: Trainer) -> None:
    """Set what `on_train_end` expects from the last epoch, which an earlier launch has run."""
    for averager in averagers(trainer):
        vars(averager).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)


def has_put_in_its_average(trainer: Trainer) -> bool:
    """Tell whether StochasticWeightAveraging has replaced the weights, at the end of training."""
    return any(
        each._latest_update_epoch >= 0
        and (trainer.max_epochs == -1 or trainer.current_epoch > each.swa_end)
        for each in averagers(trainer)
    )


def schedulers_are_swapped(trainer: Trainer) -> bool:
    """Tell whether StochasticWeightAveraging has dropped the module's schedulers on a resume."""
    return any(each._scheduler_state is not None for each in averagers(trainer))
