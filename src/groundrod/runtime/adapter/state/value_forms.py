"""Turn an attribute's value into data that loads with `weights_only=True`, and back.

A form is an atom, or `(kind, place, content)`. `place` is the path at which the object was as
training began, if it was there: it is then filled in place, since other objects may hold it too.
This is part of the run format. Reading it calls nothing that a file names.
"""

import copyreg
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from enum import Enum
from itertools import chain
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...common.containers import as_builtin
from ...common.user_code import is_users_module
from ...parallel import generators
from ...parallel.changes import MOST_MEMBERS
from ...parallel.checksum import checksum
from ..compat.attributes import version_of
from ..safeguards.drift import fingerprint

MOST_BYTES = 2**28  # of one attribute, apart from the weights of a model in it
_BYTES_OF_A_MEMBER = 2**11  # for the time that it takes
_ATOMS = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_OF_A_PLACE = ("same", "state", "view", "id")
_SEQUENCES = (list, tuple, set, frozenset, deque)
_KINDS: dict[str, Any] = {
    it.__name__: it
    for it in (
        *(*_SEQUENCES, dict, OrderedDict, Counter, defaultdict, int, float, str),
        *(SimpleNamespace, Namespace, *generators.KINDS[2:]),
    )
}


class Unsavable(Exception):
    """Its arguments are the object at fault, and what to call that."""


