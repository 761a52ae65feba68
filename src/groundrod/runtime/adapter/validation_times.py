"""When to validate, where Lightning has no setting for it: by steps, and at the very end."""

from lightning.pytorch import Callback, LightningModule, Trainer

from ..common.errors import Refusal
from .compat import loop_events, loop_state
from .settings import Settings

_KEY = "run.validate_steps"


class ValidationTimes(Callback, loop_events.LoopListener):
    """A script ends as it does under plain Python, unless it is told to validate by steps."""

    def __init__(self, settings: Settings) -> None:
        self._every, self._origins = settings.run.validate_steps, settings.origins
        self._at_the_end = bool(self._every) or not settings.in_a_script
        self._step_before: int | None = None  # the latest batch, if this launch has had one
        self.validated_at: int | None = 0  # unless that is not known

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer, origins = trainer, self._origins
        loop_events.listen(trainer, self)
        if not self._every:
            return
        for key in ("trainer.val_check_interval", "trainer.check_val_every_n_epoch"):
            if origins.on_command_line(key) and not origins.on_command_line(_KEY):
                problem = f"{origins.label(key)} would have no effect beside {origins.label(_KEY)}."
                raise Refusal(problem, f"another {_KEY}, or {_KEY}=null")
        loop_state.validate_at_no_fixed_batch(trainer)

    def before_batch(self) -> None:
        self._step_before = self._trainer.global_step

    def validates(self, due: bool) -> bool:
        trainer, every, before = self._trainer, self._every, self._step_before
        if before is None:  # the run was stopped as it began to
            return trainer.enable_validation
        if every:
            due = trainer.global_step // every > before // every
        if self._at_the_end and not due:
            due = loop_state.ends_with_this_batch(trainer)
        return due and trainer.enable_validation

    def after_validation(self) -> None:
        self.validated_at = self._trainer.global_step

    def before_train_end(self) -> None:
        """A callback may have ended the run only after the epoch's last batch."""
        trainer = self._trainer
        is_behind = self.validated_at not in (None, trainer.global_step)
        if self._at_the_end and is_behind and trainer.enable_validation:
            loop_state.validate_after_the_epochs(trainer)
