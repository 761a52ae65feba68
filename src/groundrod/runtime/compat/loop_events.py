"""Events in the training loop for which Lightning has no hook.

Three of Lightning's private loop classes are replaced by subclasses that announce them. Saving
between two batches, and letting Hogwild's workers part and meet, need these moments.
"""

from typing import Any
from unittest.mock import patch

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loops import _EvaluationLoop, _FitLoop, _TrainingEpochLoop, fit_loop
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import CombinedLoader


class LoopListener:
    """The events, in their order."""

    def before_fit_loop(self) -> None: ...
    def before_training_loaders(self, count: int) -> None: ...  # whenever they are made anew
    def after_training_loaders(self) -> None: ...  # when Lightning has begun to fetch from them
    def before_first_epoch(self) -> None: ...  # after on_train_start
    def before_epoch(self) -> None: ...  # after on_train_epoch_start
    def before_first_batch(self) -> None: ...
    def before_batch(self) -> None: ...  # before it is fetched
    def after_batch(self) -> None: ...
    def before_validation(self) -> None: ...
    def before_validation_batches(self) -> None: ...  # these three come in the sanity check too
    def after_validation_batches(self) -> None: ...
    def after_validation_hooks(self) -> None: ...  # after on_validation_epoch_end
    def after_validation(self) -> None: ...
    def after_last_batch(self) -> None: ...  # before on_train_epoch_end
    def before_epoch_hooks(self) -> None: ...  # likewise, but once hogwild's workers have met
    def before_monitors(self) -> None: ...  # after it, but before early stopping's and checkpoints'
    def after_epoch(self) -> None: ...  # when its schedulers have stepped and its logs are written
    def at_meeting(self) -> None: ...  # of hogwild's workers, when one has called it


def listen(trainer: Trainer, listener: LoopListener) -> None:
    fit = trainer.fit_loop
    loops = {fit: _Fit, fit.epoch_loop: _Epoch, fit.epoch_loop.val_loop: _Validation}
    for loop, replacement in loops.items():
        loop.__class__ = replacement
    vars(fit).setdefault("listeners", {})[type(listener)] = listener


def listeners(trainer: Trainer) -> list[LoopListener]:
    """Return who listens now. Lightning's finders take the other callbacks out for a while."""
    callbacks = vars(trainer)["callbacks"]
    everyone = vars(trainer.fit_loop)["listeners"].values()
    return [each for each in everyone if each in callbacks or not isinstance(each, Callback)]


class _Fit(_FitLoop):
    def setup_data(self) -> None:
        stock, known = vars(fit_loop)["_request_dataloader"], self._data_fetcher

        def announce_loaders(source: Any) -> Any:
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

    def on_run_start(self) -> None:
        super().on_run_start()
        for listener in listeners(self.trainer):
            listener.before_first_epoch()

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
        for listener in listeners(self.trainer):
            listener.before_batch()
        super().advance(data_fetcher)
        for listener in listeners(self.trainer):
            listener.after_batch()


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

    def on_run_start(self) -> None:
        super().on_run_start()
        for listener in listeners(self.trainer):
            listener.before_validation_batches()

    def _store_dataloader_outputs(self) -> None:
        # With several loaders this is called between them too, but not by every rank alike.
        if self.num_dataloaders == 1:
            self._announce_last_batch()
        super()._store_dataloader_outputs()

    def on_run_end(self) -> Any:
        if self.num_dataloaders != 1:
            self._announce_last_batch()
        return super().on_run_end()

    def _announce_last_batch(self) -> None:
        for listener in listeners(self.trainer):
            listener.after_validation_batches()

    def _on_evaluation_epoch_end(self) -> None:
        connector = self.trainer._logger_connector
        with patch.object(connector, "on_epoch_end"):  # it computes what the hooks have logged
            super()._on_evaluation_epoch_end()
        for listener in listeners(self.trainer):
            listener.after_validation_hooks()
        connector.on_epoch_end()
