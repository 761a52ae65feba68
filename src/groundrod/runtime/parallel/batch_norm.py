"""Give BatchNorm the running statistics of one process that saw all ranks' batches in order.

A batch turns a statistic r into `kept * r + added`, whatever r is. `kept` follows from how often
the batch has called the layer, which the ranks tell each other. Each then scales its own `added` by
what the later batches keep, and one sum gives the result, however many ranks there are.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

_BATCH_NORM = nn.BatchNorm1d.__bases__  # which all kinds have in common


def layers_in(module: nn.Module) -> list[Any]:
    layers: list[Any] = [each for each in module.modules() if isinstance(each, _BATCH_NORM)]
    return [each for each in layers if each.running_mean is not None]


class OrderedStatistics:
    """Covers the rounds from its making to `merge`. All ranks make the same calls."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._states = [self._read()]

    def __len__(self) -> int:
        return len(self._states) - 1

    def _buffers(self) -> list[Tensor]:
        return [it for each in self._layers for it in (each.running_mean, each.running_var)]

    def _read(self) -> tuple[Tensor, Tensor]:
        """Return all values, and the count of each buffer's layer."""
        counts = [each.num_batches_tracked for each in self._layers for _ in range(2)]
        return torch.cat(self._buffers()).double(), torch.stack(counts).long()

    def end_round(self) -> None:
        self._states.append(self._read())

    def merge(
        self, ranks_of_rounds: Sequence[Sequence[int]], rank: int, add: Callable[[Tensor], object]
    ) -> None:
        """Each round's ranks are in the order of their batches. `add` sums over them, in place."""
        sizes = tuple(map(len, self._buffers()))
        rates = tuple(each.momentum for each in self._layers for _ in range(2))
        buffer, decay, is_mean = _constants(sizes, rates, self._states[0][0].device)
        own = self._own_batches(ranks_of_rounds, rank)

        table = buffer.new_zeros(3, sum(map(len, ranks_of_rounds)), len(sizes))
        calls, own_counts, changes = table
        for batch, ((before, then), (after, now)) in own.items():
            calls[batch], own_counts[batch] = now - then, now
            changes[batch].index_add_(0, buffer, (after != before).long())
        add(table)

        counts, is_called = _counts(calls, own_counts), calls > 0
        is_put = _puts(is_called, changes > 0, [*map(len, ranks_of_rounds)])
        share = calls.double() / counts
        kept = torch.where(is_mean, 1 - share, decay**calls).where(is_called, 1).where(~is_put, 0)
        later = _kept_by_later_batches(kept).where(is_called | is_put, 0)

        values = torch.zeros_like(self._states[0][0])
        for batch, ((before, then), (after, now)) in own.items():
            scale = (now.double() / counts[batch]).where(is_mean & ~is_put[batch], 1)
            undone = (then.double() / counts[batch]).where(is_mean & ~is_put[batch], kept[batch])
            weights = (torch.stack([scale, -undone]) * later[batch]).nan_to_num()[:, buffer]
            values += (weights * torch.stack([after, before])).where(weights != 0, 0).sum(0)
        add(values)

        for each, value in zip(self._buffers(), values.split(sizes), strict=True):
            each.data.copy_(value)
        for layer, count in zip(self._layers, counts[-1, ::2], strict=True):
            layer.num_batches_tracked.data.copy_(count)

    def _own_batches(
        self, ranks_of_rounds: Sequence[Sequence[int]], rank: int
    ) -> dict[int, list[tuple[Tensor, Tensor]]]:
        """Return the states before and after each, by its place among all ranks' batches."""
        own, batches = {}, 0
        for number, ranks in enumerate(ranks_of_rounds):
            if rank in ranks:
                own[batches + ranks.index(rank)] = self._states[number : number + 2]
            batches += len(ranks)
        return own


def _puts(is_called: Tensor, is_changed: Tensor, round_sizes: list[int]) -> Tensor:
    """A change without a call is the user's own, as in a copy. A round's first one counts."""
    rounds = (is_called | is_changed).split(round_sizes)
    is_put = torch.cat([it & (it.cumsum(0) == 1) for it in rounds]) & ~is_called
    is_put[0].fill_(True)
    return is_put


def _kept_by_later_batches(kept: Tensor) -> Tensor:
    return torch.cat([kept[1:], torch.ones_like(kept[:1])]).flip(0).cumprod(0).flip(0)


def _counts(calls: Tensor, own_counts: Tensor) -> Tensor:
    """Return one process's counts after each batch. One that has lowered a count has set it."""
    added = calls.clamp(min=0).cumsum(0)
    numbers = torch.arange(len(calls), device=calls.device)[:, None]
    last_set = (numbers * (calls < 0)).cummax(0).values
    return added + (own_counts - added).gather(0, last_set)


@lru_cache(1)
def _constants(
    sizes: tuple[int, ...], rates: tuple[float | None, ...], device: torch.device
) -> list[Tensor]:
    """Return each value's buffer, and each buffer's decay and whether it is a plain mean.

    They are kept, because the host waits for a copy to the device.
    """
    buffer = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    decay = torch.tensor([1 - (rate or 0) for rate in rates], dtype=torch.float64)
    return [it.to(device) for it in (buffer, decay, torch.tensor([it is None for it in rates]))]
