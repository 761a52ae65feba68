"""Keep a large dataset from being copied into each worker that is not forked, or else name it."""

import mmap
import pickle
import sys
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, strided

from ...common.errors import Refusal
from ...common.planning.limits import free_memory, free_shared_memory
from ...common.planning.plan import Plan
from ..safeguards.alarm import Alarm

_WORTH_NAMING = 2**30  # bytes, of all copies together
_SHARING = "np.load(path, mmap_mode='r'), which all workers share"


def share_mapped_files() -> None:
    """Send a memory-mapped array to a new process by its file. pickle would send its contents."""
    for kind in (np.ndarray, np.memmap):
        reduction.register(kind, _reduce)


def _reduce(array: np.ndarray) -> Any:
    whole = _mapped_file(array) if context.get_spawning_popen() else None
    if whole is None:
        return array.__reduce__()
    file = whole.filename, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes
    start = array.ctypes.data - whole.ctypes.data
    layout = array.shape, array.dtype, start, array.strides
    return _map_again, (file, layout, type(array))


def _map_again(file: tuple[Any, ...], layout: tuple[Any, ...], kind: type[np.ndarray]) -> Any:
    (shape, dtype, start, strides), whole = layout, np.memmap(file[0], np.uint8, *file[1:])
    array = np.ndarray.__new__(kind, shape, dtype, whole, start, strides)
    if kind is np.memmap:
        vars(array).update(vars(whole))
    return array


def _mapped_file(array: np.ndarray) -> "np.memmap[Any, Any] | None":
    """Return the mapping that holds the array, if opening its file again gives the same bytes."""
    whole: Any = array if type(array) in (np.ndarray, np.memmap) and array.size else None
    while whole is not None and not isinstance(getattr(whole, "base", None), mmap.mmap):
        whole = getattr(whole, "base", None)
    if not (isinstance(whole, np.memmap) and whole.filename and whole.mode != "c"):
        return None
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_bytes() if sys.platform == "linux" else b""
        is_replaced = bytes(Path(whole.filename).resolve()) + b" (deleted)" in maps
        if not is_replaced and Path(whole.filename).stat().st_size >= whole.offset + whole.nbytes:
            return whole
    return None


def weigh_copies(parts: Iterable[tuple[str, object]], workers: int) -> None:
    """Refuse a dataset whose copies don't fit, and warn of large ones that do."""
    arrays, tensors = dict[str, int](), dict[int, tuple[int, str]]()
    for path, value in parts:
        if isinstance(value, np.ndarray) and _mapped_file(value) is None:
            arrays[path] = arrays.get(path, 0) + value.nbytes
        elif isinstance(value, pickle.PickleBuffer | bytearray):
            arrays[path] = arrays.get(path, 0) + memoryview(value).nbytes
        elif type(value) is Tensor and value.layout == strided and not value.is_shared():
            storage = value.untyped_storage()
            tensors[storage.data_ptr()] = storage.nbytes(), path
    # Only this rank's own need is certain, since the others may have taken theirs by now.
    moved, room = sum(size for size, _ in tensors.values()), free_shared_memory()
    if room is not None and moved > room:
        raise Refusal(
            f"{max(tensors.values())[1]} goes to the loader's workers through /dev/shm. The "
            f"dataset needs {_size(moved)} there, but only {_size(room)} is free.",
            f"a larger /dev/shm (Docker: --shm-size), num_workers=0, or {_SHARING}",
        )
    if (copied := workers * sum(arrays.values())) == 0:
        return
    ranks = plan.devices if (plan := Plan.current()) else 1
    largest, free = max(arrays, key=arrays.__getitem__), free_memory()
    problem = (
        f"{largest} is copied into each of {workers} loader worker(s). The dataset's copies "
        f"need {_size(copied)} for each rank, and {_size(free)} of memory is free."
    )
    fix = f"{_SHARING}; a tensor, which is shared too; or fewer workers"
    if copied > free:
        raise Refusal(problem, fix)
    if ranks * copied > min(_WORTH_NAMING, free // 2):
        Alarm("warn").warn("copied dataset", problem, fix, largest)


def _size(count: int) -> str:
    return f"{count / 2**20:,.0f} MB"
