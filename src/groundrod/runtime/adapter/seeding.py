"""Whom the random numbers of each moment belong to: a batch, a step, or a hook between them."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..common.user_code import is_foreign_hook
from ..parallel import generators
from ..parallel.coins import SharedCoins
from ..parallel.random_streams import seed_of, seed_on, seed_stream, seed_torch
from .compat import loop_events, loop_state
from .compat.modules import has_step_hooks

_LOADERS, _START, _BATCH, _STEP, _VALIDATION, _VALIDATED, _EPOCH_END, _END, _SCORED = range(-1, 8)
_BETWEEN_BATCHES = (
    *("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"),
    *("optimizer_step", "on_train_batch_end", "on_save_checkpoint"),
)


class Seeds(Callback, loop_events.LoopListener):
    """A batch has its numbers from its transfer to the end of its backward pass.

    All else draws alike on all ranks. It may add noise to the gradients, shuffle a dataset or reset
    a layer, and every rank must get the same result. Nothing here is carried on, so a resumed run
    needs no generator's state.
    """

    def __init__(self, seed: int, in_lockstep: bool = True) -> None:
        self._seed, self._in_lockstep = seed, in_lockstep
        self._for_the_batch = ExitStack()
        self._kept: list[Any] = []  # the generators in the module's attributes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)

    def before_loaders_are_made(self) -> None:
        # Loaders that are made anew for an epoch must split their data alike on all ranks.
        trainer = self._trainer
        if vars(trainer)["reload_dataloaders_every_n_epochs"] and trainer.current_epoch:
            seed_stream(self._seed, _LOADERS, trainer.current_epoch)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed, _START)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed, _START, trainer.current_epoch)

    def before_epoch(self) -> None:
        layers = self._trainer.lightning_module.modules()
        held = (it for layer in layers for it in vars(layer).values())
        self._kept = [*{id(it): it for it in held if generators.is_generator(it)}.values()]
        self._steps_may_draw = _may_draw_in_a_step(self._trainer)

    def _lend_kept(self, *identity: int) -> None:
        if self._kept:
            self._for_the_batch.close()
            identity = (*identity, *generators.signature(self._kept))
            self._for_the_batch.enter_context(generators.reseeded(self._kept, *identity))

    def after_fetch(self, number: int | None) -> None:
        trainer, self._is_the_steps = (
            self._trainer,
            not (self._in_lockstep and self._steps_may_draw),
        )
        device, ranks = trainer.strategy.root_device, trainer.world_size
        batch = self._seed, _BATCH, trainer.current_epoch, -1 if number is None else number
        self._is_manual = not trainer.lightning_module.automatic_optimization
        if not (self._is_manual and self._in_lockstep and ranks > 1):
            seed_on(device, *batch)
            self._lend_kept(*batch)
            return
        # Here a coin may decide which optimizer steps. Only torch's larger draws are the batch's.
        self._for_the_batch.close()
        self._step = self._seed, _STEP, trainer.current_epoch, batch[-1] // ranks
        seed_on(device, *self._step)
        seed_torch(device, seed_of(*batch))
        self._lend_kept(*self._step)
        self._for_the_batch.enter_context(SharedCoins(*self._step))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._is_manual or self._is_the_steps) and loop_state.step_is_due(trainer):
            self._seed_the_step()

    def on_before_optimizer_step(self, *_: Any, **__: Any) -> None:
        if not self._is_manual:
            self._seed_the_step()

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if self._kept or self._is_manual:
            self._for_the_batch.close()
        if self._is_manual:
            self._seed_the_step()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._for_the_batch.close()

    after_last_batch = on_exception

    def _seed_the_step(self) -> None:
        if not self._is_the_steps:
            self._is_the_steps = True
            self._for_the_batch.close()
            self._seed_for(_STEP, self._trainer.fit_loop.batch_idx if self._is_manual else -1)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed_for(_VALIDATION)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._seed_for(_SCORED, dataloader_idx, batch_idx)

    def after_validation_batches(self) -> None:
        self._seed_for(_VALIDATED)

    def before_epoch_hooks(self) -> None:
        self._seed_for(_EPOCH_END)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seed_for(_END)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_stream(self._seed)  # so that `eval` repeats the run's own test

    def _seed_for(self, moment: int, *which: int) -> None:
        trainer = self._trainer
        now = trainer.current_epoch, trainer.global_step
        seed_on(trainer.strategy.root_device, self._seed, moment, *now, *which)


def _may_draw_in_a_step(trainer: Trainer) -> bool:
    """Tell whether any code but torch's own optimizers runs between two batches.

    Otherwise the step needs no seed, which a small model's rate would show.
    """
    owners = trainer.lightning_module, trainer.strategy, trainer.precision_plugin
    hooks = (
        getattr(it, name, Callback)
        for it in (*owners, *vars(trainer)["callbacks"])
        for name in _BETWEEN_BATCHES
    )
    schedulers = [it.scheduler for it in trainer.lr_scheduler_configs]
    is_stock = all(type(it).__module__.startswith("torch.optim.") for it in trainer.optimizers)
    is_stock = is_stock and not (schedulers or any(map(has_step_hooks, trainer.optimizers)))
    is_stock = is_stock and trainer.lightning_module.automatic_optimization
    return not is_stock or any(map(is_foreign_hook, hooks))
