"""Checkpoints whose sharded tensors each rank writes and reads for itself.

The file is the usual one, but has tensors without values in their places, and names a folder of
torch.distributed.checkpoint. That folder is complete before the file gets its name.
"""

import pickle
import secrets
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...common.storage.run_folder import SHARDS
from ...parallel import peers
from ..compat.modules import is_sharded

_PARTS = ("state_dict", "optimizer_states")
_METADATA = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_IN_METADATA = ("Metadata", "StorageMeta", "MetadataIndex", "TensorProperties", "_StorageInfo")
_IN_METADATA_TOO = ("StorageMetadata", "_MEM_FORMAT_ENCODING")


def _mapped(value: Any, change: Callable[[str, Tensor], Any], key: str) -> Any:
    if isinstance(value, Tensor):
        return change(key, value)
    if isinstance(value, list):
        return [_mapped(it, change, f"{key}/{number}") for number, it in enumerate(value)]
    if not isinstance(value, dict):
        return value
    result = value.copy()
    vars(result).update(vars(value)) if hasattr(value, "__dict__") else None  # a state_dict's
    result.update({name: _mapped(it, change, f"{key}/{name}") for name, it in value.items()})
    return result


def _with_tensors(
    checkpoint: dict[str, Any], change: Callable[[str, Tensor], Any]
) -> dict[str, Any]:
    parts = (it for it in _PARTS if it in checkpoint)
    return checkpoint | {it: _mapped(checkpoint[it], change, it) for it in parts}


def write(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Write this rank's shards, and return what belongs into the file. All ranks call this."""
    sharded: dict[str, Tensor] = {}

    def take(key: str, tensor: Tensor) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        sharded[key] = tensor
        return torch.empty(tensor.size(), dtype=tensor.dtype, device="meta")

    rest = _with_tensors(checkpoint, take)
    if not sharded:
        return checkpoint
    from torch.distributed import checkpoint as dcp

    name = peers.gather(f"{checkpoint['global_step']}-{secrets.token_hex(4)}")[0]
    try:
        dcp.save(sharded, checkpoint_id=path.parent / SHARDS / name, process_group=peers.group())
    except dcp.CheckpointException as error:  # which is no Exception
        raise next(iter(error.failures.values()))[0] from None
    return rest | {SHARDS: name}


def located(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    """Have each tensor without values know where they are."""
    if SHARDS not in checkpoint:
        return checkpoint
    folder = path.parent / SHARDS / Path(str(checkpoint[SHARDS])).name

    def mark(key: str, tensor: Tensor) -> Tensor:
        vars(tensor).update({SHARDS: (folder, key)} if tensor.is_meta else {})
        return tensor

    return _with_tensors(checkpoint, mark)


def are_there(checkpoint: dict[str, Any], path: Path) -> bool:
    if SHARDS not in checkpoint:
        return True
    folder = path.parent / SHARDS / Path(str(checkpoint[SHARDS])).name
    with suppress(Exception):  # damage raises many kinds
        pieces = _metadata(folder).storage_data.values()
        return all(
            (folder / it.relative_path).stat().st_size >= it.offset + it.length for it in pieces
        )
    return False


def whole(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return it with all of its values, as a run without shards would have saved it."""
    if SHARDS not in checkpoint:
        return checkpoint
    pairs = []

    def make_room(key: str, tensor: Tensor) -> Tensor:
        if SHARDS not in vars(tensor):
            return tensor
        pairs.append((room := torch.empty_like(tensor, device="cpu"), tensor))
        return room

    filled = _with_tensors(checkpoint, make_room)
    fill(pairs)
    return {key: it for key, it in filled.items() if key != SHARDS}


def fill(pairs: Iterable[tuple[Any, Tensor]]) -> None:
    """Give each tensor, sharded or not, the values of a saved one. No other rank takes part."""
    wanted: dict[Path, dict[str, Any]] = {}
    for target, saved in pairs:
        if place := vars(saved).get(SHARDS):
            wanted.setdefault(place[0], {})[place[1]] = target
        else:
            _copy_own_part(target, saved)
    for folder, targets in wanted.items():
        _read(folder, targets)


def _copy_own_part(target: Any, saved: Tensor) -> None:
    with torch.no_grad():
        if hasattr(target, "local_shards"):
            for shard in target.local_shards():
                place = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
                shard.tensor.copy_(saved[tuple(slice(at, at + size) for at, size in place)])
        elif is_sharded(target):
            distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
            target.copy_(
                distribute(saved, target.device_mesh, target.placements, src_data_rank=None)
            )
        else:
            target.copy_(saved)


def _read(folder: Path, targets: Mapping[str, Any]) -> None:
    from torch.distributed import checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            return _metadata(folder)

    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # that it has no group
        try:
            dcp.load({**targets}, storage_reader=Reader(folder), no_dist=True)
        except dcp.CheckpointException as error:
            raise next(iter(error.failures.values()))[0] from None


def _metadata(folder: Path) -> Any:
    with (folder / ".metadata").open("rb") as file:
        return _PlainMetadata(file).load()


class _PlainMetadata(pickle.Unpickler):
    """torch would unpickle whatever the file names, and it may be a stranger's."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):
            return Path
        is_known = module in _METADATA and name.endswith((*_IN_METADATA, *_IN_METADATA_TOO))
        is_known |= module == "torch" and (
            name == "Size" or type(vars(torch).get(name)) is torch.dtype
        )
        if "." in name or not (
            is_known or (module, name) == ("torch.serialization", "_get_layout")
        ):
            raise pickle.UnpicklingError(f"{module}.{name} has no place in it")
        return super().find_class(module, name)
