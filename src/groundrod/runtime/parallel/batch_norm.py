"""Give BatchNorm the running statistics of one process that saw all ranks' batches in order.

A batch turns a statistic r into `kept * r + added`, whatever r is. So each rank notes the second
for its batches, and all ranks then apply them in the order of the batches.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, distributed, nn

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

    def _read(self) -> Tensor:
        counts = torch.stack([each.num_batches_tracked for each in self._layers])
        return torch.cat([torch.cat(self._buffers()).double(), counts.double()])

    def end_round(self) -> None:
        self._states.append(self._read())

    def merge(self, ranks_of_rounds: Sequence[Sequence[int]], group: Any) -> None:
        """Each round's ranks are in the order of their batches."""
        own = torch.stack(self._states)
        states = [torch.empty_like(own) for _ in range(distributed.get_world_size(group))]
        distributed.all_gather(states, own, group)
        sizes = [2 * len(each.running_mean) for each in self._layers]
        total, rates = sum(sizes), [each.momentum for each in self._layers]
        layer, decay, is_mean = _by_value((*sizes,), (*rates,), own.device)

        state = states[ranks_of_rounds[0][0]][0]
        values, counts = state[:total], state[total:]
        for number, ranks in enumerate(ranks_of_rounds):
            at_first = values
            for rank in ranks:
                before, after = states[rank][number], states[rank][number + 1]
                calls = after[total:] - before[total:]
                own_calls, then, so_far = calls[layer], before[total:][layer], counts[layer]
                moved = after[:total] + decay**own_calls * (values - before[:total])
                summed = after[:total] * (then + own_calls) - before[:total] * then
                mean = (values * so_far + summed) / (so_far + own_calls)
                # A change without a call is the user's own, as in a copy. The first batch's counts.
                stays = (after[:total] == before[:total]) | (values != at_first)
                edited = torch.where(stays, values, after[:total])
                values = torch.where(own_calls > 0, torch.where(is_mean, mean, moved), edited)
                counts = torch.where(calls < 0, after[total:], counts + calls)
        self._write(values, counts)

    def _write(self, values: Tensor, counts: Tensor) -> None:
        buffers = self._buffers()
        for buffer, value in zip(buffers, values.split(list(map(len, buffers))), strict=True):
            buffer.data.copy_(value)
        for layer, count in zip(self._layers, counts, strict=True):
            layer.num_batches_tracked.data.copy_(count)


@lru_cache(1)
def _by_value(
    sizes: tuple[int, ...], rates: tuple[float | None, ...], device: torch.device
) -> list[Tensor]:
    """Return each statistic's layer, its decay, and whether it is a plain mean.

    They are kept, because the host waits for a copy to the device.
    """
    layer = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    decay = torch.tensor([1 - (rate or 0) for rate in rates], dtype=torch.float64)[layer]
    is_mean = torch.tensor([rate is None for rate in rates])[layer]
    return [it.to(device) for it in (layer, decay, is_mean)]
