import copy
from collections import deque
from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from groundrod.runtime.parallel.changes import Before, applied, change_of, equal
from groundrod.runtime.parallel.even_rows import rows_in, share_of


def stored(array, x):
    array[x % 3] = 100 + x
    return array


KINDS = {  # how the code changes it, its first value, and what a batch does
    "number": ("adds", 5, lambda it, x: it + x),
    "tensor": ("adds", torch.ones(2), lambda it, x: it.add_(x)),
    "list": ("adds", [1], lambda it, x: it.append([x]) or it),
    "window": ("adds", deque([[0]], maxlen=2), lambda it, x: it.append([x]) or it),
    "set": ("adds", {1}, lambda it, x: it | {x}),
    "lists by key": ("adds", {}, lambda it, x: it.setdefault(x % 2, []).append(x) or it),
    "bank": ("joins", torch.zeros(0, 1), lambda it, x: torch.cat([it, torch.tensor([[1.0 * x]])])),
    "highest": ("max", np.array([3, 0]), lambda it, x: np.maximum(it, x)),
    "cells": ("stores", np.zeros(3), stored),
}


@pytest.mark.parametrize("kind", KINDS)
@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_changes_applied_in_order_give_what_one_process_has(kind, batches):
    how, first, step = KINDS[kind]
    changes = []
    for batch in batches:
        before = Before(own := copy.deepcopy(first))
        changes.append(
            copy.deepcopy(change_of(before, step(own, batch), lambda *_: how, (0, "", ...)))
        )
    merged = reduce(applied, filter(None, changes), before.restored())
    expected = reduce(step, batches, copy.deepcopy(first))
    assert equal(*(list(it) if isinstance(it, deque) else it for it in (merged, expected)))


def test_rows_are_spread_evenly_with_their_texts():
    batches = [{"x": torch.arange(a, b), "name": list("abcde"[a:b])} for a, b in ((0, 4), (4, 5))]
    shares = [share_of(batches, 2, place) for place in (0, 1)]
    assert [(it["x"].tolist(), it["name"]) for it in shares] == [
        ([0, 1, 2], [*"abc"]),
        ([3, 4, 0], [*"dea"]),
    ]
    assert rows_in([torch.ones(2), torch.ones(3)]) is None
