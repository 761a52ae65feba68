"""Tell the user of state that ranks can't keep as one process would."""

from collections.abc import Mapping

from lightning.pytorch import Trainer

from ...common.errors import first_few
from ...common.user_code import defined_at, is_users_file
from ..safeguards.alarm import Alarm
from ..steps import OWN_DATA, Steps
from .parts import Slot
from .verdicts import Action, Seen

_NAMED = 3


class Findings:
    def __init__(self, trainer: Trainer, steps: Steps, alarm: Alarm) -> None:
        self._trainer, self._steps, self._alarm = trainer, steps, alarm

    def note(
        self, slot: Slot, seen: Seen, action: Action, rounds: int, hook: str, is_share: bool
    ) -> None:
        """A batch that reads it misses the batches that run beside it."""
        if self._steps.step.batches == 1 or action not in ("combine", "alike"):
            return
        is_dict = any(it.kind == "keys" for it in seen.made) and not seen.adds
        is_unexplained = seen.is_saved and not seen.uses.place()
        is_timed = hook != "training_step" and action == "alike" and not is_share
        if (seen.is_used("reads") or is_unexplained) and rounds > 1 and not (is_dict or is_timed):
            self._steps.carries(f"{slot.path} in {hook}")
        elif action == "combine" and seen.is_used("logs") and self._trainer.is_global_zero:
            where = min(it.place for it in seen.reads if it.use == "logs")
            self._alarm.warn(
                f"logs {where}",
                f"{where} logs {slot.path} as this rank's batch has left it, without the batches "
                "that the other ranks compute at the same time.",
                "logging the batch's own value with on_epoch=True, or a torchmetrics object",
                where,
            )

    def combines(self, slot: Slot, way: str) -> None:
        self._steps.carries(f"{slot.path}, for which run.combine is {way}")

    def stop_at(self, found: Mapping[Slot, Seen]) -> set[str]:
        """Return the attributes that each rank keeps, if the run goes on."""
        # A rank's own environment or stream may well have a state of its own.
        meant = self._steps.step.bound == OWN_DATA
        for slot in (it for it in found if meant and not it.is_buffer):
            self._steps.say(f"note: each rank keeps its own {slot.path}, as it has its own data.")
        if wrong := [it for it in found if it.is_buffer or not meant]:
            first, step = wrong[0], self._trainer.lightning_module.training_step
            line, own = found[first].uses.place(), defined_at(step) or "training_step"
            where = line if line and is_users_file(line.rpartition(":")[0]) else own
            through = f", through {line}," if line not in (None, where) else ""
            names = first_few([it.path for it in wrong], _NAMED)
            self._alarm.error(
                f"state {first.path}",
                f"the ranks hold different values of {'the buffer ' * first.is_buffer}{names} in "
                f"step {self._trainer.global_step + 1}.\n  {where}{through} changes it with each "
                "rank's own batch, and each batch would need what the one before has left.",
                _fix(first, found[first]),
                where,
            )
        return {it.path for it in found}


def _fix(slot: Slot, seen: Seen) -> str:
    shapes = {getattr(it.by, "shape", None) for it in seen.leaves}
    can_average = len(shapes) == 1 and all(it.kind in ("put", "add") for it in seen.leaves)
    if slot.is_buffer and can_average:
        return "run.combine=mean to average it after each round, or sum, max, min, first or own"
    return "one device, or run.combine=own to let each rank carry its own"
