"""A patch of how torch sends a tensor's memory to a process that is being spawned."""

from multiprocessing import context, reduction
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_storage


def keep_sent_storages() -> None:
    """A tensor that is made only to be pickled, such as a Generator's state, would die too soon.

    Its file would be closed before the process starts, which fails with "bad value(s) in
    fds_to_keep", or with another tensor's memory in its place.
    """
    reduction.register(torch.UntypedStorage, _reduce)


def _reduce(storage: torch.UntypedStorage) -> Any:
    if (starting := context.get_spawning_popen()) is not None:
        vars(starting).setdefault("storages", []).append(storage)
    return reduce_storage(storage)
