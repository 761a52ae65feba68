import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groundrod.runtime.adapter.compat.result_collection import Logged
from groundrod.runtime.adapter.metric_pooling import combine

LOGGED = Logged(
    "key",
    ("x", "x"),
    "validation_step",
    None,
    True,
    False,
    "mean",
    False,
    False,
    None,
    0,
    1,
    0,
    True,
)
REDUCERS = {"mean": lambda rows: sum(rows) / len(rows), "sum": sum, "min": min, "max": max}


def entries(*values, **fields):
    return [replace(LOGGED, value=value, **fields) for value in values]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.lists(st.integers(-9, 9), min_size=1, max_size=9), min_size=1, max_size=5),
    st.sampled_from(sorted(REDUCERS)),
)
def test_any_split_of_the_rows_gives_one_processs_value(shares, name):
    reduce = REDUCERS[name]
    ranks = [replace(LOGGED, reduce=name, value=reduce(rows), rows=len(rows)) for rows in shares]
    expected = reduce([row for rows in shares for row in rows])
    assert combine(ranks, on_step=False) == pytest.approx(expected)


def test_rank_zero_only_keeps_rank_zeros_value():
    assert combine(entries(1, 5, rank_zero_only=True), on_step=False) == 1


def test_step_value_leaves_out_a_rank_that_logged_it_steps_ago():
    assert combine(entries(1, 3) + entries(99, age=4), on_step=True) == 2


@pytest.mark.parametrize("name", sorted(REDUCERS))
def test_nan_on_any_rank_is_not_hidden(name):
    assert math.isnan(combine(entries(1, math.nan, reduce=name), on_step=False))
