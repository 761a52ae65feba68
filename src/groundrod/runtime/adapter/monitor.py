"""Notice early that `run.monitor` names a metric which is never logged."""

from collections.abc import Collection
from difflib import get_close_matches

from lightning.pytorch import Callback, LightningModule, Trainer

from ..common.errors import suggest
from ..parallel import peers
from .compat.alone import among_the_ranks
from .compat.logged_values import validation_names
from .safeguards.alarm import Alarm
from .state.held import Held

_A_SLIP = 0.85  # of similarity. Below it are names such as train/accuracy and val/accuracy.


def not_logged(monitor: str, names: Collection[str]) -> tuple[str, str]:
    """Return the problem and its fix."""
    problem = f"run.monitor is {monitor}, but nothing is logged under that name."
    if numbered := sorted(name for name in names if name.startswith(f"{monitor}/dataloader_idx_")):
        why = "With several validation loaders, Lightning adds each one's number to it."
        return f"{problem} {why}", " or ".join(f"run.monitor={name}" for name in numbered)
    return f"{problem} {suggest(monitor, names)}", "a name that the module passes to self.log"


class MonitorCheck(Callback):
    """The sanity check doesn't show what training logs, so it refuses only a clear mistake."""

    def __init__(self, monitor: str, alarm: Alarm) -> None:
        self._monitor = monitor
        self._alarm = alarm
        self._validated = False

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._validated = True
            return
        with among_the_ranks():
            monitor, names = self._monitor, set().union(*peers.gather(validation_names(trainer)))
        plain = {name.partition("/dataloader_idx_")[0].lower() for name in names}
        is_near = monitor not in names and get_close_matches(monitor.lower(), plain, 1, _A_SLIP)
        steps = ("validation_step", "test_step") if monitor.lower() in plain else ()
        if is_near and not _is_known_beyond(monitor, trainer, steps):
            self._alarm.error("monitor", *not_logged(monitor, names))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        names = trainer.callback_metrics
        was_due = self._validated or not trainer.enable_validation
        if names and self._monitor not in names and was_due and trainer.is_global_zero:
            self._alarm.warn("monitor", *not_logged(self._monitor, names))


def may_come_later(name: str, trainer: Trainer) -> bool:
    """Tell whether to wait for a name that has not been logged, as one may be after a warm-up."""
    forms = (f"{name}/dataloader_idx_", f"{name}_step", f"{name}_epoch")
    is_logged = any(it.startswith(forms) for it in trainer.callback_metrics)
    return not is_logged and _is_known_beyond(name, trainer, ("test_step", "on_test_epoch_end"))


def _is_known_beyond(name: str, trainer: Trainer, functions: Collection[str]) -> bool:
    """A name that the user's code holds word for word is no slip. This only spares alarms."""
    codes = Held(trainer, copies=False).users_code()
    others = (it for it in codes if it.co_name not in functions and "configure_" not in it.co_name)
    return any(name in it.co_consts for it in others)
