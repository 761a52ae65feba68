"""Events in the training loop for which Lightning has no hook.

Three of Lightning's private loops get subclasses that announce them. Saving between two batches,
and letting Hogwild's workers part and meet, need these moments.
"""

from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop, fit_loop
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import CombinedLoader

from ...common.errors import Refusal
from .patching import mix_into


class LoopListener:
    """The events, in their order."""

    def before_restoring_modules(self, checkpoint: dict[str, Any]) -> None:
        """The checkpoint is empty if the Trainer has none."""

    def after_restoring_modules(self) -> None: ...
    def before_restoring_training(self) -> None: ...  # when the weights and callbacks are restored
    def before_fit_loop(self) -> None: ...
    def before_loaders_are_made(self) -> None: ...
    def before_training_loaders(self, count: int) -> None: ...  # whenever they are made anew
    def after_training_loaders(self) -> None: ...  # when Lightning has begun to fetch from them
    def before_first_epoch(self) -> None: ...  # after on_train_start
    def before_epoch(self) -> None: ...  # after on_train_epoch_start
    def before_first_batch(self) -> None: ...
    def before_batch(self) -> None: ...  # where a run may save
    def before_fetch(self) -> None: ...  # for each batch of a round, the other ranks' too
    def after_fetch(self, number: int | None) -> None: ...  # in the epoch, unless the rank is idle
    def after_forward_with_idle_ranks(self) -> None: ...
    def after_batch_hooks(self) -> None: ...  # before its logs; only where they are pooled
    def after_batch(self) -> None: ...

    def validates(self, due: bool) -> bool:
        """Return whether to validate after this batch. `due` is the answer so far."""
        return due

    def before_validation(self) -> None: ...
    def before_validation_loaders(self) -> None: ...  # these five come in the sanity check too
    def before_validation_batches(self) -> None: ...
    def after_validation_loader(self) -> None: ...  # from which a second pass may start
    def after_validation_batches(self) -> None: ...
    def after_validation_hooks(self) -> None: ...  # after on_validation_epoch_end
    def after_validation(self) -> None: ...
    def after_last_batch(self) -> None: ...  # before on_train_epoch_end
    def before_epoch_hooks(self) -> None: ...  # likewise, but once hogwild's workers have met
    def before_monitors(self) -> None: ...  # after it, but before early stopping's and checkpoints'
    def after_epoch(self) -> None: ...  # when its schedulers have stepped and its logs are written
    def before_train_end(self) -> None: ...  # before on_train_end
    def after_train_end(self) -> None: ...
    def before_saving(self) -> None: ...  # of last.ckpt, on all ranks
    def after_saving(self) -> None: ...
    def at_meeting(self) -> None: ...  # of hogwild's workers, when one has called it


def listen(trainer: Trainer, listener: LoopListener) -> None:
    vars(trainer).setdefault("listeners", {})[type(listener)] = listener
    vars(trainer).pop("listening", None)
    vars(trainer).setdefault("announcing_loops", _loops(trainer))
    keep_announcing(trainer)


def _loops(trainer: Trainer) -> list[Any]:
    fit = trainer.fit_loop
    return [fit, fit.epoch_loop, fit.epoch_loop.val_loop]


def keep_announcing(trainer: Trainer) -> None:
    """Put our classes on top of the loops' own, which may be the user's."""
    known = vars(trainer).get("announcing_loops", ())
    for old, loop, ours in zip(known, _loops(trainer), (_Fit, _Epoch, _Validation), strict=False):
        if loop is not old:
            raise Refusal(
                f"a {type(loop).__name__} has replaced one of the Trainer's loops after the run "
                "had prepared them for saving and resuming.",
                "replacing it earlier, in the module's configure_callbacks() or the data's setup()",
            )
        mix_into_loop(loop, ours)


def mix_into_loop(loop: object, ours: type) -> None:
    if not isinstance(loop, ours):
        for name in vars(ours):  # or, after a rename, ours would never be called
            if not name.startswith("__"):
                getattr(type(loop), name)
        mix_into(loop, ours, on_top=True)


def listeners(trainer: Trainer) -> list[LoopListener]:
    """Return who listens now."""
    known, callbacks = vars(trainer).get("listening"), vars(trainer)["callbacks"]
    if known is None or known[0] != callbacks:
        everyone = vars(trainer).get("listeners", {}).values()
        found = [each for each in everyone if takes_part(each, callbacks)]
        known = vars(trainer)["listening"] = [*callbacks], found
    return known[1]


def takes_part(owner: object, callbacks: list[Callback]) -> bool:
    """Lightning's finders take the other callbacks out for a while."""
    return owner in callbacks or not isinstance(owner, Callback)


