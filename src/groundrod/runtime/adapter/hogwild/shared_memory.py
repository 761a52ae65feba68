"""Put tensors in CPU memory that all workers share."""

import pickle
from collections.abc import Sequence
from multiprocessing import current_process
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, distributed

from ...common.errors import Refusal
from ...common.planning.limits import free_shared_memory
from ...parallel import peers

_CACHE_LINE = 64


def share(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return shared copies of rank 0's tensors. All workers call this together.

    torch's shared memory is private to the user, and goes when its last holder does. There is
    one block per dtype, because each block holds a file descriptor.
    """
    sizes: dict[torch.dtype, int] = {}
    offsets = []
    for tensor in tensors:
        offsets.append(sizes.get(tensor.dtype, 0))
        per_line = _CACHE_LINE // tensor.element_size()
        sizes[tensor.dtype] = offsets[-1] + (tensor.numel() // per_line + 1) * per_line

    rank, workers = distributed.get_rank(), distributed.get_world_size()
    handles: list[Any] = [None] * workers
    if rank == 0:
        blocks = _allocate(sizes)
        handles[0] = bytes(current_process().authkey)
        handles[1:] = [bytes(ForkingPickler.dumps(blocks)) for _ in range(1, workers)]  # single use
    distributed.broadcast_object_list(handles, group=peers.group())
    if rank > 0:
        blocks = _receive(handles[rank], key=handles[0])

    shared = []
    for tensor, offset in zip(tensors, offsets, strict=True):
        strides = torch.empty_like(tensor, device="meta").stride()  # keeps channels_last
        shared.append(blocks[tensor.dtype].as_strided(tensor.shape, strides, offset))
        if rank == 0:
            shared[-1].copy_(tensor.detach())
    distributed.barrier(peers.group())
    return shared


def _receive(handle: bytes, key: bytes) -> Any:
    """Rank 0 asks for its own key, which only workers with a common parent have inherited."""
    process = current_process()
    own, process.authkey = process.authkey, key
    try:
        return pickle.loads(handle)
    finally:
        process.authkey = own


def _allocate(sizes: dict[torch.dtype, int]) -> dict[torch.dtype, Tensor]:
    needed = sum(dtype.itemsize * size for dtype, size in sizes.items())
    problem = f"hogwild needs {needed / 2**20:.1f} MB more of shared memory"
    fix = "a larger /dev/shm (Docker: --shm-size), or trainer.strategy=ddp"
    # Checked first, because writing beyond a full /dev/shm is a bus error, not an exception.
    if (free := free_shared_memory()) is not None and free < needed:
        raise Refusal(f"{problem}, but /dev/shm has {free / 2**20:.1f} MB free.", fix)
    try:
        return {
            dtype: torch.empty(size, dtype=dtype, device="cpu").share_memory_()
            for dtype, size in sizes.items()
        }
    except RuntimeError as error:
        raise Refusal(f"{problem}, and did not get it: {error}", fix) from None
