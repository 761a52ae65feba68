import copy
from unittest.mock import patch

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributed, nn

from groundrod.runtime.parallel.batch_norm import OrderedStatistics, layers_in
from groundrod.runtime.parallel.rounds import Rounds


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 4), st.lists(st.integers(0, 2), min_size=1, max_size=9))
@torch.no_grad()
def test_merged_statistics_are_those_of_one_process(ranks, calls):
    """A batch calls each layer any number of times."""
    rates = (0.1, None, 1.0)
    alone = nn.ModuleList(nn.BatchNorm1d(3, momentum=it) for it in rates)
    batches = torch.randn(len(calls) + 1, 4, 3, generator=torch.Generator().manual_seed(0)) + 2

    def compute(layers, number):
        for layer in [*layers] * calls[number]:
            layer(batches[number])

    for layer in alone:
        layer(batches[-1])
    models, rounds = [copy.deepcopy(alone) for _ in range(ranks)], Rounds(ranks, len(calls))
    statistics, order = [OrderedStatistics(layers_in(it)) for it in models], []
    for first in range(0, len(calls), ranks):
        order.append([number % ranks for number in rounds.numbers(first)])
        for number in rounds.numbers(first):
            compute(alone, number)
            compute(models[number % ranks], number)
        for each in statistics:
            each.end_round()

    def gather(states, own, group):
        states[:] = [torch.stack(it._states) for it in statistics]

    with patch.multiple(distributed, all_gather=gather, get_world_size=lambda group: ranks):
        for model, each in zip(models, statistics, strict=True):
            each.merge(order, None)
            torch.testing.assert_close(model.state_dict(), alone.state_dict())
