from traceback import extract_tb

import pytest
import torch

from groundrod.runtime.adapter.compat.operations import Origins, is_finite

pytestmark = pytest.mark.in_fork


def named(operations):
    return [(it.name, it.value) for it in operations]


def test_a_value_is_followed_through_views_and_past_harmless_ones():
    with Origins() as origins:
        scores = torch.empty(2, 2).zero_()
        mask = scores.masked_fill(torch.eye(2, dtype=torch.bool), -torch.inf)
        both = (mask + (scores - 1).sqrt()).t()
        full = scores.log()[0].softmax(0)
        mended = (scores / 0).nan_to_num_().log()
    assert named(origins.of(both)) == [("sqrt", "nan")]
    assert named(origins.of(full)) == [("log", "inf"), ("_softmax", "nan")]
    assert named(origins.of(mended)) == [("log", "inf")]
    assert origins.of(scores) == ()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_a_gradient_is_followed_into_the_weights_from_its_forward_line(options):
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.Adam([weight], **options)
    with Origins() as origins:
        root = weight.sqrt()
        root.sum().backward()
        optimizer.step()
    first = origins.of(weight)[0]
    assert (first.name, first.stage) == ("div of SqrtBackward0", "the backward pass")
    assert "root = weight.sqrt()" in [it.line for it in extract_tb(first.trace)]


def test_sparse_gradients_are_followed():
    table = torch.nn.Embedding(3, 2, sparse=True)
    with Origins() as origins:
        (table(torch.tensor([1])) * 0).sqrt().sum().backward()
        torch.optim.SGD(table.parameters()).step()
    assert not is_finite(table.weight.grad)
    assert origins.of(table.weight)[0].name == "div of SqrtBackward0"
