"""Merge the ranks' states of torchmetrics objects, in place of torchmetrics' own sync.

That sync hangs or miscounts when the ranks have unequally many batches, when one has none, or when
only one computes. The reductions, defaults and counts that this needs are private.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric, PearsonCorrCoef
from torchmetrics.utilities.data import (
    dim_zero_cat,
    dim_zero_max,
    dim_zero_mean,
    dim_zero_min,
    dim_zero_sum,
)

from ...parallel import peers
from ...parallel.batch_order import BatchOrder, in_batch_order
from ...parallel.changes import equal
from .patching import replace

_COUNT = "_update_count"


def mergeable_states(metric: Any) -> list[str]:
    """Return none if one has a reduction of its own. A mean is for a constant, such as a range."""
    # A wrapper may only pass on the states of the metric within.
    own = {name: it for name, it in metric._reductions.items() if name in vars(metric)}
    known = [
        name
        for name, reduction in own.items()
        if reduction in (dim_zero_sum, dim_zero_min, dim_zero_max)
        or (isinstance(metric._defaults[name], list) and reduction in (None, dim_zero_cat))
        or isinstance(metric, PearsonCorrCoef)  # which computes from a stack of the ranks' states
    ]
    return known if all(it in known or own[it] is dim_zero_mean for it in own) else []


class _Unsynced:
    """Within this block no metric syncs."""

    depth = 0
    # After training batches, torchmetrics' classes that can't be merged sync within this.
    for_the_rest: Callable[[], AbstractContextManager[None]] | None = None
    computed = 0  # how often one has then been computed from more than a batch

    def __enter__(self) -> None:
        _patch_sync()
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


unsynced = _Unsynced()


@cache
def _patch_sync() -> None:
    stock = Metric.sync

    def sync(metric: Metric, *args: Any, **kwargs: Any) -> None:
        if not unsynced.depth:
            stock(metric, *args, **kwargs)
        elif unsynced.for_the_rest and _syncs_itself(metric):
            with unsynced.for_the_rest():
                stock(metric, *args, **kwargs)
        elif not metric._enable_grad:  # which `forward` sets
            unsynced.computed += 1

    replace(Metric, "sync", sync)


def _syncs_itself(metric: Metric) -> bool:
    return type(metric).__module__.startswith("torchmetrics.") and not mergeable_states(metric)


def _state(metric: Any) -> dict[str, Any]:
    return {name: vars(metric)[name] for name in (*mergeable_states(metric), _COUNT)}


def _set(metric: Any, state: Mapping[str, Any]) -> None:
    vars(metric).update(state, _computed=None)


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    lists = {name: [*it] for name, it in state.items() if isinstance(it, list)}
    return {k: it.clone() if isinstance(it, Tensor) else it for k, it in state.items()} | lists


def take_share(metric: Any) -> dict[str, Any] | None:
    """Return its state and reset it. With None, that can't be added to another's."""
    if not _is_used(metric):
        return {}
    share = _state(metric) | {"_forward_cache": metric._forward_cache}
    _set(metric, _blank(metric))
    stacks = (
        metric._reductions[it] is None and _is_one(share[it]) for it in mergeable_states(metric)
    )
    return None if any(stacks) else share


def add_share(metric: Any, share: dict[str, Any]) -> None:
    if share:
        names = _state(metric).keys()
        merged = {it: _merged(metric, it, [vars(metric)[it], share[it]]) for it in names}
        _set(metric, share | merged)


def _merged(metric: Any, name: str, parts: list[Any]) -> Any:
    if name == _COUNT:
        return sum(parts)
    if isinstance(default := metric._defaults[name], list):
        return [item for it in parts for item in (it if isinstance(it, list) else [it])]
    if len(parts) == 1:
        return parts[0]
    stack, reduction = torch.stack(torch.broadcast_tensors(*parts)), metric._reductions[name]
    if reduction is dim_zero_sum:  # each share has begun with the default
        return (stack.sum(0) - (len(parts) - 1) * default.to(stack)).to(stack.dtype)
    return reduction(stack) if reduction else stack


class SavedMetrics:
    def __init__(self, metrics: Mapping[str, Metric]) -> None:
        self._states = [(it, _copied(_state(it))) for it in metrics.values()]

    def restore(self) -> None:
        for metric, state in self._states:
            _set(metric, state)


class PooledMetrics:
    """From `pool` to `part`, every rank has the states of one process. Otherwise each has a share.

    All ranks call `pool` together.
    """

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self.metrics: Mapping[str, Metric] = {}
        self.is_pooled = False
        self._order = BatchOrder()
        self._stacked: list[tuple[Metric, dict[str, Any], dict[str, Any]]] = []

    def note_batch(self, *number: int) -> None:
        for path, metric in self.metrics.items():
            for name, default in metric._defaults.items():
                if isinstance(default, list) and isinstance(items := vars(metric).get(name), list):
                    self._order.note((path, name), len(items), number)

    def pool(self) -> None:
        if self.is_pooled:
            return
        self.is_pooled = True
        unsynced.__enter__()
        own = {path: _state(it) for path, it in self.metrics.items() if _is_used(it)}
        ranks = peers.gather_tensors((own, self._order), self._device)
        self._order = BatchOrder()
        for path, metric in self.metrics.items():
            if shares := [(it[path], order) for it, order in ranks if path in it]:
                with torch.inference_mode(False):
                    merged = {name: self._merged(path, name, shares) for name in shares[0][0]}
                reductions = (
                    metric._reductions.get(it, sum) for it in merged if _is_one(merged[it])
                )
                if None in reductions:
                    self._stacked.append((metric, _state(metric), merged))
                _set(metric, merged)

    def _merged(self, path: str, name: str, shares: list[tuple[dict[str, Any], Any]]) -> Any:
        metric, parts = self.metrics[path], [state[name] for state, _ in shares]
        if name != _COUNT and isinstance(metric._defaults[name], list):
            lists = (it if isinstance(it, list) else [it] for it in parts)
            return in_batch_order((path, name), zip(lists, (it for _, it in shares), strict=True))
        return _merged(metric, name, parts)

    def part(self) -> None:
        """Rank 0 keeps what has not been reset, except a stack, which can't be updated."""
        if not self.is_pooled:
            return
        self.is_pooled = False
        unsynced.__exit__()
        stacked, self._stacked = self._stacked, []
        kept = [(it, own) for it, own, merged in stacked if _is_still(it, merged)]
        for metric in self.metrics.values() if self._rank else ():
            if _is_used(metric):
                with torch.inference_mode(False):
                    _set(metric, _blank(metric))
        for metric, own in kept:
            _set(metric, own)
        self.note_batch()

    @contextmanager
    def apart(self) -> Iterator[None]:
        """For a checkpoint, which takes each rank's share."""
        if not self.is_pooled:
            yield
            return
        states, stacked = [(it, _state(it)) for it in self.metrics.values()], self._stacked
        self.part()
        yield
        self.is_pooled, self._stacked = True, stacked
        unsynced.__enter__()
        for metric, state in states:
            _set(metric, state)


def _is_used(metric: Any) -> bool:
    """`merge_state`, or the user's own code, may change a state without an update."""
    pairs = ((vars(metric)[it], metric._defaults[it]) for it in mergeable_states(metric))
    return metric.update_called or not all(equal(*pair) for pair in pairs)


def _is_one(state: object) -> bool:
    return isinstance(state, Tensor)


def _is_still(metric: Metric, merged: dict[str, Any]) -> bool:
    now = _state(metric)
    return now[_COUNT] == merged[_COUNT] and all(
        now[k] is v for k, v in merged.items() if k != _COUNT
    )


def _blank(metric: Any) -> dict[str, Any]:
    defaults = {name: metric._defaults[name] for name in mergeable_states(metric)}
    moved = {k: it.to(metric.device) if _is_one(it) else it for k, it in defaults.items()}
    return _copied(moved) | {_COUNT: 0}
