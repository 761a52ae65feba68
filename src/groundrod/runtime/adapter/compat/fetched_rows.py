"""See which indices a DataLoader has asked its sampler for."""

from functools import cache
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from .loop_state import train_loaders
from .patching import replace

_latest: dict[int, Any] = {}  # iterators, by their sampler's id


@cache
def note_rows() -> None:
    """Wrap the one place that a batch's indices pass in this process, with or without workers."""
    stock = _BaseDataLoaderIter._next_index

    def next_index(iterator: Any) -> Any:
        indices = stock(iterator)  # type: ignore[no-untyped-call]
        _latest[id(iterator._index_sampler)] = iterator
        noted = vars(iterator).setdefault("noted_rows", {})
        noted.pop(iterator._num_yielded - 2, None)  # Lightning holds at most one batch back
        number = getattr(iterator, "_send_idx", iterator._num_yielded)
        noted[number] = list(indices) if isinstance(indices, list) else indices
        return indices

    replace(_BaseDataLoaderIter, "_next_index", next_index)


def fetched_rows(trainer: Trainer) -> list[tuple[Any, Any]]:
    """Return the dataset and the indices of the training batch, for each loader with a sampler."""
    ahead, found = len(getattr(trainer.fit_loop._data_fetcher, "batches", ())), []
    loaders = (it for it in train_loaders(trainer) if isinstance(it, DataLoader))
    sampled = {
        id(it._index_sampler): it for it in loaders if not isinstance(it.dataset, IterableDataset)
    }
    for key, it in list(_latest.items()):
        if (loader := sampled.get(key)) is None:
            del _latest[key]  # or its workers would live on
        else:
            rows = it.noted_rows.get(it._num_yielded - 1 - ahead)
            found += [] if rows is None else [(loader.dataset, rows)]
    return found
