"""Patches of torch's DataLoader."""

import copy
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from lightning.fabric.utilities.data import _set_sampler_epoch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import BasePredictionWriter
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info
from torch.utils.data._utils import worker
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher

from ...common.errors import Refusal, portable
from ...parallel.generators import reseeded
from ...parallel.random_streams import loading_with, seeded_next
from ...parallel.readers import StreamSeed
from ...parallel.seeded_indices import identity_of
from .patching import replace


@cache
def seed_each_fetch(kept_generators: Callable[[Any], list[Any]]) -> None:
    """Wrap the DataLoader's fetcher, so that a batch is loaded with its own random numbers.

    Nothing public runs between the loading of a batch and the step that uses it.
    """
    stock = _MapDatasetFetcher.fetch

    def fetch(fetcher: Any, indices: Any) -> Any:
        if (identity := identity_of(indices)) is None:
            return stock(fetcher, indices)  # type: ignore[no-untyped-call]
        if (kept := vars(fetcher).get("kept")) is None:
            kept = fetcher.kept = kept_generators(fetcher)
        with loading_with(*identity), reseeded(kept, *identity) if kept else nullcontext():
            return stock(fetcher, indices)  # type: ignore[no-untyped-call]

    _MapDatasetFetcher.fetch = fetch  # type: ignore[method-assign]


def seed_fetches_of_this_worker(
    seed: StreamSeed | None, before_turn: Callable[[int, int], None] | None = None
) -> None:
    """Wrap the fetcher of a stream, which has no indices to bring it a seed."""
    seeded_next.depth = 1
    info, stock = get_worker_info(), _IterableDatasetFetcher.fetch
    if not (seed and info):
        return

    def fetch(fetcher: Any, indices: Any) -> Any:
        turn = fetcher.turn = vars(fetcher).get("turn", -1) + 1
        if before_turn:
            before_turn(turn, seed.of_a_round(turn))
        with loading_with(*seed.of_a_batch(turn, info.id, info.num_workers)):
            return stock(fetcher, indices)  # type: ignore[no-untyped-call]

    _IterableDatasetFetcher.fetch = fetch  # type: ignore[method-assign]
    loading_with(*seed.of_the_start())  # for the stream's `__iter__`


def end_workers(loader: object) -> None:
    """Have the next pass start new ones, even where they last."""
    if isinstance(loader, DataLoader):
        replace(loader, "_iterator", None)


def with_indices_from(loader: DataLoader[Any], source: object) -> DataLoader[Any]:
    """Return a copy of `loader` that takes each batch's indices from `source`.

    This replaces Lightning's injection of a DistributedSampler. That calls the constructors of the
    loader and its batch sampler again, which fails or goes wrong for most of the user's own.
    """
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    return copy_of(loader, **{name: source})


def without_distributed_sampler(loader: Any) -> Any:
    """Return a copy with the rows of one process, where the ranks' would be padded to be equal."""
    if not isinstance(loader, DataLoader) or type(loader.sampler) is not DistributedSampler:
        return loader
    own, batches = loader.sampler, copy.copy(loader.batch_sampler)
    whole = DistributedSampler[Any](own.dataset, 1, 0, own.shuffle, own.seed)
    if batches is not None:
        replace(batches, "sampler", whole)
    return copy_of(loader, sampler=whole, batch_sampler=batches)


def copy_of(loader: DataLoader[Any], **changes: object) -> DataLoader[Any]:
    """Copy a loader, with changes that DataLoader forbids once it is made."""
    twin = copy.copy(loader)
    vars(twin).update(changes, _iterator=None)
    return twin


def set_sampler_epoch(loader: object, epoch: int) -> None:
    """Call `set_epoch` on the loader's samplers, as Lightning will when the epoch starts."""
    _set_sampler_epoch(loader, epoch)


def frames_in_worker(error: BaseException) -> list[traceback.FrameSummary]:
    """Return where in a loader worker `error` was raised, or nothing if it came from none."""
    frames: list[traceback.FrameSummary] = vars(error).get("worker_frames", [])
    return frames


def keep_errors_whole() -> None:
    """Replace the wrapper in which a loader worker sends an exception to its rank.

    torch's own sends the traceback's text, which would become the message of a Refusal, and
    in which the user's line can't be found.
    """
    replace(worker, "ExceptionWrapper", _ErrorWrapper)


class _ErrorWrapper(ExceptionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        error = sys.exception()
        self._refusal = portable(error) if isinstance(error, Refusal) else None
        self._frames = [  # made anew, because some Pythons put a code object in them
            traceback.FrameSummary(frame.filename, frame.lineno, frame.name)
            for frame in traceback.extract_tb(error.__traceback__ if error else None)
        ]
        if self._refusal:
            self.exc_type = Refusal  # the user's subclass may not be picklable

    def reraise(self) -> None:
        if self._refusal:
            raise self._refusal
        try:
            super().reraise()  # type: ignore[no-untyped-call]
        except Exception as error:
            vars(error)["worker_frames"] = self._frames
            raise


def predict_with_loaders_as_given(trainer: Trainer) -> None:
    """Keep Lightning from building each predict loader again, unless a callback needs that.

    It does so to list every index for a BasePredictionWriter. The list grows with the data, and
    the second call of the constructor fails for a loader as plain as `DataLoader(dataset, 32)`.
    """
    if not any(isinstance(each, BasePredictionWriter) for each in vars(trainer)["callbacks"]):
        replace(trainer._data_connector, "_prepare_dataloader", lambda loader, **options: loader)
