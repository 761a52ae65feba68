"""What last.ckpt holds beyond Lightning's own keys. This is part of the run format.

A key that is added here needs a value for older files in migration.py.
"""

import json
from collections.abc import Iterator
from typing import Any, TypedDict

from torch import Tensor

from ..loaders.positions import LoaderPosition
from .frozen_state import FrozenState
from .overrides import Snapshot
from .plain_state import PlainValues
from .pruned_state import PrunedState


class RankState(TypedDict):
    logs: list[dict[str, Any]]  # what self.log has gathered in this epoch
    metrics: dict[str, Any]  # the state of each torchmetrics object, by its name in the module
    callbacks_metrics: dict[str, Any]  # likewise, of those that callbacks hold
    latest: dict[str, Tensor]  # trainer.callback_metrics
    loaders: list[LoaderPosition]
    gradients: dict[str, Tensor]  # of sharded weights


class Position(TypedDict):
    epoch: int
    epoch_over: bool
    step: dict[str, Any]  # the fields of a `Step`
    batch: int  # how many are done in this epoch, counted in the step's units
    batches: float  # how many it has, which may be infinite
    last_batch: bool
    validation_due: bool
    validated_at: int | None  # the step of the latest validation, if that is known
    stopped: bool  # by early stopping or a reached target
    parallel: bool
    settings: str  # a change of these lifts `stopped`
    initial: Snapshot
    gradients: dict[str, Tensor]  # that manual optimization has accumulated
    ranks: list[RankState]
    plain: list[PlainValues] | None  # for each rank, if that is known
    rows: int  # of metrics.csv
    stopping: bool  # trainer.should_stop, even where training goes on for now
    frozen: FrozenState | None  # what has changed since training began, if that is known
    pruned: PrunedState
    callbacks: dict[str, dict[str, Any]]  # what their own state leaves out
    folder: str  # of the run, where the callbacks' paths lead
    extra_epochs: int  # that a callback has added to max_epochs
    attributes: dict[str, int] | None  # a checksum of each, as the task was made, if that is known
    loaded_at: int  # the epoch in which the training loaders were made
    loaded_with: dict[str, Any]  # and the state of the random generators then


def changed_settings(then: str, now: str) -> dict[str, tuple[Any, Any]]:
    """Return the earlier and the present value of each key that differs. A list is one value."""
    old, new = _settings(then), _settings(now)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _settings(text: str) -> dict[str, Any]:
    values: list[Any] = []
    while text:
        value, end = json.JSONDecoder().raw_decode(text)
        values, text = values + (value if isinstance(value, list) else [value]), text[end:]
    sections = ("model", "data", "callbacks", "trainer", "optimizer", "lr_scheduler")
    return dict(_flat("", dict(zip(sections, values, strict=False))))


def _flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield key, value
        return
    for name, item in value.items():
        yield from _flat(f"{key}.{name}".lstrip("."), item)
