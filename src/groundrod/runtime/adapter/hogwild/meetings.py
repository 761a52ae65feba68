"""When workers run apart, and when they meet."""

from enum import IntEnum

import torch
from lightning.pytorch import Trainer
from torch import distributed

from ...parallel import peers
from ..compat import loop_state
from ..compat.loop_events import LoopListener, listeners
from .shared_memory import share
from .weights import Weights

_STOP, _PAUSE = range(2)


class Reason(IntEnum):
    """Why a worker has come to a meeting."""

    FINISHED = 0  # its part of the epoch
    VALIDATE = 1
    PAUSED = 2  # for rank 0's checkpoint
    SAVE = 3
    CALLED = 4  # by `call`


class Meetings(LoopListener):
    """While `apart`, a worker waits for nobody, and requests travel by shared flags.

    While together, each worker has a private copy of the same weights, and all is as under DDP.
    """

    def __init__(self, trainer: Trainer, weights: Weights) -> None:
        self.apart = False
        self._trainer = trainer
        self._weights = weights
        self._flags = share([torch.zeros(2, dtype=torch.bool)])[0].numpy()
        self._holding = self._is_in_an_epoch = False
        self._group = peers.new_group()  # a worker may wait here while another is in any exchange

    def before_epoch(self) -> None:
        self._is_in_an_epoch = True
        self._part()

    def before_batch(self) -> None:
        self._weights.pull()

    def after_batch(self) -> None:
        self._weights.push()
        if self._trainer.should_stop:
            self._flags[_STOP] = True
        elif self._flags[_STOP]:
            self._trainer.should_stop = True
        if self._flags[_PAUSE]:
            self._gather(Reason.PAUSED)

    def before_validation(self) -> None:
        if self.apart:
            self._meet(Reason.VALIDATE)

    def before_validation_batches(self) -> None:
        """A hook may have put in other weights, such as each worker's own moving average."""
        self._publish_rank_zeros()
        if not self._trainer.is_global_zero:
            self._weights.detach()

    def after_validation(self) -> None:
        if self._is_in_an_epoch:
            self._part()

    def after_last_batch(self) -> None:
        # Workers with more batches may still want to validate, which needs everyone.
        while Reason.VALIDATE in self._meet(Reason.FINISHED):
            loop_state.validate_within_epoch(self._trainer)
        self._is_in_an_epoch = False

    def hold_others(self) -> None:
        """On rank 0, within an epoch: stop the others at their next batch, until `release`."""
        if self.apart and self._trainer.is_global_zero and not self._holding:
            self._holding = self._flags[_PAUSE] = True
            self._gather(Reason.SAVE)

    def release(self) -> None:
        if self._holding:
            self._holding = self._flags[_PAUSE] = False
            distributed.barrier(self._group)

    def call(self) -> None:
        """Wait for the others, wherever they are in their epoch, then run `at_meeting` together."""
        self._gather(Reason.CALLED)
        self._attend()

    def _attend(self) -> None:
        self.apart = False
        self._weights.refresh()
        for listener in listeners(self._trainer):
            listener.at_meeting()
        distributed.barrier(self._group)
        self.apart = True

    def _meet(self, reason: Reason) -> list[int]:
        while Reason.CALLED in (rows := self._gather(reason))[:, 0]:
            self._attend()
        reasons, steps, stops = rows.T.tolist()
        self.apart = False
        self._weights.detach()
        # Callbacks decide by these whether to call a collective, so all must have the same.
        loop_state.set_global_step(self._trainer, max(steps))
        self._trainer.should_stop = any(stops)
        return list(reasons)

    def _gather(self, reason: Reason) -> torch.Tensor:
        own = torch.tensor([reason, self._trainer.global_step, self._trainer.should_stop])
        while True:
            rows = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
            distributed.all_gather(rows, own, self._group)
            waiting_for_checkpoint = rows[0][0] == Reason.SAVE and reason != Reason.SAVE
            if waiting_for_checkpoint:
                distributed.barrier(self._group)
            if not waiting_for_checkpoint or reason == Reason.PAUSED:
                return torch.stack(rows)

    def _publish_rank_zeros(self) -> None:
        distributed.barrier(self._group)
        if self._trainer.is_global_zero:
            self._weights.publish()
        distributed.barrier(self._group)

    def _part(self) -> None:
        self._publish_rank_zeros()  # a hook may have changed the weights meanwhile
        self._weights.attach()
        self.apart = True
