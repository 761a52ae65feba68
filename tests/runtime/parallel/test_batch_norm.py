import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from groundrod.runtime.parallel.batch_norm import OrderedStatistics, layers_in
from groundrod.runtime.parallel.rounds import Rounds


def reset(layer):
    layer.reset_running_stats()


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 4), st.lists(st.integers(0, 2), min_size=1, max_size=9), st.data())
@torch.no_grad()
def test_merged_statistics_are_those_of_one_process(ranks, calls, data):
    """A batch calls each layer any number of times. A round's first may edit it instead."""
    edited = data.draw(st.sampled_from([None, *range(0, len(calls), ranks)]))
    edit = data.draw(st.sampled_from([lambda it: it.running_var.fill_(3), reset]))
    rates = (0.1, None, 1.0)
    alone = nn.ModuleList(nn.BatchNorm1d(3, momentum=it) for it in rates)
    batches = torch.randn(len(calls) + 1, 4, 3, generator=torch.Generator().manual_seed(0)) + 2

    def compute(layers, number):
        if number == edited:
            return [*map(edit, layers)]
        return [layer(batches[number]) for layer in [*layers] * calls[number]]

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

    barrier, parts = Barrier(ranks, timeout=30), {}

    def add(rank, values):
        parts[rank] = values.clone()
        barrier.wait()
        values.copy_(sum(parts[it] for it in range(ranks)))
        barrier.wait()

    with ThreadPoolExecutor(ranks) as pool:
        [*pool.map(lambda it: statistics[it].merge(order, it, partial(add, it)), range(ranks))]
    for model in models:
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
