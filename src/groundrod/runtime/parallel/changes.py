"""Say what a batch has done to a value, so that all ranks' batches can be applied in order.

A value may be a number, an array, or a list, set or dict of such.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Number
from operator import is_
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, range)
ARRAYS = (Tensor, np.ndarray)
MISSING: Any = ...
# How the code changes a value, which the values alone don't tell.
How = Literal["adds", "joins", "max", "min", "stores", "puts"]
Where = tuple[object, str, Any]  # an object, its attribute, and any key within that
HowOf = Callable[[object, str, Any], How]
Kind = Literal["put", "keys", "cells", "add", "append", "rows", "union", "max", "min", "unknown"]
MOST_MEMBERS = 256  # of a container, in which to look further
_PLAIN = (dict, list, tuple, set, Counter, torch.Size)
ADDITIVE = ("add", "append", "rows", "union", "max", "min")


class Before:
    """A value with a copy of its contents.

    Arrays within a long container are copied only if they are `added_to`, and a list within
    another container keeps its members as they are.
    """

    def __init__(self, value: Any, added_to: bool = False, is_inner: bool = False) -> None:
        self.value = value
        self.content: Any = None
        self.members: dict[Any, Before] = {}
        pairs: Iterable[tuple[Any, Any]] = ()
        if isinstance(value, dict):
            self.content = dict(value)
            pairs = self.content.items()
        elif isinstance(value, list | deque | set):
            self.content = list(value)
            pairs = () if is_inner or len(value) > MOST_MEMBERS else enumerate(self.content)
        elif is_array(value):
            self.content = value.detach().clone() if isinstance(value, Tensor) else value.copy()
        if pairs:
            kinds = (dict, list, deque, set, *(ARRAYS * (added_to or len(value) <= MOST_MEMBERS)))
            changing = {it for it in {type(it) for _, it in pairs} if issubclass(it, kinds)}
            pairs = self.content.items() if isinstance(value, dict) else enumerate(self.content)
            for key, member in pairs if changing else ():
                if type(member) in changing:
                    self.members[key] = Before(member, added_to, is_inner=True)

    def member(self, key: Any) -> "Before":
        return self.members.get(key) or _Uncopied(self.content[key])

    def restored(self) -> Any:
        value, content = self.value, self.content
        if isinstance(value, dict | list | deque | set):
            value.clear()
            value.update(content) if isinstance(value, dict | set) else value.extend(content)
        elif content is not None:
            write(value, content)
        for member in self.members.values():
            member.restored()
        return value


@dataclass(frozen=True)
class Change:
    kind: Kind
    by: Any = None
    in_place: bool = False
    resizes: bool = False

    @property
    def is_of_objects(self) -> bool:
        """Whether it lies within new objects, whose attributes have uses of their own."""
        inner = self.by.values() if self.kind == "keys" else ()
        return bool(inner) and (self.in_place or all(it.is_of_objects for it in inner))

    def leaves(self) -> list["Change"]:
        inner = self.by.values() if self.kind == "keys" else ()
        return [leaf for it in inner for leaf in it.leaves()] if inner else [self]


def is_array(value: object) -> bool:
    if type(value) is Tensor:
        return value.layout == torch.strided and not (value.is_nested or value.is_meta)
    return type(value) is np.ndarray and value.dtype.kind in "biufc" and value.flags.writeable


def write(array: Any, values: Any) -> None:
    if isinstance(array, np.ndarray):
        array[...] = values
    elif array.shape == values.shape and 0 not in array.stride():
        with torch.inference_mode(array.is_inference()):
            array.data.copy_(values)
    else:
        array.data = values.clone()


def change_of(before: Before, now: Any, how_of: HowOf, where: Where) -> Change | None:
    old, how = before.value, how_of(*where)
    is_new = old is MISSING or old is None
    grows = now is old or (how in ("adds", "joins") and (is_new or type(now) is type(old)))
    grows = grows and not (is_new and isinstance(now, dict | list | set) and not now)
    if isinstance(now, dict) and grows and (before.content or {}).keys() <= now.keys():
        return _of_a_dict(before, now, how_of, where)
    if isinstance(now, list | deque | set) and grows:
        return _of_a_list(before, now, how_of, where)
    if is_array(now) or (isinstance(now, Number) and not isinstance(now, bool)):
        return _of_numbers(
            old if before.content is None or not is_array(old) else before.content,
            now,
            now is old,
            how,
        )
    unchanged = now is old and not isinstance(now, dict)
    return None if unchanged or (isinstance(now, ATOMS) and equal(now, old)) else _put(old, now)


def _put(old: Any, now: Any, in_place: bool = False) -> Change:
    return Change("put", now, in_place, shapes_in(now) not in ((), shapes_in(old)))


def shapes_in(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return tuple(shape for it in value for shape in shapes_in(it))
    return (tuple(value.shape),) if isinstance(value, ARRAYS) else ()


def is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set) and type(value) in _PLAIN:
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, ATOMS) or type(value) in ARRAYS


def _of_a_dict(old: Before, now: Any, how_of: HowOf, where: Where) -> Change | None:
    if isinstance(now, Counter):
        how_of = lambda *_: "adds"  # noqa: E731
    found, default, content = {}, _factory(now) or (lambda: MISSING), old.content or {}
    for key, value in now.items():
        if content.get(key, MISSING) is value and key not in old.members:
            continue
        before = old.member(key) if key in content else Before(default())
        is_made = key not in content and type(before.value) is type(value)
        inner = (*where[:2], _first(where[2], key))
        if is_made and _has_fields(value):
            by_field = lambda _, __, field, value=value: how_of(value, field, MISSING)  # noqa: E731
            change = _of_a_dict(Before(vars(before.value)), vars(value), by_field, (0, "", MISSING))
            change = change and replace(change, in_place=True)
        elif is_made and isinstance(value, dict):
            change = _of_a_dict(before, value, how_of, inner)
        else:
            change = change_of(before, value, how_of, inner)
        if change:
            found[key] = change
    return Change("keys", found) if found else None


def _factory(table: object) -> Any:
    return table.default_factory if isinstance(table, defaultdict) else None


def _has_fields(value: object) -> bool:
    return hasattr(value, "__dict__") and not isinstance(value, (*ARRAYS, dict, list))


def _first(outer: Any, inner: Any) -> Any:
    return inner if outer is MISSING else outer


def _of_a_list(before: Before, now: Any, how_of: HowOf, where: Where) -> Change | None:
    old = before.content or []
    if isinstance(now, set):
        kept = now.issuperset(old)
        return (
            Change("put", now)
            if not kept
            else Change("union", it)
            if (it := now - {*old})
            else None
        )
    items, is_full = list(now), getattr(now, "maxlen", None) == len(now)
    for dropped in range(len(old) if is_full else 1):
        if len(items) >= len(old) - dropped and all(map(is_, old[dropped:], items)):
            if added := items[len(old) - dropped :]:
                return Change("append", added)
            break
    if len(items) != len(old):
        return Change("put", now)
    changed = (
        (number, change)
        for number, item in enumerate(items)
        if (item is not old[number] or number in before.members)
        and (change := change_of(before.member(number), item, how_of, where))
    )
    return Change("keys", found) if (found := dict(changed)) else None


class _Uncopied(Before):
    def __init__(self, value: Any) -> None:
        self.value, self.content, self.members = value, None, {}


def _of_numbers(old: Any, now: Any, in_place: bool, how: How) -> Change | None:
    now = now.detach() if isinstance(now, Tensor) else now
    if equal(old, now):
        return None
    is_new = old is MISSING or old is None
    if not (is_new or is_array(old) or isinstance(old, Number)):
        return Change("put", now)
    then, shape = tuple(np.shape(old)), tuple(np.shape(now))
    if how == "joins" and shape:
        if is_new or 0 in then:
            return Change("rows", (0, now))
        grown = [axis for axis, (a, b) in enumerate(zip(then, shape, strict=False)) if a != b]
        if len(then) == len(shape) and len(grown) == 1:
            lead, size = (slice(None),) * grown[0], then[grown[0]]
            if equal(now[(*lead, slice(size))], old):
                return Change("rows", (grown[0], now[(*lead, slice(size, None))]))
    elif how in ("max", "min"):
        return Change(how, now, in_place)
    elif how == "adds" and (is_new or then in ((), shape)):
        return Change("add", now if is_new else now - old, in_place)
    elif how == "stores" and in_place and then == shape:
        places = (now != old) & ((now == now) | (old == old))
        places = places.nonzero(as_tuple=True) if isinstance(now, Tensor) else places.nonzero()
        return Change("cells", (places, now[places]))
    return _put(old, now, in_place)


def applied(value: Any, change: Change) -> Any:
    """Containers, and arrays that the batch has changed in place, stay the same objects."""
    kind, by, is_new = change.kind, change.by, value is MISSING or value is None
    if kind == "keys":
        value = {} if is_new else value
        table = value if isinstance(value, dict | list | deque) else vars(value)
        for key, inner in by.items():
            known = not isinstance(table, dict) or key in table or _factory(table)
            table[key] = applied(table[key] if known else MISSING, inner)
        return value
    if kind == "cells":
        (value.data if isinstance(value, Tensor) else value)[by[0]] = by[1]
        return value
    if kind in ("append", "union") and not is_new:
        value.extend(by) if kind == "append" else value.update(by)
        return value
    if kind == "rows":
        join: Any = torch.cat if isinstance(by[1], Tensor) else np.concatenate
        return by[1] if is_new or 0 in value.shape else join([value, by[1]], by[0])
    if is_new or kind == "put":
        result = type(by)(by) if type(by) in (list, set) else by
    else:
        result = value + by if kind == "add" else extreme(kind, value, by)
    if change.in_place and is_array(value):
        write(value, result)
        return value
    return result


def extreme(kind: str, first: Any, second: Any) -> Any:
    if not np.shape(first) and not np.shape(second):
        return (max if kind == "max" else min)(first, second)
    return getattr(torch if isinstance(second, Tensor) else np, f"{kind}imum")(first, second)


def with_values(change: Change, convert: Callable[[Change], Change]) -> Change:
    if change.kind != "keys":
        return convert(change)
    return replace(change, by={key: with_values(it, convert) for key, it in change.by.items()})


def equal(first: Any, second: Any, rounding: float = 0) -> bool:
    """Compare plain data by value. NaN equals NaN."""
    if first is second:
        return True
    if isinstance(first, Change) and isinstance(second, Change):
        return first.kind == second.kind and equal(first.by, second.by, rounding)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        return first.equal(second) or first.allclose(second, rounding, rounding / 100, True)
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return first.shape == second.shape and first.tobytes() == second.tobytes()
    if isinstance(first, dict) and isinstance(second, dict):
        pairs = ((first[it], second[it], rounding) for it in first)
        return first.keys() == second.keys() and all(equal(*it) for it in pairs)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        pairs = ((a, b, rounding) for a, b in zip(first, second, strict=True))
        return len(first) == len(second) and all(equal(*it) for it in pairs)
    comparable = isinstance(first, (*ATOMS, set)) and isinstance(second, (*ATOMS, set))
    return comparable and bool(first == second or (first != first and second != second))
