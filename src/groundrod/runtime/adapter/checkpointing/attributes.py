"""Let a changed setting beat the value that a checkpoint restores in an attribute, or refuse it.

A checkpoint keeps a checksum of each attribute as the task and the callbacks were made. One that is
made differently under the new settings, and that the checkpoint then overwrites, is at stake.
"""

import copy
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn.parameter import is_lazy

from ...common.config.origins import Origins
from ...common.errors import Refusal
from ...common.project import RUNTIME
from ..compat.modules import buffers_of

_MOST_VALUES = 256  # of a larger tensor, so many are sampled
_UNKNOWN = -1  # no checksum is negative
_SIMPLE = (bool, int, float, str, type(None))

Change = tuple[Any, Any]  # a setting's value then and now


@dataclass(frozen=True)
class _Slot:
    table: MutableMapping[str, Any]
    name: str
    section: str  # of the config, whose settings may have made it

    @property
    def value(self) -> Any:
        return self.table.get(self.name)

    def put(self, value: Any) -> None:
        if isinstance(self.value, Tensor) and isinstance(value, Tensor):
            self.value.detach().copy_(value)
        else:
            self.table[self.name] = copy.deepcopy(value)


class Attributes:
    """Make it before the checkpoint is loaded. `then` is None for one without checksums."""

    def __init__(
        self,
        trainer: Trainer,
        then: Mapping[str, int] | None,
        changes: Mapping[str, Change],
        origins: Origins,
    ) -> None:
        self._trainer, self._changes, self._origins = trainer, changes, origins
        slots = dict(_slots(trainer))
        found = {path: _checksum(slot.value) for path, slot in slots.items()}
        self.checksums = {path: it for path, it in found.items() if it is not None}
        if then is None:  # all that can be told is an attribute with a setting's name and value
            named = {(key.rpartition(".")[2], _checksum(it[1])) for key, it in changes.items()}
            then = {k: _UNKNOWN for k, it in slots.items() if (it.name, found[k]) in named}
        self._then = then
        self._differing = {
            path: slots[path].value if _is_large(slots[path].value) else _copy(slots[path].value)
            for path, now in self.checksums.items()
            if changes and then.get(path, now) != now
        }

    def given_anew(self) -> set[tuple[int, str]]:
        """Return those that a changed setting has set, by their table's id and their name."""
        given = {_checksum(new) for _, new in self._changes.values()}
        slots = (it for it in _slots(self._trainer) if it[0] in self._differing)
        return {(id(it.table), it.name) for path, it in slots if self.checksums[path] in given}

    def settle(self) -> None:
        """Call this whenever the checkpoint has been loaded."""
        slots = dict(_slots(self._trainer)) if self._differing else {}
        for path in (it for it in self._differing if it in slots):
            slot, then, now = slots[path], self._then[path], self.checksums[path]
            if (loaded := _checksum(slot.value)) == now:
                continue
            keys = [key for key, (_, new) in self._changes.items() if _checksum(new) == now]
            if keys and then in (loaded, _UNKNOWN) and not _is_large(slot.value):
                slot.put(self._differing[path])
                continue
            # A counter, or a name that is new in each launch, owes nothing to the settings.
            made = isinstance(slot.value, Tensor) or (
                loaded == then and not isinstance(slot.value, str)
            )
            near = [it for it in self._changes if made and it.startswith(slot.section)]
            if keys := keys or near:
                labels = " or ".join(map(self._origins.label, keys))
                raise Refusal(
                    f"{labels} can't change when the run goes on: {path} is now made differently, "
                    "but the checkpoint puts the run's own value back.",
                    "leaving that as it was, or a new run",
                )


def _slots(trainer: Trainer) -> Iterator[tuple[str, _Slot]]:
    owners: dict[str, Any] = dict(trainer.lightning_module.named_modules(prefix="model"))
    owners |= {"data": data} if (data := getattr(trainer, "datamodule", None)) else {}
    for callback in vars(trainer)["callbacks"]:
        if not type(callback).__module__.startswith(RUNTIME):
            owners[f"callbacks.{callback.state_key}"] = callback
    sharded = trainer.strategy.restore_checkpoint_after_setup
    for path, owner in owners.items():
        tables = [vars(owner), vars(owner).get("_hparams")]
        tables += [] if sharded else [vars(owner).get("_parameters")]
        tables += [buffers_of(owner)] if isinstance(owner, torch.nn.Module) else []
        for table in (it for it in tables if isinstance(it, dict)):
            inside = ".hparams" if table is vars(owner).get("_hparams") else ""
            for name in table:
                yield f"{path}{inside}.{name}", _Slot(table, name, path.partition(".")[0])


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > _MOST_VALUES


def _copy(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _checksum(value: Any) -> int | None:
    """Give a number the same checksum in any type, and in a tensor. None is for other objects."""
    if isinstance(value, Tensor):
        ordinary = type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided
        if not ordinary or is_lazy(value) or value.is_meta or value.is_quantized or value.is_nested:
            return None
        places = torch.arange(0, value.numel(), 1 + value.numel() // _MOST_VALUES)
        sample = value.detach()[torch.unravel_index(places, value.shape)] if value.ndim else value
        value = (sample.abs() if sample.is_complex() else sample).detach().cpu().float().tolist()
    items = value if type(value) in (list, tuple) else [value]
    if len(items) > _MOST_VALUES or not all(isinstance(it, _SIMPLE) for it in items):
        return None
    with np.errstate(over="ignore"):
        texts = [np.float32(it) if isinstance(it, int | float) else it for it in items]
    return zlib.crc32(" ".join(map(str, texts)).encode(errors="replace"))
