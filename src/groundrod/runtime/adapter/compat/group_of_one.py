"""Keep collectives within a group that holds only this rank, and stop those that can't be."""

import inspect
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import takewhile
from types import FrameType
from typing import Any

from torch import distributed
from torch.distributed import _functional_collectives as functional
from torch.distributed import distributed_c10d as c10d

from ...common.errors import Refusal
from ...common.user_code import current_place, is_users_file, own_stack
from ...parallel.peers import without_gloos_greeting
from .stand_ins import Change, standing_in

_COPIES = ["all_gather", "all_gather_into_tensor", "all_gather_single", "all_to_all"]
_COPIES += ["reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"]
_GATHERS = [*_COPIES, "all_gather_object", "gather", "gather_object", "reduce"]
_GATHERS = [it for it in _GATHERS if hasattr(distributed, it)]
# Each collective calls one of these, however it has been reached.
_IN_COLLECTIVES = [(c10d, "_check_single_tensor"), (c10d, "_check_tensor_list")]
_IN_COLLECTIVES += [(functional, "_maybe_wrap_tensor")]
# These need all the ranks to put a model's weights together.
_SHARDING = tuple(f"torch.distributed.{it}" for it in ("fsdp", "tensor", "_composable", "_shard"))


class Guard:
    """What each collective asks, while the code sees one process."""

    check: Callable[[], None] = lambda: None
    is_real: Callable[[], bool] = lambda: False  # whether its values differ between the ranks


def own_group() -> Any:
    return _beside(distributed.group.WORLD)


@lru_cache(1)
def _beside(world: object) -> Any:
    with without_gloos_greeting():
        own = [distributed.get_rank()]  # not NCCL, whose new groups cost memory and need all ranks
        return distributed.new_group(own, backend="gloo", use_local_synchronization=True)


def within(own: object, rank: int) -> list[Change]:
    """Return the changes that make it the default group."""
    functions: dict[str, Callable[..., Any]] = {
        it: partial(_gather, own, it, getattr(c10d, it)) for it in _GATHERS
    }
    if rank:  # which passes no list to gather into
        functions |= dict.fromkeys(["gather", "gather_object"], lambda *args, **kwargs: None)
    functions["get_rank"] = lambda group=None: (
        rank if group in (None, own) else c10d.get_rank(group)
    )
    return [
        *standing_in(functions),
        *((it, name, partial(_noted, own, getattr(it, name))) for it, name in _IN_COLLECTIVES),
        (distributed.group, "WORLD", own),
    ]


def _gather(own: object, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Copy input to output, as NCCL would. gloo is strict about their shapes, and lacks some."""
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    if given.get("group") not in (None, own):
        return stock(*args, **kwargs)
    _check_alone(name)
    values: list[Any] = [*given.values(), []]
    outputs, inputs = (it if isinstance(it, list) else [it] for it in values[:2])
    places = inputs if name in ("gather", "gather_object") else outputs
    if len(places) > 1 or (name in _COPIES and _count(outputs) != _count(inputs)):
        raise Refusal(
            f"{current_place()} calls {name} with room for several ranks. But this code sees one "
            "process, which has all the rows.",
            "reading trainer.world_size right where you gather",
        )
    if name not in _COPIES:
        return stock(*args, **kwargs)
    outputs[0].detach().copy_(inputs[0].detach().reshape(outputs[0].shape))
    return distributed.barrier(async_op=True) if given.get("async_op") else None


def _count(tensors: list[Any]) -> int:
    return sum(it.numel() for it in tensors)


def _noted(own: object, stock: Callable[..., Any], *args: Any) -> Any:
    frame = sys._getframe(1)
    group, name = frame.f_locals.get("group"), frame.f_code.co_name
    if group in (None, own):
        _check_alone(name)
    elif not (_is_for_shards(frame) or _has_one_rank(group) or Guard.is_real()):
        raise Refusal(
            f"{current_place()} calls {name} in a group of several ranks. But this code sees one "
            "process, which has all the rows, so they would count several times.",
            "leaving out that group, or keeping it in an attribute of your module",
        )
    return stock(*args)


def _check_alone(name: str) -> None:
    if Guard.is_real():
        raise Refusal(
            f"{current_place()} calls {name} for what each rank keeps for itself. "
            "But validation sees one process, so the other ranks' values would be left out.",
            "self.all_gather, distributed.all_reduce itself, or gathering in on_train_epoch_end",
        )
    Guard.check()


def _is_for_shards(collective: FrameType) -> bool:
    """FSDP also calls the user's forward pass, so look no further than that."""
    stack = (it for it, _ in own_stack(collective))
    inner = takewhile(lambda it: not is_users_file(it.f_code.co_filename), stack)
    return any(it.f_globals.get("__name__", "").startswith(_SHARDING) for it in inner)


def _has_one_rank(group: object) -> bool:
    return isinstance(group, distributed.ProcessGroup) and group.size() == 1
