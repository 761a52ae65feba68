"""Prepare the workers of every loader in a run, the user's plain ones too."""

import os
import signal
import threading
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...common.processes import ignore_terminal
from ...parallel.checksum import checksum
from ...parallel.random_streams import seed_stream
from ...parallel.readers import StreamSeed
from ..compat.debugger import allow_debuggers
from ..compat.loaders import (
    copy_of,
    keep_errors_whole,
    seed_each_fetch,
    seed_fetches_of_this_worker,
)
from ..safeguards import boundary
from .attribute_state import kept_generators
from .copies import weigh_copies
from .own_files import reopen_inherited
from .stream_marks import WorkersMarks

_GRACE_SECONDS = 12


def has_planned_workers(loader: DataLoader[Any]) -> bool:
    """Tell whether `loader()` has made it, with the start method of the plan."""
    return getattr(loader.worker_init_fn, "func", None) is seed_worker


def users_worker_init(loader: DataLoader[Any]) -> Callable[[int], None] | None:
    init: Any = loader.worker_init_fn
    return init.args[-1] if has_planned_workers(loader) else init  # type: ignore[no-any-return]


def with_workers(loader: object, count: int) -> object:
    """Return a copy of the loader with that many workers, unless its batches depend on them.

    Each worker would repeat a stream, and the user's `worker_init_fn` may be what opens the data.
    """
    if not isinstance(loader, DataLoader) or loader.num_workers == count:
        return loader
    if isinstance(loader.dataset, IterableDataset) or (not count and users_worker_init(loader)):
        return loader
    if count:
        return copy_of(loader, num_workers=count, prefetch_factor=loader.prefetch_factor or 2)
    return copy_of(loader, num_workers=0, prefetch_factor=None, persistent_workers=False, timeout=0)


def prepare_workers(
    loader: object, rank: int, seed: StreamSeed | None = None, marks: WorkersMarks | None = None
) -> None:
    """The last two are a stream's."""
    pickled = boundary.check_loader(loader)
    if isinstance(loader, DataLoader) and loader.num_workers:
        weigh_copies(pickled, loader.num_workers)
        init: Any = loader.worker_init_fn
        init = init.args[-1] if getattr(init, "func", None) is _start_worker else init
        forks = boundary.start_method_of(loader) == "fork"
        seed = seed and seed.share()
        loader.worker_init_fn = partial(_start_worker, rank, seed, marks, forks, init)


def without_repeating_workers(loader: DataLoader[Any], rank: int) -> DataLoader[Any]:
    """Leave a stream one worker, if with the same random numbers all give the same batch."""
    if loader.num_workers < 2:
        return loader
    trial = copy_of(loader, persistent_workers=False, prefetch_factor=1, pin_memory=False)
    trial.generator = torch.Generator()
    prepare_workers(trial, rank, StreamSeed())
    firsts = [checksum(batch) for batch in islice(trial, loader.num_workers)]
    repeats = len(firsts) == loader.num_workers and len(set(firsts)) == 1 and None not in firsts
    return copy_of(loader, num_workers=1) if repeats else loader


def _start_worker(
    rank: int,
    seed: StreamSeed | None,
    marks: WorkersMarks | None,
    forked: bool,
    users_init: Callable[[int], None] | None,
    worker: int,
) -> None:
    ignore_terminal()
    signal.signal(signal.SIGTERM, _exit_later)
    keep_errors_whole()
    allow_debuggers()
    if forked and (info := get_worker_info()):
        reopen_inherited({"dataset": info.dataset})
    seed_worker(rank, users_init, worker)
    seed_each_fetch(kept_generators)
    if marks and (info := get_worker_info()):
        marks.start(info.dataset, worker)
    seed_fetches_of_this_worker(seed, marks.before_turn if marks else None)


def seed_worker(rank: int, users_init: Callable[[int], None] | None, worker: int) -> None:
    # torch seeds a worker from its rank's generator, in which the ranks may still agree.
    seed_stream(torch.initial_seed(), rank, worker)
    if users_init:
        users_init(worker)


def _exit_later(number: int, frame: object) -> None:
    """Outlast a SIGTERM to every process, because the rank needs its workers until it has saved."""
    timer = threading.Timer(_GRACE_SECONDS, os._exit, [128 + number])
    timer.daemon = True
    timer.start()
