"""Read and set where Lightning's training loop stands.

Lightning keeps that in private counters, and offers no way to continue in the middle of an epoch
or to let workers with unequal step counts agree on one.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Trainer

from .patching import replace
from .turn_fetcher import TurnFetcher
from .turn_loop import in_rounds


def set_global_step(trainer: Trainer, step: int) -> None:
    """Set the counter behind `trainer.global_step`, which is read-only."""
    loop = trainer.fit_loop.epoch_loop
    if trainer.lightning_module.automatic_optimization:
        progress = loop.automatic_optimization.optim_progress.optimizer.step
    else:
        progress = loop.manual_optimization.optim_step_progress
    progress.total.ready = progress.total.completed = step


@contextmanager
def as_if_at(trainer: Trainer, epoch: int, step: int) -> Iterator[None]:
    """Within the block the Trainer gives this epoch and step, and its module logs nothing."""
    progress, module = trainer.fit_loop.epoch_progress.current, trainer.lightning_module
    before = progress.completed, trainer.global_step
    progress.completed = epoch
    set_global_step(trainer, step)
    try:
        with patch.object(module, "log", lambda *args, **kwargs: None):
            yield
    finally:
        progress.completed = before[0]
        set_global_step(trainer, before[1])


def validate_within_epoch(trainer: Trainer) -> None:
    """Validate now, as the epoch loop does when validation is due."""
    first_batch = trainer._logger_connector._first_loop_iter
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
    trainer._logger_connector._first_loop_iter = first_batch


def validate_after_the_epochs(trainer: Trainer) -> None:
    """Validate now, and log that with the last step."""
    loop = trainer.fit_loop.epoch_loop
    with patch.object(loop, "_batches_that_stepped", loop._batches_that_stepped - 1):
        validate_within_epoch(trainer)


def validate_at_no_fixed_batch(trainer: Trainer) -> None:
    """Early stopping and checkpoints then judge after each validation, and not each epoch."""
    replace(trainer, "check_val_every_n_epoch", None)
    replace(trainer, "val_check_interval", 1.0)
    replace(trainer, "_val_check_time_interval", None)


def ends_with_this_batch(trainer: Trainer) -> bool:
    in_last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    return (
        0 <= trainer.max_steps <= trainer.global_step
        or (in_last_epoch and trainer.is_last_batch)
        or (trainer.should_stop and trainer.fit_loop._can_stop_early)
    )


def batches_done(trainer: Trainer) -> tuple[int, bool]:
    """Return the batches done in this epoch, as the run counts them, and whether that was all."""
    if (turns := in_rounds(trainer)) and turns.rounds:
        return turns.rounds.counted(turns.numbers.stop), trainer.is_last_batch
    count = trainer.fit_loop.epoch_loop.batch_progress.current
    return count.completed, trainer.is_last_batch or count.ready == trainer.num_training_batches


def defined_counts(trainer: Trainer) -> tuple[int, float]:
    """Return the batches of a step and of an epoch, as the run counts them."""
    turns = in_rounds(trainer)
    own = trainer.accumulate_grad_batches, trainer.num_training_batches
    return turns.defined_counts() if turns else own


def between_steps(trainer: Trainer) -> bool:
    """Tell whether the epoch's batches so far make whole steps, and at least one."""
    if turns := in_rounds(trainer):
        return turns.numbers.stop > 0 and turns.closes_step
    done = batches_done(trainer)[0]
    return done > 0 and done % trainer.accumulate_grad_batches == 0


def step_is_due(trainer: Trainer) -> bool:
    """Tell whether the batch under way is this rank's last before the optimizer steps."""
    return not trainer.fit_loop._should_accumulate()


def logs_this_step(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs and step_is_due(trainer)


def fetches_ahead(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return isinstance(fetcher, TurnFetcher) and fetcher.length is None


def train_loaders(trainer: Trainer) -> list[Any]:
    """Return the training loaders as one flat list, however the user has nested them."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def begin_at_epoch(trainer: Trainer, epoch: int) -> None:
    """Start `epoch` anew, in place of Lightning's restart, which skips hooks and repeats data."""
    loop = trainer.fit_loop
    loop.epoch_progress.reset()
    loop.epoch_progress.increment_by(epoch)
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.on_iteration_done()


def epoch_of_loaders(trainer: Trainer) -> int:
    """Return the epoch in which the training loaders were last made."""
    return int(trainer.fit_loop._last_train_dl_reload_epoch)


def make_loaders_of_the_sanity_check(trainer: Trainer) -> None:
    """Make the validation loaders, as that check would. A resumed run may skip it."""
    if trainer.enable_validation and trainer.num_sanity_val_steps > 0:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
        trainer.training = True


@contextmanager
def fetching_anew(trainer: Trainer, done: int, each: Callable[[], None]) -> Iterator[None]:
    """Start the training loaders again after the block, and pass over their first items."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    if isinstance(fetcher, TurnFetcher):
        with fetcher.starting_anew():
            yield
        fetcher.pass_over(done, each)
    else:
        yield
        iter(fetcher)
        fetcher.fetched += done


def continue_at_batch(trainer: Trainer, done: int, last: bool) -> None:
    """Make the epoch go on after `done` items. The loaders must know their positions."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    if (turns := in_rounds(trainer)) and turns.rounds:
        turns.numbers, done = range(done, done), turns.rounds.count(done)
    progress.current.increment_by(done)
    progress.is_last_batch = last


def finish_batch(trainer: Trainer) -> None:
    """Do what follows a batch in the epoch loop, which is to validate if that is due."""
    assert trainer.fit_loop._data_fetcher
    trainer.fit_loop.epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)


def validation_loaders(trainer: Trainer) -> list[Any]:
    combined = trainer.fit_loop.epoch_loop.val_loop._combined_loader
    return [] if combined is None else combined.flattened
