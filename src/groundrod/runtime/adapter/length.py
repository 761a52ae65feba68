"""Name a limit on the run's length that the limit on its epochs would keep from taking effect."""

import math

from lightning.pytorch import Callback, LightningModule, Trainer

from ..common.config.origins import Origins
from ..common.errors import Refusal
from .compat import loop_events, loop_state

_EPOCHS = "trainer.max_epochs"


def steps_in_the_epochs(trainer: Trainer) -> float:
    """Return the step at which `max_epochs` ends the run, if that is known."""
    (per_step, batches), epochs = loop_state.defined_counts(trainer), trainer.max_epochs or 0
    counted = trainer.lightning_module.automatic_optimization and 0 < batches < math.inf
    return epochs * math.ceil(batches / per_step) if counted and epochs > 0 else math.inf


class LengthCheck(Callback, loop_events.LoopListener):
    """Lightning ends at the first limit that it meets. That stands where one place sets both."""

    def __init__(self, origins: Origins) -> None:
        self._origins, self._checked = origins, False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)

    def after_training_loaders(self) -> None:
        if not self._checked:  # loaders that are made anew for each epoch may change their length
            self._checked = True
            self._check(self._trainer, self._origins)

    @staticmethod
    def _check(trainer: Trainer, origins: Origins) -> None:
        epochs, steps = trainer.max_epochs or 0, steps_in_the_epochs(trainer)
        if epochs < 1 or origins.on_command_line(_EPOCHS) or vars(trainer)["fast_dev_run"]:
            return
        for name, most in (("max_steps", steps), ("min_steps", steps), ("min_epochs", epochs)):
            key, wanted = f"trainer.{name}", getattr(trainer, name) or 0
            if wanted > most and (origins.on_command_line(key) or origins.is_default(_EPOCHS)):
                after = f"after {epochs} epochs" if most is epochs else f"at step {steps}"
                raise Refusal(
                    f"{origins.label(key)} is {wanted}, but {origins.label(_EPOCHS)} would end "
                    f"the run {after}.",
                    f"{_EPOCHS}=-1 for no such limit, or giving the number of epochs too",
                )