class Forms:
    """`objects` are all that the user's code held as training began, by their paths.

    Those that are `saved_elsewhere`, by their ids, are only referred to.
    """

    def __init__(self, objects: Mapping[str, Any], saved_elsewhere: set[int]) -> None:
        self._objects, self._elsewhere = objects, saved_elsewhere
        self._places = {id(it): path for path, it in objects.items()}
        self._classes = {*map(type, objects.values())}

    def has_own_state(self, value: Any) -> bool:
        """Tell whether it is such a thing as a callback's average of the model."""
        methods = (hasattr(type(value), it) for it in ("state_dict", "load_state_dict"))
        return id(value) in self._places and id(value) not in self._elsewhere and all(methods)

    def trace(self, value: Any, of_a_buffer: bool = False, within: tuple[int, ...] = ()) -> Any:
        """Return something small that changes with the value. An atom is its own."""
        kind, within = type(value), (*within, id(value))
        if kind in _ATOMS:
            return value if value == value else ("nan",)
        if issubclass(kind, np.generic):
            return "scalar", value.tobytes()
        if _is_dense(value) and (of_a_buffer or id(value) not in self._elsewhere):
            bits = fingerprint(value) if value.nbytes <= MOST_BYTES else version_of(value)
            return "tensor", value.device.type, value.shape, bits
        if issubclass(kind, np.ndarray) and value.flags.writeable:
            is_small = value.nbytes <= MOST_BYTES and kind is np.ndarray
            sample = value if is_small else value.flat[:: 1 + value.size // 2**10]
            return "array", value.shape, crc32(sample.tobytes())
        if generators.is_generator(value):
            return "generator", checksum(generators.state_of(value))
        if issubclass(kind, (*_SEQUENCES, dict)) and id(value) not in within[:-1]:
            items = _items(value)
            if len(items) <= MOST_MEMBERS:
                return kind, tuple(self.trace(it, within=within) for it in items)
            if {*map(type, items)} <= _ATOMS:
                return kind, checksum(items)
            ends = [*items[: MOST_MEMBERS // 2], *items[-MOST_MEMBERS // 2 :]]
            return kind, hash((*map(id, items),)), self.trace(ends, within=within)
        if self.has_own_state(value) and (state := _state_of(value)) is not None:
            return "state", *map(self.trace, state.values())
        return "object", self._places.get(id(value), id(value))

    def encode(self, value: Any, most_bytes: int, of_a_buffer: bool = False) -> Any:
        self._spare, self._numbers = most_bytes, dict[int, tuple[int, Tensor]]()
        self._memories: dict[Any, str] | None = None
        try:
            return self._encode(value, of_a_buffer)
        except RecursionError:
            raise Unsavable(value, "an object that holds itself") from None

    def _encode(self, value: Any, of_a_buffer: bool = False) -> Any:
        kind, place = type(value), self._places.get(id(value))
        if kind is int and value in self._places:  # as the key of a dict by `id(weight)`
            return "id", self._places[value], None
        if kind in _ATOMS:
            return value
        self._spend(value, _BYTES_OF_A_MEMBER)
        if place and id(value) in self._elsewhere and not of_a_buffer:
            return "same", place, None
        if _is_dense(value) and not place and (weight := self._weight_under(value)):
            offset = value.storage_offset() - self._objects[weight].storage_offset()
            return "view", weight, ([*value.shape], [*value.stride()], offset)
        if _is_dense(value):
            self._spend(value, value.nbytes)
            cells = value.tolist() if 0 < value.numel() <= MOST_MEMBERS else value.detach()
            learns = value.is_leaf and value.requires_grad
            number = self._numbers.setdefault(id(value), (len(self._numbers), value))[0]
            is_a_weight = kind is nn.Parameter
            return "tensor", place, (number, is_a_weight, cells, value.dtype, value.is_cpu, learns)
        if issubclass(kind, np.generic) or (kind is np.ndarray and not value.dtype.hasobject):
            self._spend(value, value.nbytes)
            is_small = 0 < value.size <= MOST_MEMBERS and value.dtype.kind in "biufc"
            cells = value.tolist() if is_small else np.array(value)
            return (
                "array",
                place,
                (cells, value.dtype.str if is_small else None, kind is not np.ndarray),
            )
        if generators.is_generator(value):
            return "generator", place, (_generators_kind(value), generators.state_of(value))
        if issubclass(kind, PurePath | datetime):
            return "path" if issubclass(kind, PurePath) else "time", None, str(value)
        if issubclass(kind, Enum):
            return "member", None, (kind.__module__, kind.__qualname__, value.name)
        if issubclass(kind, (*_SEQUENCES, dict)):
            return self._encode_items(value, place)
        if self.has_own_state(value) and (state := _state_of(value)) is not None:
            spare, self._spare = self._spare, sys.maxsize
            content, self._spare = self._encode(state), spare
            return "state", place, content
        if place is not None:  # its attributes are looked at by themselves
            return "same", place, None
        if not _is_all_attributes(value):
            raise Unsavable(value, f"a {kind.__name__}")
        spare, self._spare = (
            self._spare,
            sys.maxsize if isinstance(value, nn.Module) else self._spare,
        )
        content = self._name_of(value), self._encode(_attributes(value))
        self._spare = min(spare, self._spare)
        return "object", None, content

    def _weight_under(self, tensor: Tensor) -> str | None:
        """Return the path of one whose memory it shows, as `weight.data` does."""
        if self._memories is None:
            weights = (
                (path, it) for path, it in self._objects.items() if id(it) in self._elsewhere
            )
            self._memories = {_memory(it): path for path, it in weights if _is_dense(it)}
        return self._memories.get(_memory(tensor)) if tensor.numel() else None

    def _encode_items(self, value: Any, place: str | None) -> Any:
        items, kind = _items(value), type(value)
        self._spend(value, 8 * len(items))
        is_plain = {*map(type, items)} <= _ATOMS and self._places.keys().isdisjoint(items)
        items = items if is_plain else [*map(self._encode, items)]
        place = None if issubclass(kind, tuple | frozenset) else place
        extra = getattr(value, "maxlen", None) if kind is deque else None
        if kind is defaultdict and value.default_factory in _KINDS.values():
            extra = value.default_factory.__name__
        return "items", place, (None if place else self._name_of(value), items, extra)

    def _spend(self, value: Any, size: int) -> None:
        self._spare -= size
        if self._spare < 0:
            raise Unsavable(value, "too large")

    def decode(self, form: Any, device: torch.device, like: Any = None) -> Any:
        """Raises LookupError if the code no longer has what it needs. It replaces `like`."""
        self._tensors: dict[int, Tensor] = {}  # which may be tied
        return self._decode(form, device, like)

    def _decode(self, form: Any, device: torch.device, like: Any = None) -> Any:
        if type(form) is not tuple:
            return form
        kind, place, content = form
        old: Any = self._objects[place] if kind in _OF_A_PLACE else self._objects.get(place)
        match kind:
            case "tensor":
                number, is_a_weight, *values = content
                if number not in self._tensors:
                    made = _tensor(old, device, *values)
                    is_new = is_a_weight and made is not old
                    self._tensors[number] = (
                        nn.Parameter(made, made.requires_grad) if is_new else made
                    )
                return self._tensors[number]
            case "view":
                return old.detach().as_strided(*content[:2], old.storage_offset() + content[2])
            case "id":
                return id(old)
            case "array":
                array = np.array(content[0], content[1])
                if (getattr(old, "shape", None), getattr(old, "dtype", None)) != (
                    array.shape,
                    array.dtype,
                ):
                    return array[()] if content[2] else array
                np.copyto(old, array)
            case "generator":
                old = old if generators.is_generator(old) else _generator(content[0], device)
                generators.set_state(old, content[1])
            case "path":
                return Path(content)
            case "time":
                return datetime.fromisoformat(content)
            case "member":
                return self._class(content[0], content[1], wanted=Enum)[content[2]]
            case "items":
                return self._decode_items(old if place else None, like, device, *content)
            case "state":
                old.load_state_dict(self._decode(content, device))
            case "object":
                vars(old := _blank(self._class(*content[0]))).update(
                    self._decode(content[1], device)
                )
        return old

    def _decode_items(
        self, old: Any, like: Any, device: torch.device, name: Any, items: list[Any], extra: Any
    ) -> Any:
        if old is None:
            kind = self._class(*name) if name else type(like)
            if not issubclass(kind, (*_SEQUENCES, dict)):
                raise LookupError(kind)
            if issubclass(kind, tuple | frozenset):
                base: Any = tuple if issubclass(kind, tuple) else frozenset
                return base.__new__(kind, [self._decode(it, device) for it in items])
            old = deque(maxlen=extra) if kind is deque else _blank(kind)
            if kind is defaultdict:  # a function of the user's is taken from its predecessor
                old.default_factory = _KINDS.get(extra) or getattr(like, "default_factory", None)
        if not isinstance(old, dict):
            members = [self._decode(it, device) for it in items]
            old.clear()
            (old.update if isinstance(old, set) else old.extend)(members)
            return old
        made: Callable[[], Any] = getattr(old, "default_factory", None) or type(None)
        keys = [self._decode(it, device) for it in items[: len(items) // 2]]
        pairs = zip(keys, items[len(keys) :], strict=True)
        values = [self._decode(it, device, old[k] if k in old else made()) for k, it in pairs]
        old.clear()
        for key, value in zip(keys, values, strict=True):
            old[key] = value
        return old

    def _name_of(self, value: Any) -> tuple[str, str]:
        name = type(value).__module__, type(value).__qualname__
        with suppress(LookupError):
            if self._class(*name) is type(value):
                return name
        raise Unsavable(value, f"a {type(value).__name__}")

    def _class(self, module: str, name: str, wanted: type | None = None) -> Any:
        """Return one that is imported already: Python's, the user's, a layer's, or one in use."""
        if name in _KINDS and _KINDS[name].__module__ == module:
            return _KINDS[name]
        found: Any = sys.modules[module := "__main__" if module == "__mp_main__" else module]
        is_users = is_users_module(module)
        for part in name.split("."):
            found = vars(found)[part]
        if not (isinstance(found, type) and issubclass(found, wanted or object)):
            raise LookupError(name)
        if not (wanted or is_users or issubclass(found, nn.Module) or found in self._classes):
            raise LookupError(name)
        return found


def _items(value: Any) -> list[Any]:
    return [*chain(value, value.values())] if isinstance(value, dict) else [*as_builtin(value)]


def _is_dense(value: Any) -> bool:
    if type(value) not in (Tensor, nn.Parameter) or is_lazy(value):
        return False
    odd = value.is_meta or value.is_nested or value.is_quantized
    return value.layout == torch.strided and not odd


def _state_of(value: Any) -> dict[str, Any] | None:
    try:
        return dict(value.state_dict())
    except Exception:  # it needs arguments, or is not ready
        return None


def _tensor(
    old: Any, device: torch.device, cells: Any, dtype: torch.dtype, on_cpu: bool, learns: bool
) -> Tensor:
    saved = torch.as_tensor(cells, dtype=dtype, device="cpu")
    if isinstance(old, Tensor) and old.is_leaf and not old.is_inference():
        if (old.shape, old.dtype) == (saved.shape, dtype):
            return old.copy_(saved)
        old.data = saved.to(old.device, copy=True)
        return old
    return saved.to("cpu" if on_cpu else device, copy=True).requires_grad_(learns)


def _generators_kind(generator: Any) -> str:
    if isinstance(generator, torch.Generator):
        return generator.device.type
    return type(getattr(generator, "bit_generator", generator)).__name__


def _generator(kind: str, device: torch.device) -> Any:
    if kind in _KINDS:
        return _KINDS[kind]()
    if bits := next(
        (it for it in np.random.BitGenerator.__subclasses__() if it.__name__ == kind), None
    ):
        return np.random.Generator(bits())
    return torch.Generator("cpu" if kind == "cpu" else device)


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.untyped_storage().data_ptr()


def _is_all_attributes(value: Any) -> bool:
    """Tell whether it has no state in C, or in slots."""
    with suppress(Exception):
        make, _, state, *rest = value.__reduce_ex__(4)
        is_plain = make is vars(copyreg)["__newobj__"] and not any(rest)
        return is_plain and type(vars(value)) is dict and isinstance(state, dict | None)
    return False


def _attributes(value: Any) -> dict[str, Any]:
    """A layer leaves out such things as its Trainer."""
    return dict(value.__getstate__() if isinstance(value, nn.Module) else vars(value))


def _blank(kind: Any) -> Any:
    base = next(it for it in kind.__mro__ if it.__module__ in ("builtins", "collections", "types"))
    return base.__new__(kind)
