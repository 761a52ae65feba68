"""Patches of the Trainer itself."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Trainer
from lightning.pytorch.trainer import call

from .step_overhead import trim_step_overhead


class ObservedTrainer(Trainer):
    """Wraps `Trainer._run`, the first thing that runs in each rank under spawn and fork.

    A callback starts too late to see an error in a rank's set-up, and is not told of every error.
    """

    def on_rank_start(self) -> None: ...
    def on_rank_error(self, error: Exception) -> None: ...
    def on_rank_end(self) -> None: ...

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        _leave_signals_alone(self)
        trim_step_overhead()
        self.on_rank_start()
        try:
            result = super()._run(*args, **kwargs)
        except Exception as error:
            self.on_rank_error(error)
            raise
        self.on_rank_end()
        return result


def _leave_signals_alone(trainer: Trainer) -> None:
    """Replace `register_signal_handlers` by nothing.

    Lightning's SIGTERM handler calls a collective in the middle of whatever is running.
    """
    vars(trainer._signal_connector)["register_signal_handlers"] = _nothing


def _nothing() -> None:
    pass


def call_interrupt_hooks(trainer: Trainer) -> None:
    """Call `on_exception` everywhere, and the loggers' `finalize`, as Lightning does on Ctrl-C."""
    call._interrupt(trainer, KeyboardInterrupt())


def fit_raising(error: Exception) -> AbstractContextManager[object]:
    """Within the block, replace `Trainer.fit` by raising `error`.

    This stops a script that would start to train while it is imported.
    """
    return patch.object(Trainer, "fit", side_effect=error)
