"""Tell whether two processes hold the same batch, whatever it is made of."""

import hashlib
import io
import pickle
from typing import Any

import torch


def checksum(value: object) -> int | None:
    """Return None for a value that pickle can't take."""
    file = io.BytesIO()
    try:
        _ByValue(file).dump(value)
    except Exception:  # whatever the classes in it raise
        return None
    return int.from_bytes(hashlib.blake2b(file.getbuffer(), digest_size=7).digest())


class _ByValue(pickle.Pickler):
    """A tensor's own pickle holds the address of its memory."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # so it doesn't matter which equal values are one object

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
        return tuple, ((tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()),)
