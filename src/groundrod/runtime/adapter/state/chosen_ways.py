"""Combine the ranks' changes of a value in the way that the user has chosen."""

import copy
from functools import reduce
from typing import Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from ...parallel.changes import MISSING, Before, Change, applied, extreme


def combined(way: str | None, before: Before, changes: list[Change]) -> Change:
    if way == "first" or len(changes) == 1:
        return changes[0]
    old = apply_to_collection(before.restored(), Tensor, Tensor.detach)
    values = [applied(copy.deepcopy(old), it) for it in changes]
    return Change("put", _combined(str(way), old, values), changes[0].in_place)


def _combined(way: str, old: Any, values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        olds, keys = old if isinstance(old, dict) else {}, {k: None for it in values for k in it}
        return {k: _combined(way, olds.get(k), [it[k] for it in values if k in it]) for k in keys}
    if isinstance(first, list | tuple):
        return type(first)(_combined(way, None, [*it]) for it in zip(*values, strict=True))
    if way in ("max", "min"):
        return reduce(lambda one, other: extreme(way, one, other), values)
    if way == "sum":
        return sum(values) - (0 if old is None or old is MISSING else (len(values) - 1) * old)
    is_whole = isinstance(first, int) or (
        isinstance(first, Tensor) and not first.is_floating_point()
    )
    return sum(values) // len(values) if is_whole else sum(values) / len(values)
