"""Tell whether two processes hold the same batch, whatever it is made of."""

import hashlib
import io
import pickle
from typing import Any

import numpy as np
import torch

_SAMPLED_CELLS = 1021


def checksum(value: object, sampled: bool = False) -> int | None:
    """Return None for a value that pickle can't take. If `sampled`, large arrays cost little."""
    file = io.BytesIO()
    try:
        _ByValue(file, sampled).dump(value)
    except Exception:  # whatever the classes in it raise
        return None
    return int.from_bytes(hashlib.blake2b(file.getbuffer(), digest_size=7).digest())


class _ByValue(pickle.Pickler):
    """A tensor's own pickle holds the address of its memory."""

    def __init__(self, file: io.BytesIO, sampled: bool) -> None:
        super().__init__(file)
        self.fast = True  # so it doesn't matter which equal values are one object
        self._sampled = sampled

    def reducer_override(self, value: Any) -> Any:
        if self._sampled and isinstance(value, np.ndarray) and value.size > _SAMPLED_CELLS:
            return tuple, ((value.shape, value.flat[:: 1 + value.size // _SAMPLED_CELLS]),)
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        flat = value.detach().to_dense().reshape(-1)
        if self._sampled and len(flat) > _SAMPLED_CELLS:
            flat = flat[:: len(flat) // _SAMPLED_CELLS | 1]
        flat = flat.cpu().contiguous()
        return tuple, ((tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()),)
