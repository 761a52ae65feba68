"""Find all that the user's code can keep between two calls, see what it changes, and undo that."""

import inspect
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from io import IOBase
from itertools import islice
from logging import Logger as TextLogger
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler
from torchmetrics import Metric

from ...common.user_code import is_foreign_hook, is_users_file, is_users_module
from ...parallel.changes import ARRAYS, ATOMS, MOST_MEMBERS, is_array
from ...parallel.generators import KINDS, is_generator
from ..compat.attributes import holds_data, is_weight, tables_of
from ..compat.loop_state import train_loaders, validation_loaders
from ..compat.trainer import callbacks_of
from .parts import MOST_BYTES, Array, Container, Generator, Part, Slot, Table

LOADING = (DataLoader, CombinedLoader, Sampler, Dataset)
_PASSED = (*ATOMS, *LOADING, type, ModuleType, Trainer, Logger, TextLogger, ProgressBar, Optimizer)
_MOST_BYTES_IN_ALL = 2**28


class Held:
    """A snapshot of the module, the user's callbacks, the data module and their files' globals.

    It leaves out what loads the data, and those states of `metrics` that can be merged. Without
    `copies` it is quick, but may miss an edit within an array, and can't restore one.
    """

    def __init__(self, owner: Trainer | LightningModule, copies: bool = True) -> None:
        self.metrics: dict[str, Metric] = {}
        self.files: dict[str, IOBase] = {}  # that are open for writing
        self.parts: list[Part] = []
        self.objects: dict[str, Any] = {}  # by the first path of each
        self._known: set[int] = set()
        self._tables: list[Table] = []  # in which batches may keep data
        self._functions: list[Any] = []
        roots, loaders = dict[str, object](model=owner), list[Any]()
        if isinstance(owner, Trainer):
            roots, loaders = _roots(owner), [*train_loaders(owner), *validation_loaders(owner)]
        self._seen = {id(it): it for each in loaders for it in (each, getattr(each, "dataset", 0))}
        self._copies, self.roots = copies, [*roots.values()]
        self._spare_bytes = _MOST_BYTES_IN_ALL * copies
        self._waiting = deque((it, Slot(None, key, roots, key), key) for key, it in roots.items())
        scopes: dict[Any, None] = {}
        while self._waiting:
            self._visit(*(found := self._waiting.popleft()))
            scopes[type(found[0])] = None
        self._kinds = [*scopes]
        # These come last, since an attribute is the better name for an object.
        taken = {*roots}
        for scope in {it: None for kind in scopes for it in _users_scopes(kind)}:
            name = scope.__name__
            while name in taken:  # by a callback of that class, or as for a file model.py
                name = f"{'class' if isinstance(scope, type) else 'module'} {name}"
            taken.add(name)
            self._add_table(scope, vars(scope), name, _is_special)
        while self._waiting:
            value, slot, path = self._waiting.popleft()
            kind = type(value)  # what a library keeps in a global of the user's is its own affair
            if (
                not hasattr(value, "__dict__")
                or issubclass(kind, _DATA)
                or any(_users_scopes(kind))
            ):
                self._visit(value, slot, path)

    def changed(self) -> list[Slot]:
        return [*{it.path: it for part in self.parts for it in part.changed()}.values()]

    def restore(self) -> list[Slot]:
        """Undo the changes, and return what is lost."""
        changed = ((part, slots) for part in self.parts if (slots := part.changed()))
        return [slots[0] for part, slots in changed if not part.restore()]

    @property
    def has_an_environment(self) -> bool:
        """Tell whether the code plays in one of Gymnasium's, which makes each rank's data."""
        return any(map(is_environment, self._kinds))

    def attributes(self) -> Iterator[Slot]:
        """Yield those that its objects have now."""
        return (it for table in self._tables for it in table.slots())

    def shows_its_state(self, owner: object) -> bool:
        """A library's object may keep its state in further ones, which only it understands."""
        if isinstance(owner, type | ModuleType | nn.Module) or any(_users_scopes(type(owner))):
            return True
        plain = (*ATOMS, *ARRAYS, *_CONTAINERS, *KINDS, FunctionType, nn.Module)
        values = getattr(owner, "__dict__", {}).values()
        return any(owner is it for it in self.roots) or all(isinstance(it, plain) for it in values)

    def data_slots(self) -> dict[str, Slot]:
        """Return the attributes that hold no code and no weight. An object has only its first."""
        slots = (it for table in self._tables for it in table.slots() if it.is_data())
        found: dict[Any, Slot] = {}
        for slot in slots:
            is_shared = issubclass(type(slot.get()), (*ARRAYS, list, dict, set, deque))
            found.setdefault(id(slot.get()) if is_shared else slot.path, slot)
        return {it.path: it for it in found.values()}

    def slot_at(self, path: str) -> Slot | None:
        owner, _, name = path.rpartition(".")
        return next((it.slot(name) for it in reversed(self._tables) if it.path == owner), None)

    def quick_parts(self, paths: Collection[str]) -> list[Part]:
        """Return the parts that show a change in any of `data_slots`, which have those paths."""
        inner = (it for it in self.parts if isinstance(it, Array | Container))
        tables = (
            it
            for it in self._tables
            if not isinstance(it.owner, type | ModuleType) or any(map(Slot.is_data, it.slots()))
        )
        return [*tables, *(it for it in inner if it.slot.path in paths)]

    @staticmethod
    def affordable(slots: dict[str, Slot], always: Collection[str]) -> Iterator[str]:
        """Yield those of which copies can be kept."""
        spare, sizes = _MOST_BYTES_IN_ALL, {path: _size(it.get()) for path, it in slots.items()}
        for path in slots:
            fits = sizes[path] <= (MOST_BYTES if path.startswith("data.") else spare)
            if fits or path in always:
                spare -= sizes[path]
                yield path

    def users_code(self) -> list[CodeType]:
        """Return the functions of all that it holds, but for torch's and Lightning's."""
        scopes = {it: None for kind in self._kinds for it in (kind, *_users_scopes(kind))}
        codes = [code for scope in scopes for code in code_of(scope)]
        return [*{*codes, *(it.__code__ for it in self._functions if _is_foreign_code(it))}]

    def _visit(self, value: Any, slot: Slot, path: str) -> None:
        kind = type(value)  # for `isinstance` would wake a proxy
        if not issubclass(kind, ATOMS) and id(value) not in self._known:
            self._known.add(id(value))
            self.objects[path] = value
        if issubclass(kind, _PASSED) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        members: Iterable[tuple[Any, Any]] = ()
        if issubclass(kind, Tensor | np.ndarray):
            self._add_array(value, slot)
        elif issubclass(kind, KINDS):
            wanted = self._spare_bytes and is_generator(value)
            self.parts += [Generator(value, slot)] if wanted else []
        elif issubclass(kind, _CONTAINERS):
            self.parts += [] if issubclass(kind, tuple) else [Container(value, slot, self._copies)]
            members = value.items() if issubclass(kind, dict) else enumerate(value)
        elif issubclass(kind, IOBase):
            with suppress(ValueError, OSError):  # it is closed, or in memory
                if value.writable() and value.fileno() > 2:
                    self.files[slot.path] = value
        elif issubclass(kind, FunctionType | MethodType | partial):
            members = enumerate(_bound_in(value))
            self._functions.append(value)
        elif not issubclass(kind, AbstractContextManager):  # a lock, a connection, a tracker's run
            if Metric in kind.__mro__:
                self.metrics[path] = value
            for table, passed in tables_of(value):
                self._add_table(value, table, path, passed)
        for key, member in islice(members, MOST_MEMBERS):
            if not issubclass(type(member), ATOMS):
                self._waiting.append((member, slot, f"{path}[{key!r}]"))

    def _add_table(self, owner: object, values: Any, path: str, passed: Any) -> None:
        self.parts.append(table := Table(owner, values, path, passed))
        if holds_data(owner, values) and not path.startswith("schedulers"):
            self._tables.append(table)
        self._waiting += ((it.get(), it, it.path) for it in table.slots())

    def _add_array(self, array: Any, slot: Slot) -> None:
        if isinstance(array, Tensor):
            if is_lazy(array) or array.layout != torch.strided or array.is_nested or array.is_meta:
                return
            wanted = not is_weight(array) and not array.is_quantized
        else:
            wanted = array.flags.writeable
        copied = wanted and array.nbytes <= min(MOST_BYTES, self._spare_bytes - 1)
        self._spare_bytes -= array.nbytes * copied
        self.parts.append(Array(array, slot, copied))


