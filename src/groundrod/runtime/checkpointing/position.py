"""What last.ckpt holds beyond Lightning's own keys. This is part of the run format."""

from typing import Any, NotRequired, TypedDict

from torch import Tensor

from .frozen_state import FrozenState
from .overrides import Snapshot

POSITION = "run_position"  # its key in the checkpoint


class RankState(TypedDict):
    random: dict[str, Any]
    logs: list[dict[str, Any]]  # what self.log has gathered in this epoch
    metrics: dict[str, Any]  # the state of each torchmetrics object, by its name in the module


class Position(TypedDict):
    epoch: int
    epoch_over: bool
    batch: int  # how many are done in this epoch
    batches: float  # how many it has, which may be infinite
    last_batch: bool
    validation_due: bool
    stopped: bool  # by early stopping or a reached target
    parallel: bool
    settings: str  # a change of these lifts `stopped`
    initial: Snapshot
    gradients: dict[str, Tensor]  # that manual optimization has accumulated
    frozen: NotRequired[FrozenState]  # what has changed since training began; new in 0.2.0
    ranks: list[RankState]
    rows: int  # of metrics.csv
