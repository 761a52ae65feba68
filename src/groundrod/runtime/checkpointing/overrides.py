"""Let a changed setting, such as a learning rate, beat the value that a checkpoint restores.

The checkpoint keeps what `configure_optimizers` first made. Whatever it makes differently now, the
user has changed.
"""

from typing import Any, TypedDict

from lightning.pytorch import Trainer

from ..compat.modules import INNER_SCHEDULERS
from ..errors import Refusal
from .plain_data import plain

Options = list[dict[str, Any]]


class Snapshot(TypedDict):
    """The optimizers and schedulers, as `configure_optimizers` made them."""

    kinds: list[str]
    groups: Options
    schedulers: list[dict[str, Any]]


def _groups(trainer: Trainer) -> Options:
    return [group for optimizer in trainer.optimizers for group in optimizer.param_groups]


def group_options(trainer: Trainer) -> Options:
    return [{k: v for k, v in group.items() if k != "params"} for group in _groups(trainer)]


def set_group_options(trainer: Trainer, options: Options) -> None:
    for group, values in zip(_groups(trainer), options, strict=False):
        group.update(values)


def snapshot(trainer: Trainer) -> Snapshot:
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    return {
        "kinds": [type(each).__name__ for each in (*trainer.optimizers, *schedulers)],
        "groups": plain(group_options(trainer)),
        "schedulers": plain([scheduler.state_dict() for scheduler in schedulers]),
    }


def check(then: Snapshot, now: Snapshot) -> None:
    if then["kinds"] != now["kinds"][: len(then["kinds"])]:
        raise Refusal(
            f"the run trained with {', '.join(then['kinds'])}, whose state can't go into "
            f"{', '.join(now['kinds'])}.",
            "a new run from its weights, with run.init_from",
        )


def apply(trainer: Trainer, then: Snapshot, now: Snapshot, stretch: tuple[int, int]) -> None:
    for group, old, new in zip(_groups(trainer), then["groups"], now["groups"], strict=False):
        changes = _changes(old, new)
        if "lr" in changes and old["lr"]:  # keep what a scheduler has made of it
            changes["lr"] = new["lr"] * float(group["lr"] / old["lr"])
        group.update(changes)
    pairs = zip(trainer.lr_scheduler_configs, then["schedulers"], now["schedulers"], strict=False)
    for config, old, new in pairs:
        state = _merged(config.scheduler.state_dict(), old, new)
        if old != new and config.interval == "step" and "last_epoch" in state:
            state["last_epoch"] = state["last_epoch"] * stretch[0] // stretch[1]
        config.scheduler.load_state_dict(state)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in new.items() if repr(value) != repr(old.get(name))}


def _merged(state: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    changes = _changes(old, new)
    if inner := changes.get(INNER_SCHEDULERS):
        parts = zip(state[INNER_SCHEDULERS], old[INNER_SCHEDULERS], inner, strict=False)
        changes[INNER_SCHEDULERS] = [_merged(*part) for part in parts]
    return state | changes
