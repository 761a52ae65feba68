"""Patches of torch's DataLoader."""

import sys
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import BatchSampler, DataLoader
from torch.utils.data._utils import worker

from ..errors import Refusal, portable


def set_batch_sampler(loader: DataLoader[Any], batches: BatchSampler) -> None:
    """Replace a loader's batch sampler and keep its `sampler`, which DataLoader forbids.

    Both are needed: Lightning leaves a loader's sharding alone only if its `sampler` is a
    DistributedSampler.
    """
    vars(loader)["batch_sampler"] = batches


def keep_refusals_whole() -> None:
    """Replace the wrapper in which a loader worker sends an exception to its rank.

    torch's own sends the traceback's text, which would become the message of a Refusal.
    """
    vars(worker)["ExceptionWrapper"] = _RefusalWrapper


class _RefusalWrapper(ExceptionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        error = sys.exception()
        self._refusal = portable(error) if isinstance(error, Refusal) else None
        if self._refusal:
            self.exc_type = Refusal  # the user's subclass may not be picklable

    def reraise(self) -> None:
        if self._refusal:
            raise self._refusal
        super().reraise()  # type: ignore[no-untyped-call]
