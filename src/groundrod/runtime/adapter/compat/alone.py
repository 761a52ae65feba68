"""Patches that show the user's code one process, although there are several ranks.

A rank that has all of one process's data must not gather it again. So the default process group
is one that holds only this rank, and Lightning counts one device.
"""

import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning_utilities.core.rank_zero import rank_zero_only
from torch import distributed
from torch.distributed import distributed_c10d as c10d

from .first_devices import allow_showing
from .group_of_one import Guard, own_group, within
from .metric_states import unsynced
from .muted_effects import MutedWrites
from .patching import deferred, wrap
from .stand_ins import Change, standing_in

_ABSENT = object()


class Kept(NamedTuple):
    """Where the user's code has kept the world size, the rank and groups: each a table and name."""

    sizes: list[tuple[object, str]]
    ranks: list[tuple[object, str]]
    groups: list[tuple[object, str]]  # of all the ranks
    check: Callable[[], None]  # is called at each collective, and stops for any other place


class FurtherRank(int):
    """As a place among gathered rows it is 0. Asked whether it is the first rank, it says no."""

    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return False

    def __ne__(self, other: object) -> bool:
        return True

    def __gt__(self, other: int) -> bool:
        return other <= 0

    def __le__(self, other: int) -> bool:
        return other > 0


class View(AbstractContextManager[None]):
    """A set of attributes that hold within the block. It is quick enough for each batch."""

    current: "View | None" = None

    def __init__(self, changes: list[Change], *others: AbstractContextManager[Any]) -> None:
        self._changes, self._others = changes, (unsynced, *others)
        self._before: list[Change] = []

    def __enter__(self) -> None:
        View.current = self
        self._before = [(owner, name, _swap(owner, name, it)) for owner, name, it in self._changes]
        for other in self._others:
            other.__enter__()

    def __exit__(self, *error: object) -> None:
        View.current = None
        for other in self._others:
            other.__exit__(None, None, None)
        for change in reversed(self._before):  # since a later one may cover an earlier
            _swap(*change)


def _swap(owner: Any, name: str, value: Any) -> Any:
    if not isinstance(owner, MutableMapping):
        before = getattr(owner, name)
        setattr(owner, name, value)
        return before
    before = owner.pop(name, _ABSENT)
    if value is not _ABSENT:
        owner[name] = value
    return before


@contextmanager
def among_the_ranks() -> Iterator[None]:
    """Leave the view for this block, if there is one."""
    if (view := View.current) is None:
        yield
        return
    view.__exit__()
    try:
        yield
    finally:
        view.__enter__()


def as_the_only_rank(
    trainer: Trainer, kept: Kept, save: Callable[..., None], *others: AbstractContextManager[Any]
) -> View:
    """For a batch that no other rank computes. Each rank is rank 0, and waits for no one."""
    changes = _one_process(trainer, kept, 0)
    changes += [(vars(rank_zero_only), "rank", 0), (vars(trainer), "save_checkpoint", save)]
    return View(changes, *others)


def as_one_of_equals(
    trainer: Trainer,
    kept: Kept,
    saving: Callable[[], AbstractContextManager[Any]] = nullcontext,
    *others: AbstractContextManager[Any],
    is_real: Callable[[], bool] | None = None,
) -> View:
    """For code that all ranks run on the same data. Only rank 0 is the first, and it is heard.

    `is_real` tells whether a gather is of values that differ between the ranks after all.
    """
    rank, strategy = FurtherRank() if trainer.global_rank else 0, trainer.strategy

    def save(*args: Any, **kwargs: Any) -> None:
        with among_the_ranks(), saving():
            trainer.save_checkpoint(*args, **kwargs)

    changes = [*_one_process(trainer, kept, rank), (vars(trainer), "save_checkpoint", save)]
    for name in ("broadcast", "barrier", "reduce_boolean_decision"):
        changes.append((vars(strategy), name, partial(_with_all_ranks, strategy, name)))
    functions: dict[str, Callable[..., Any]] = {
        name: partial(_with_all_ranks, distributed, name)
        for name in ("broadcast", "barrier", "broadcast_object_list")
    }
    if is_real:
        for name in ("reduce", "all_gather"):
            changes.append((vars(strategy), name, _Either(is_real, strategy, name, _as_it_is)))
        functions["all_reduce"] = _Either(is_real, distributed, "all_reduce", c10d.all_reduce)
        changes.append((Guard, "is_real", is_real))
    changes += standing_in(functions)
    return View(changes, *others)


def evaluate_as_equals(trainer: Trainer, kept: Callable[[], Kept]) -> None:
    """Have all ranks go through all of a test, once the model is set up on them."""
    wrap(trainer, "_run_stage", deferred, partial(_evaluate, trainer, kept))


def _evaluate(trainer: Trainer, kept: Callable[[], Kept], run: Callable[[], Any]) -> Any:
    (writes := MutedWrites()).begin()
    try:
        muted = [writes] if trainer.global_rank else []
        with as_one_of_equals(trainer, kept(), nullcontext, *muted):
            return run()
    finally:
        writes.end()


def _one_process(trainer: Trainer, kept: Kept, rank: int) -> list[Change]:
    strategy: Any = trainer.strategy
    allow_showing(trainer)
    own = own_group()
    return [
        (Guard, "check", kept.check),
        *((owner, name, 1) for owner, name in kept.sizes),
        *((owner, name, rank) for owner, name in kept.ranks),
        *((owner, name, own) for owner, name in kept.groups),
        *([(os.environ, "WORLD_SIZE", "1")] if "WORLD_SIZE" in os.environ else []),
        *within(own, rank),
        (strategy, "cluster_environment", _OneProcess(strategy.cluster_environment, rank)),
        # As on one device, a gather adds no dimension.
        *((vars(strategy), it, _as_it_is) for it in ("all_gather", "reduce")),
        (vars(trainer), "shown_ranks", 1),
        (vars(trainer), "shown_rank", rank),
    ]


def _with_all_ranks(owner: object, name: str, *args: Any, **kwargs: Any) -> Any:
    own = distributed.group.WORLD
    args = tuple(None if it is own else it for it in args)
    with among_the_ranks():
        return getattr(owner, name)(*args, **{k: v for k, v in kwargs.items() if v is not own})


@dataclass(frozen=True)  # since `self.log` compares its way to reduce with the last call's
class _Either:
    is_real: Callable[[], bool]
    owner: object
    name: str
    alone: Callable[..., Any] = field(compare=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if View.current and self.is_real():
            return _with_all_ranks(self.owner, self.name, *args, **kwargs)
        return self.alone(*args, **kwargs)


class _OneProcess:
    """The local rank stays, since it picks the device."""

    def __init__(self, real: Any, rank: int) -> None:
        self._real, self._rank = real, rank

    def world_size(self) -> int:
        return 1

    def global_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_real"], name)


def _as_it_is(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    Guard.check()
    return tensor
