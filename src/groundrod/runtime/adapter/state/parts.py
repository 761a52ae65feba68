"""The kinds of things that can change in place. Each remembers how it was, and can go back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import is_
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...parallel import generators
from ...parallel.changes import ARRAYS, ATOMS, MISSING, MOST_MEMBERS, Before, equal
from ..compat.attributes import is_buffer, is_saved, set_on_a_class, version_of
from ..safeguards.drift import fingerprint

MOST_BYTES = 2**24  # of an array that is copied


@dataclass(frozen=True, eq=False)
class Slot:
    """An attribute of an object, a class or a Python module."""

    owner: object
    name: str
    table: Any  # that holds it under this name
    path: str

    def get(self) -> Any:
        return self.table.get(self.name, MISSING)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, type):
            set_on_a_class(self.owner, self.name, value)
        elif value is MISSING:
            self.table.pop(self.name, None)
        else:
            self.table[self.name] = value

    def refill(self, value: Any) -> None:
        """A hook may know a list or a dict by another name."""
        if isinstance(old := self.get(), dict) and isinstance(value, dict):
            old.update(value)
        elif isinstance(old, list) and isinstance(value, list):
            old[:] = value
        else:
            self.set(value)

    @property
    def is_buffer(self) -> bool:
        return is_buffer(self.owner, self.table)

    @property
    def is_saved(self) -> bool:
        return self.is_buffer and is_saved(self.owner, self.name)

    def is_data(self) -> bool:
        value = self.get()
        return value is not MISSING and not (
            callable(value) or issubclass(type(value), (nn.Parameter, ModuleType))
        )

    def before(self, added_to: bool = False) -> Before:
        value = self.get()
        if value is MISSING:
            return self.at_first()
        return Before(value, added_to)

    def at_first(self) -> Before:
        """Return what it is until the object has a value of its own."""
        default = getattr(type(self.owner), self.name, MISSING)
        return Before(default if isinstance(default, ATOMS) else MISSING)

    def trace(self) -> Any:
        value = self.get()
        return fingerprint(torch.as_tensor(value)) if isinstance(value, ARRAYS) else None


class Part(Protocol):
    def renew(self) -> None: ...
    def changed(self) -> list[Slot]: ...

    def restore(self) -> bool:
        """Return whether that was possible."""


class Table:
    def __init__(
        self, owner: object, table: Mapping[str, Any], path: str, passed: Callable[[str], bool]
    ) -> None:
        self.owner, self._table, self.path, self._passed = owner, table, path, passed
        self.renew()

    def renew(self) -> None:
        self._then = dict(self._table)

    def slot(self, name: str) -> Slot:
        return Slot(self.owner, name, self._table, f"{self.path}.{name}")

    def slots(self) -> list[Slot]:
        return [self.slot(it) for it in self._table if not self._passed(it)]

    def changed(self) -> list[Slot]:
        now, then = self._table, self._then
        if len(now) == len(then) and all(map(is_, now.values(), then.values())):
            return []
        pairs = ((it, then.get(it, MISSING), now.get(it, MISSING)) for it in then | dict(now))
        return [
            self.slot(it) for it, a, b in pairs if not (a is b or _same(a, b) or self._passed(it))
        ]

    def restore(self) -> bool:
        for slot in self.changed():
            slot.set(self._then.get(slot.name, MISSING))
        return True


class Container:
    """A long one that is not `copied` is known by its length."""

    def __init__(self, items: Any, slot: Slot, copied: bool) -> None:
        self._items, self.slot, self._copied = items, slot, copied
        self.renew()

    def renew(self) -> None:
        self._then = self._members()

    def _members(self) -> list[Any]:
        items = self._items
        if not self._copied and len(items) > MOST_MEMBERS:
            return [len(items)]
        return [*items, *items.values()] if isinstance(items, dict) else list(items)

    def changed(self) -> list[Slot]:
        now, then = self._members(), self._then
        same = len(now) == len(then) and (all(map(is_, now, then)) or all(map(_same, now, then)))
        return [] if same else [self.slot]

    def restore(self) -> bool:
        items, then = self._items, self._then
        items.clear()
        if isinstance(items, dict):
            for key, value in zip(then, then[len(then) // 2 :], strict=False):
                items[key] = value
        elif isinstance(items, set):
            items.update(then)
        else:
            items.extend(then)
        return True


class Array:
    """One that is not copied is known by torch's count of edits, or by a sample of its values."""

    def __init__(self, array: Any, slot: Slot, copied: bool) -> None:
        self._array, self.slot, self._copied = array, slot, copied
        self.renew()

    def renew(self) -> None:
        self._then = self._now(copy=True)

    def _now(self, copy: bool = False) -> Any:
        array = self._array
        if isinstance(array, Tensor):
            return (
                (array.detach().clone() if copy else array) if self._copied else version_of(array)
            )
        return array.flat[:: 1 if self._copied else 1 + array.size // 1000]

    def changed(self) -> list[Slot]:
        return [] if equal(self._now(), self._then) else [self.slot]

    def restore(self) -> bool:
        if self._copied and isinstance(self._array, Tensor):
            self._array.data = self._then
        elif self._copied:
            self._array.flat = self._then
        return self._copied


class Generator:
    def __init__(self, generator: Any, slot: Slot) -> None:
        self._generator, self._slot = generator, slot
        self.renew()

    def renew(self) -> None:
        self._then = generators.state_of(self._generator)

    def changed(self) -> list[Slot]:
        return [] if equal(generators.state_of(self._generator), self._then) else [self._slot]

    def restore(self) -> bool:
        generators.set_state(self._generator, self._then)
        return True


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) in ATOMS and first == second)