def end_even_if_done(trainer: Trainer) -> None:
    """Have `on_train_start` and `on_train_end` called although no batch may be left to train."""
    vars(trainer.fit_loop)["must_end"] = True


class _Fit(_FitLoop):
    def setup_data(self) -> None:
        stock, known = vars(fit_loop)["_request_dataloader"], self._data_fetcher

        def announce_loaders(source: Any) -> Any:
            for listener in listeners(self.trainer):
                listener.before_loaders_are_made()
            loaders = stock(source)
            combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
            for listener in listeners(self.trainer):
                listener.before_training_loaders(len(combined.flattened))
            return loaders

        with patch.object(fit_loop, "_request_dataloader", announce_loaders):
            super().setup_data()
        for listener in listeners(self.trainer) if self._data_fetcher is not known else ():
            listener.after_training_loaders()

    def run(self) -> None:
        for listener in listeners(self.trainer):
            listener.before_fit_loop()
        super().run()
        vars(self).pop("must_end", None)  # which was for this fit alone

    def on_run_start(self) -> None:
        super().on_run_start()
        for listener in listeners(self.trainer):
            listener.before_first_epoch()

    @property
    def skip(self) -> bool:
        return super().skip and not vars(self).get("must_end")

    def on_run_end(self) -> None:
        for listener in listeners(self.trainer):
            listener.before_train_end()
        super().on_run_end()
        for listener in listeners(self.trainer):
            listener.after_train_end()

    def on_advance_end(self) -> None:
        stock = call._call_callback_hooks

        def announce_monitors(trainer: Trainer, name: str, *args: Any, **kwargs: Any) -> None:
            if name == "on_train_epoch_end" and kwargs["monitoring_callbacks"]:
                for listener in listeners(trainer):
                    listener.before_monitors()
            stock(trainer, name, *args, **kwargs)

        for listener in listeners(self.trainer):
            listener.before_epoch_hooks()
        with patch.object(call, "_call_callback_hooks", announce_monitors):
            super().on_advance_end()
        for listener in listeners(self.trainer):
            listener.after_epoch()


class _Epoch(_TrainingEpochLoop):
    def _broadcast_sigterm_tensor(self) -> None:
        """Drop Lightning's broadcast before each batch, which keeps the ranks in lockstep."""

    def run(self, data_fetcher: Any) -> None:
        for listener in listeners(self.trainer):
            listener.before_epoch()
        super().run(data_fetcher)
        for listener in listeners(self.trainer):
            listener.after_last_batch()

    def on_run_start(self, data_fetcher: Any) -> None:
        super().on_run_start(data_fetcher)
        for listener in listeners(self.trainer):
            listener.before_first_batch()

    def advance(self, data_fetcher: Any) -> None:
        listening = listeners(self.trainer)
        for listener in listening:
            listener.before_batch()
        if not hasattr(data_fetcher, "readers"):  # or else it announces these itself
            number = (self.batch_idx + 1) * self.trainer.world_size + self.trainer.global_rank
            for listener in listening:
                listener.before_fetch()
                listener.after_fetch(number)
        super().advance(data_fetcher)
        for listener in listening:
            listener.after_batch()

    def _should_check_val_fx(self, data_fetcher: Any) -> bool:
        due = super()._should_check_val_fx(data_fetcher)
        for listener in listeners(self.trainer):
            due = listener.validates(due)
        return due


class _Validation(_EvaluationLoop):
    def run(self) -> Any:
        if self.trainer.sanity_checking:
            return super().run()
        for listener in listeners(self.trainer):
            listener.before_validation()
        outputs = super().run()
        for listener in listeners(self.trainer):
            listener.after_validation()
        return outputs

    def reset(self) -> None:
        for listener in listeners(self.trainer):
            listener.before_validation_loaders()
        super().reset()

    def on_run_start(self) -> None:
        super().on_run_start()
        for listener in listeners(self.trainer):
            listener.before_validation_batches()

    def _store_dataloader_outputs(self) -> None:
        for listener in listeners(self.trainer):
            listener.after_validation_loader()
        super()._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        for listener in listeners(self.trainer):
            listener.after_validation_batches()
        return super().on_run_end()

    def _on_evaluation_epoch_end(self) -> None:
        connector = self.trainer._logger_connector
        with patch.object(connector, "on_epoch_end"):  # it computes what the hooks have logged
            super()._on_evaluation_epoch_end()
        for listener in listeners(self.trainer):
            listener.after_validation_hooks()
        connector.on_epoch_end()