_CONTAINERS = (list, deque, set, dict, tuple)
_DATA = (*_CONTAINERS, Tensor, IOBase, FunctionType, Metric)


def is_environment(kind: type) -> bool:
    return any(
        it.__module__.startswith(("gym.", "gymnasium.")) and it.__name__.endswith("Env")
        for it in kind.__mro__
    )


@cache
def code_of(scope: Any) -> frozenset[CodeType]:
    """Return the methods of a class, or the functions of a Python module."""
    members = (it for each in getattr(scope, "__mro__", [scope]) for it in vars(each).values())
    functions: Iterable[Any] = (it.fget if type(it) is property else it for it in members)
    unwrapped = (inspect.unwrap(it) for it in functions if type(it) in (FunctionType, staticmethod))
    return frozenset(it.__code__ for it in unwrapped if _is_foreign_code(it))


def _is_foreign_code(function: Any) -> bool:
    is_torchs = str(getattr(function, "__module__", "")).startswith("torch.nn.modules.module")
    return hasattr(function, "__code__") and is_foreign_hook(function) and not is_torchs


def _size(value: Any) -> int:
    """Return about how many bytes a copy takes. A member's time counts as a kilobyte."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        members = value.values() if issubclass(kind, dict) else value
        length = 0 if issubclass(kind, tuple) else len(value)  # which is not copied
        return 1024 * length + sum(map(_size, islice(members, MOST_MEMBERS * bool(length))))
    return value.nbytes if is_array(value) else 0


def _roots(trainer: Trainer) -> dict[str, object]:
    roots = {"model": trainer.lightning_module, "data": vars(trainer).get("datamodule")}
    for callback in callbacks_of(trainer):
        name = type(callback).__name__
        if is_foreign_hook(type(callback)):
            roots[f"{name}[{len(roots)}]" if name in roots else name] = callback
    roots["param_groups"] = [it for each in trainer.optimizers for it in each.param_groups]
    return roots | {"schedulers": [it.scheduler for it in trainer.lr_scheduler_configs]}


def _users_scopes(kind: type) -> Iterator[Any]:
    """Yield the classes of the user's that this one is, and the Python modules that define them."""
    for base in kind.__mro__:
        if is_users_module(base.__module__):
            yield from (base, sys.modules[base.__module__])


def _is_special(name: str) -> bool:
    return name.startswith("__")


def _bound_in(function: Any) -> Iterator[Any]:
    """Yield what a hook can reach besides its arguments."""
    if isinstance(function, partial):
        yield from (function.func, *function.args, *function.keywords.values())
    elif isinstance(function, MethodType):
        yield function.__self__ if is_foreign_hook(type(function.__self__)) else None
    elif is_users_file(function.__code__.co_filename):
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield cell.cell_contents
