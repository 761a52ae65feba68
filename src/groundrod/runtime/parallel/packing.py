"""Pickle a value with many small tensors quickly, and without naming a device."""

import io
import pickle
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

Packed = tuple[bytes, dict[tuple[torch.dtype, bool], Tensor]]
_HOST = torch.device("cpu")


def pack(value: object) -> Packed:
    packer = _Packer(file := io.BytesIO())
    packer.dump(value)
    return file.getvalue(), {kind: torch.cat(it).cpu() for kind, it in packer.flat.items()}


def unpack(packed: Packed, device: torch.device) -> Any:
    """Tensors that were on an accelerator come to `device`."""
    with torch.inference_mode(False):
        flat = {kind: it.to(device) if kind[1] else it for kind, it in packed[1].items()}
        unpickler = pickle.Unpickler(io.BytesIO(packed[0]))

        def tensor(place: tuple[Any, int, torch.Size]) -> Tensor:
            kind, start, shape = place
            return flat[kind][start : start + shape.numel()].reshape(shape).clone()

        unpickler.persistent_load = tensor  # type: ignore[method-assign]
        return unpickler.load()


def load_here(pickled: bytes) -> Any:
    """Unpickle, with another GPU's tensors on this rank's. torch would start CUDA on that one."""
    return _OnOwnGpu(io.BytesIO(pickled)).load()


class _OnOwnGpu(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_storage = (module, name) == ("torch.storage", "_load_from_bytes")
        return _load_storage if is_storage else super().find_class(module, name)


def _load_storage(saved: bytes) -> Any:
    def place(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else None  # None leaves it to torch

    return torch.load(io.BytesIO(saved), place, weights_only=False)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.flat: dict[Any, list[Tensor]] = defaultdict(list)
        self._sizes: dict[Any, int] = defaultdict(int)

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
            return None
        kind = value.dtype, value.device != _HOST
        self.flat[kind].append(value.detach().reshape(-1))
        self._sizes[kind] += value.numel()
        return kind, self._sizes[kind] - value.numel(), value.shape
