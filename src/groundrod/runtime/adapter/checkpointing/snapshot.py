"""Copy a checkpoint into the host's memory, so that training can go on while it is written."""

import copy
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.planning.limits import free_memory
from .contents import converted

_WORTH_COPYING = 2**23  # bytes. A smaller checkpoint is written about as quickly.


class Snapshot:
    """The checkpoint as it is now. `copied` is false if it is small, or if no copy can be made."""

    def __init__(self, checkpoint: dict[str, Any], earlier: "Snapshot | None" = None) -> None:
        """Take over the memory of `earlier` if it is spent, since fresh memory is slow to fill.

        Otherwise share with it the memory of those tensors that have not changed since.
        """
        self.checkpoint, self.copied, self.spent = checkpoint, False, False
        self.blocks: list[Tensor] = []
        groups = _by_storage(checkpoint)
        size = sum(tensors[0].untyped_storage().nbytes() for tensors in groups)
        known, spent = (earlier.blocks, earlier.spent) if earlier else ([], False)
        free = free_memory() + spent * sum(map(len, known))
        if not _WORTH_COPYING <= size <= free // 2:
            return
        twins: dict[int, Tensor] = {}
        for tensors, old in zip(groups, chain(known, repeat(None)), strict=False):
            block = _block(tensors[0], old, spent)
            self.blocks.append(block)
            twins |= {id(tensor): _view(block, tensor) for tensor in tensors}
        with suppress(Exception):  # the user's objects can refuse a copy in any way
            self.checkpoint, self.copied = copy.deepcopy(checkpoint, twins), True


def _by_storage(checkpoint: dict[str, Any]) -> list[list[Tensor]]:
    """Group the ordinary tensors, so that tied weights stay tied. `deepcopy` takes the others."""
    groups: dict[object, list[Tensor]] = {}

    def note(value: Any) -> Any:
        if type(value) is Tensor and _is_ordinary(value):
            place = value.device, value.untyped_storage().data_ptr()
            groups.setdefault(place, []).append(value)
        return value

    converted(checkpoint, note)
    return list(groups.values())


def _is_ordinary(tensor: Tensor) -> bool:
    odd = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.requires_grad
    odd = odd or tensor.is_conj() or tensor.is_neg() or bool(vars(tensor))
    return tensor.layout == torch.strided and tensor.numel() > 0 and not odd


def _block(tensor: Tensor, known: Tensor | None, overwrite: bool) -> Tensor:
    """Return a copy of the bytes of the tensor's storage, in `known` where that can be."""
    source = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    if known is not None and len(known) == len(source):
        if overwrite:
            return known.copy_(source)
        word = torch.uint8 if len(source) % 8 else torch.int64
        if torch.equal(known.view(word), source.view(word).cpu()):
            return known
    # NumPy asks Linux for huge pages, which are filled more than twice as fast.
    return torch.from_numpy(np.empty(len(source), np.uint8)).copy_(source)


def _view(block: Tensor, like: Tensor) -> Tensor:
    view = block.new_empty(0, dtype=like.dtype)
    return view.set_(block.untyped_storage(), like.storage_offset(), like.shape, like.stride())
