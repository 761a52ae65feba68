"""The state of an object that has no `state_dict`, such as a sampler, read from its attributes."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...parallel.generators import KINDS, is_generator, set_state, state_of

State = dict[str, Any]  # by the attribute's path

_ATOMS = {type(None), bool, int, float, str}
_CONTAINERS = (list, tuple, set, dict)
_FOREIGN = (Trainer, LightningModule, LightningDataModule, DataLoader, Tensor)
_CODE = (type, ModuleType, FunctionType, MethodType)
_MOST_LEVELS, _MOST_MEMBERS = 8, 64


class AttributeState:
    """Covers random generators, and whatever numbers, arrays and lists have changed.

    Of a dataset it covers only the generators. `dataset` names one that is no `Dataset`.
    """

    def __init__(self, root: object, dataset: object = None) -> None:
        self._root, self._dataset = root, dataset
        self._at_first = self._values()

    def get(self) -> State:
        first = self._at_first
        values = self._values().items()
        changed = {path: it for path, it in values if path not in first or differ(it, first[path])}
        return changed | {path: state_of(it) for path, it in self.generators().items()}

    def set(self, state: State) -> None:
        generators, owners = self.generators(), {path: it for path, it, _ in self._owners()}
        for path, value in (self._at_first | state).items():
            owner, _, name = path.rpartition(".")
            if path in generators:
                set_state(generators[path], value)
            elif owner in owners:
                assign(vars(owners[owner]), name, copied(value))

    def _is_wanted(self, value: Any) -> bool:
        return value is not self._dataset or value is None

    def _looks_into(self, owner: object) -> bool:
        return True

    def _values(self) -> State:
        values = {}
        for path, owner, in_dataset in self._owners():
            for name, value in () if in_dataset else vars(owner).items():
                if self._is_wanted(value):
                    with suppress(TypeError):
                        values[f"{path}.{name}"] = copied(_unspecialised(value))
        return values

    def generators(self) -> dict[str, Any]:
        return {path: it for path, it, _ in self._reachable() if is_generator(it)}

    def _owners(self) -> Iterator[tuple[str, object, bool]]:
        return (each for each in self._reachable() if has_attributes(each[1]))

    def _reachable(self) -> Iterator[tuple[str, object, bool]]:
        """Yield each object with its path, and whether it is part of a dataset."""
        waiting, seen = deque([("", self._root, False)]), set()
        while waiting:
            path, owner, in_dataset = waiting.popleft()
            if id(owner) in seen or path.count(".") > _MOST_LEVELS:
                continue
            seen.add(id(owner))
            in_dataset |= owner is self._dataset or isinstance(owner, Dataset)
            members: Any = ()
            if type(owner) in _CONTAINERS and len(owner) <= _MOST_MEMBERS:  # type: ignore[arg-type]
                members = owner.items() if isinstance(owner, dict) else enumerate(owner)  # type: ignore[arg-type]
            elif has_attributes(owner) and self._looks_into(owner):
                members = list(vars(owner).items())
            yield path, owner, in_dataset
            waiting += ((f"{path}.{name}", member, in_dataset) for name, member in members)


def has_attributes(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, _FOREIGN + _CODE + KINDS)


def kept_generators(loader: Any) -> list[Any]:
    """Return those with which a loader, or its fetcher, may draw as it loads a batch."""
    parts = [getattr(loader, name, None) for name in ("dataset", "collate_fn")]
    found = AttributeState(parts, parts).generators().values()
    return list({id(each): each for each in found}.values())


def _unspecialised(value: Any) -> Any:
    return (
        list(value)
        if isinstance(value, deque)
        else dict(value)
        if isinstance(value, dict)
        else value
    )


def copied(value: Any) -> Any:
    """Copy plain data, and raise TypeError for anything else."""
    kind = type(value)
    if kind in _ATOMS or isinstance(value, np.generic):
        return value
    if kind is Tensor:
        return value.detach().clone()
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return {copied(name): copied(item) for name, item in value.items()}
    if kind in _CONTAINERS:
        return kind(value if set(map(type, value)) <= _ATOMS else map(copied, value))
    raise TypeError(kind)


def differ(first: Any, second: Any) -> bool:
    if type(first) is type(second) is dict:
        return first.keys() != second.keys() or any(differ(first[k], second[k]) for k in first)
    with suppress(ValueError, RuntimeError, TypeError):  # arrays of other shapes, or in a list
        if isinstance(first, Tensor | np.ndarray):
            return bool(first.shape != getattr(second, "shape", None) or (first != second).any())
        return bool(first != second)
    return True


def assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Write in place where that is possible, because a running `__iter__` may hold the old one."""
    old = attributes.get(name)
    if not differ(value, old):
        return
    if isinstance(old, list | deque) and isinstance(value, list):
        old.clear()
        old.extend(value)
    elif isinstance(old, dict) and isinstance(value, dict):
        old.clear()
        old.update(value)
    elif type(old) is type(value) is Tensor and old.is_shared() and old.shape == value.shape:
        old.copy_(value)  # which workers may watch
    else:
        attributes[name] = value.to(old.device) if type(old) is type(value) is Tensor else value
