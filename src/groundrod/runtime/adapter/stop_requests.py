"""End the run where one process would, when a single rank's batch sets `should_stop`."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ..parallel import peers
from .compat import loop_events
from .compat.hook_calls import hook_calls
from .compat.loop_state import step_is_due
from .compat.turn_loop import in_rounds
from .state.held import Held
from .state.sites import BATCH_HOOKS


class StopRequests(Callback, loop_events.LoopListener):
    """The ranks ask each other after each call for a batch, if any code can make the request.

    A hook's request waits for the end of the step, which on several ranks it may only follow.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, self._waits = trainer, False
        loop_events.listen(trainer, self)

    def before_first_epoch(self) -> None:
        if any("should_stop" in it.co_names for it in Held(self._trainer, False).users_code()):
            hook_calls(self._trainer).add(self._agree, BATCH_HOOKS.__contains__)

    def _agree(self, owner: object, name: str, call: Callable[[], Any]) -> Any:
        trainer, turns = self._trainer, in_rounds(self._trainer)
        had_asked, result = trainer.should_stop, call()
        ranks = peers.gather((trainer.should_stop, turns.own if turns else None))
        trainer.should_stop = any(asks for asks, _ in ranks)
        numbers = [number for asks, number in ranks if asks and number is not None]
        if had_asked or not trainer.should_stop:
            return result
        if name != "training_step" and not step_is_due(trainer):
            trainer.should_stop, self._waits = False, True
        elif name == "training_step" and turns and numbers:
            turns.end_after(min(numbers))
        return result

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._waits and step_is_due(trainer):
            trainer.should_stop, self._waits = True, False
