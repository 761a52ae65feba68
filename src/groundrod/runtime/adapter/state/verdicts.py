"""Decide what becomes of one attribute, from what each rank's batch has done to it. Pure."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ...parallel.changes import ADDITIVE, ARRAYS, Change, equal, shapes_in
from .uses import Uses

_ROUNDING = 1e-5  # between nodes whose processors differ
# combine: apply all changes in order. first: apply the first. last: only the latest counts, and no
# batch needs it. alike: all ranks have made the same change. leave: each keeps its own.
Action = Literal["combine", "first", "last", "alike", "leave", "stop"]


class Seen:
    def __init__(self, changes: Sequence[Change | None], uses: Uses, is_saved: bool) -> None:
        """The `changes` are in the order of their batches, with None where one has made none."""
        self.changes, self.uses, self.is_saved = changes, uses, is_saved
        self.made = made = [it for it in changes if it]
        self.leaves = [leaf for it in made for leaf in it.leaves()]
        keys = {key for it in made if it.kind == "keys" for key in it.by}
        self.reads = [it for it in uses.stale if it.key is ... or it.key in keys]
        self.reads = [] if all(it.is_of_objects for it in made) else self.reads
        self.are_alike = all(equal(made[0], it, _ROUNDING) for it in changes)
        self.adds = any(it.kind in ADDITIVE for it in self.leaves)
        self.is_keyed = all(it.kind in ("keys", "cells") for it in made)

    def is_used(self, *uses: str) -> bool:
        return any(it.use in uses for it in self.reads)

    @property
    def clash(self) -> bool:
        return not self.are_alike and any(_clash(*it) for it in combinations(self.made, 2))

    @property
    def is_counter(self) -> bool:
        return all(it.kind == "add" and _is_whole_number(it.by) for it in self.leaves)

    @property
    def is_size(self) -> bool:
        return all(it.kind == "put" and isinstance(it.by, int | tuple) for it in self.made)

    @property
    def is_cache(self) -> bool:
        """It has been made anew in another size, and seems to depend on its size alone."""
        pairs = combinations(self.made, 2)
        compared = (it for it in pairs if self.is_saved or len({shapes_in(c.by) for c in it}) == 1)
        return all(it.resizes for it in self.made) and not any(_clash(*it) for it in compared)


def action_for(seen: Seen, is_kept_alike: bool) -> Action:
    """`is_kept_alike` says that the code may have exchanged values between the ranks itself."""
    uses = seen.uses
    if uses.is_scratch and not (seen.reads or seen.is_saved):
        return "last"
    is_time = any(it.reads_a_clock for it in uses.sites) and not seen.is_saved
    if is_time and seen.reads and all(type(it.by) is float for it in seen.leaves):
        return "leave"
    if seen.are_alike and (is_kept_alike or not seen.adds):
        return "alike"
    if seen.adds:
        is_carried = seen.is_used("reads", "guards") and not (seen.are_alike or seen.is_counter)
        is_lost = any(it.kind == "unknown" for it in seen.leaves)
        return "stop" if is_carried or is_lost else "combine"
    if seen.is_used("reads", "guards", "logs") or (seen.is_saved and not uses.place()):
        return "combine" if seen.is_keyed and not seen.clash else "stop"
    if seen.is_used("awaits") and not seen.is_keyed:
        return "first"
    if cells := [it.by[0] for it in seen.leaves if it.kind == "cells"]:
        is_queue = seen.clash and all(equal(cells[0], it) for it in cells)
        return "stop" if is_queue else "combine"
    return "combine" if seen.is_saved or (seen.is_keyed and not seen.clash) else "last"


def _is_whole_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    return isinstance(value, int | np.integer)


def _clash(first: Change, second: Change) -> bool:
    """Tell whether two batches put different values in one place."""
    if first.kind == second.kind == "keys":
        return any(_clash(first.by[it], second.by[it]) for it in first.by.keys() & second.by.keys())
    if first.kind == second.kind == "cells":
        one, other = _by_place(first), _by_place(second)
        return any(one[it] != other[it] for it in one.keys() & other.keys())
    if first.kind in ADDITIVE and second.kind in ADDITIVE:
        return False
    one, other = first.by, second.by
    if isinstance(one, ARRAYS) and type(one) is type(other) and one.ndim == other.ndim:
        both = tuple(slice(min(sizes)) for sizes in zip(one.shape, other.shape, strict=True))
        one, other = one[both], other[both]
    return not equal(one, other, _ROUNDING)


def _by_place(cells: Change) -> Any:
    places, values = cells.by
    return dict(
        zip(zip(*(it.tolist() for it in places), strict=True), values.tolist(), strict=True)
    )
