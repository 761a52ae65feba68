"""What reading a stream changes in the objects that make it up."""

import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from types import BuiltinMethodType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ...common.containers import as_builtin
from ...common.user_code import is_users_module
from ...parallel.changes import MISSING
from ...parallel.checksum import checksum
from .attribute_state import AttributeState, State, assign, copied, differ, has_attributes

_MOST_BYTES, _MOST_MEMBERS = 2**20, 2**12
_FEW, _ATOMS = 32, {type(None), bool, int, float, str}
_CONTAINERS = (list, tuple, set, dict, deque)


class StreamAttributes(AttributeState):
    """Covers the objects that a loader, or a dataset, consists of as this is made."""

    def __init__(self, source: object) -> None:
        parts = [source.dataset, source.collate_fn] if isinstance(source, DataLoader) else [source]
        self._root, self._dataset = parts, None
        found = ((path, it) for path, it, _ in self._reachable() if has_attributes(it))
        self._objects = {path: it for path, it in found if self._looks_into(it)}
        if isinstance(source, DataLoader) and type(source) is not DataLoader:
            self._objects["loader"] = source
        super().__init__(self._root)
        self._then = self._now()
        self._near = [
            (path, vars(it))
            for path, it in self._objects.items()
            if path == ".0" or is_users_module(type(it).__module__)
        ]
        self._samples = {
            path: _sample(it) for path, it in self._then.items() if path not in self._at_first
        }

    def _looks_into(self, owner: object) -> bool:
        is_pythons = type(owner).__module__.partition(".")[0] in sys.stdlib_module_names
        is_data = isinstance(owner, SimpleNamespace | partial) or not is_pythons
        return (is_data or type(owner).__module__ == "__main__") and not isinstance(
            owner, nn.Module
        )

    def _owners(self) -> Iterator[tuple[str, object, bool]]:
        return ((path, it, False) for path, it in self._objects.items())

    def _is_wanted(self, value: Any) -> bool:
        return _size(value) <= _MOST_BYTES

    def _now(self) -> dict[str, Any]:
        tables = self._objects.items()
        return {f"{path}.{name}": it for path, each in tables for name, it in [*vars(each).items()]}

    def changed(self) -> list[str]:
        now, values, first = self._now(), self._values(), self._at_first
        return [
            path
            for path, it in now.items()
            if (
                differ(values[path], first[path])
                if path in values and path in first
                else it is not self._then.get(path, MISSING)
            )
        ]

    def get(self) -> State:
        """A flag may say that an object has been made, which it must be again."""
        values, changed = self._values(), self.changed()
        making = {it.rpartition(".")[0] for it in changed if it not in values}
        flags = {it for it in changed if type(values.get(it)) is bool}
        flags = {it for it in flags if it.rpartition(".")[0] in making}
        return {it: values[it] for it in changed if it in values and it not in flags}

    def set(self, state: State) -> None:
        for path, value in state.items():
            owner, _, name = path.rpartition(".")
            if owner in self._objects:
                assign(vars(self._objects[owner]), name, copied(value))

    def undo(self, paths: Collection[str] | None = None) -> None:
        for path in self.changed() if paths is None else paths:
            owner, _, name = path.rpartition(".")
            (table := vars(self._objects[owner])).pop(name, None)
            if path in self._then:
                table[name] = self._then[path]
            if path in self._at_first:
                assign(table, name, copied(self._at_first[path]))

    def glance(self) -> dict[tuple[str, str], Any]:
        """Return the small values that a hook may set. It is quick enough for each batch."""
        found: dict[tuple[str, str], Any] = {}
        for path, table in self._near:
            for name, value in [*table.items()]:
                if type(value) in _ATOMS:
                    found[path, name] = value
                elif _size(value, _FEW) <= 8 * _FEW:
                    with suppress(TypeError):
                        found[path, name] = copied(value)
        return found

    def edits_since(self, then: dict[tuple[str, str], Any]) -> State:
        now = self.glance().items()
        old = ((key, it, then.get(key, MISSING)) for key, it in now)
        return {".".join(key): it for key, it, was in old if it is not was and differ(it, was)}

    def iterators(self) -> list[Any]:
        """Return those that it holds now, and whose place no attribute shows."""
        held = (it for _, it, _ in self._reachable() if hasattr(type(it), "__next__"))
        return [it for it in held if not self._looks_into(it)]

    def has_unsaved_edits(self) -> bool:
        """Tell whether reading has reordered such a thing as a long list."""
        return any(_sample(self._then[path]) != it for path, it in self._samples.items())

    def reaches(self, objects: Collection[int]) -> bool:
        found: Iterator[Any] = (it for _, it, _ in self._reachable())
        bound = MethodType, BuiltinMethodType
        return any(id(it.__self__ if type(it) in bound else it) in objects for it in found)


def _size(value: Any, most: int = _MOST_MEMBERS) -> float:
    if isinstance(value := as_builtin(value), _CONTAINERS):
        members = value.values() if isinstance(value, dict) else value
        with suppress(RecursionError):
            return inf if len(value) > most else sum(8 + _size(it, most) for it in members)
        return inf
    return value.nbytes if type(value) is np.ndarray or _is_dense(value) else 0


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and not value.is_sparse


def _sample(value: Any) -> Any:
    if type(value) is list:
        return [*map(id, value[:: 1 + len(value) // 64])]
    return checksum(value, sampled=True) if type(value) is np.ndarray or _is_dense(value) else None
