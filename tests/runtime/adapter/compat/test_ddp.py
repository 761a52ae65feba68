import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from groundrod.runtime.adapter.compat.ddp import (
    CompletingDDP,
    share_buffers,
    shared_parameters,
    trains_only,
)

from forking import on_ranks
from warm import linux

pytestmark = linux


class Branches(nn.Module):
    device = torch.device("cpu")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(2, 1) for _ in range(3))
        self.table = nn.Embedding(4, 2, sparse=True)
        self.register_buffer("mark", torch.zeros(()))

    def forward(self, chosen):
        loss = torch.zeros((), requires_grad=True)
        for each in chosen:
            loss = loss + self.layers[each](self.table(torch.tensor([each]))).square().sum()
        return loss


def gradients(module):
    found = module.named_parameters()
    return {name: None if each.grad is None else each.grad.to_dense() for name, each in found}


def on_one_process(module, choices):
    alone = copy.deepcopy(module)
    (sum(map(alone, choices)) / len(choices)).backward()
    return gradients(alone)


def test_torchs_own_wrapper_fails_on_an_unused_parameter():
    def step_twice(rank):
        wrapper = DistributedDataParallel(Branches())
        wrapper([0]).backward()
        with pytest.raises(RuntimeError, match="finished reduction"):
            wrapper([0]).backward()

    on_ranks(1, step_twice)


@pytest.mark.parametrize("within_backward", [False, True])
def test_gradients_are_those_of_one_process_whichever_parameters_each_rank_uses(within_backward):
    def step(rank):
        module = Branches()
        wrapper = CompletingDDP(module)
        assert gradients(module).keys() == gradients(Branches()).keys()
        for choices in ([0, 1, 2], [0, 1, 2]), ([0], [1]), ([], [2]), ([], []), ([1], [1]):
            module.zero_grad()
            expected, loss = on_one_process(module, choices), wrapper(choices[rank])
            wrapper.expect_backward()
            if within_backward:
                wrapper.complete_at_the_end_of(loss)
            loss.backward()
            if not within_backward:
                wrapper.complete()
            torch.testing.assert_close(gradients(module), expected)

    on_ranks(2, step)


def test_new_wrapper_takes_over_between_the_forward_and_the_backward_pass():
    def thaw(rank):
        module = Branches()
        module.layers[1].requires_grad_(False)
        old = CompletingDDP(module)
        module.layers[1].requires_grad_(True)
        expected, loss = on_one_process(module, ([0], [1])), old([rank])
        new = CompletingDDP(module, also=old.averaged, init_sync=False)
        new.take_over(old, loss)
        new.expect_backward()
        loss.backward()
        new.complete()
        torch.testing.assert_close(gradients(module), expected)

    on_ranks(2, thaw)


def test_buffers_are_shared_on_request():
    def share(rank):
        wrapper = CompletingDDP(Branches())
        wrapper.module.mark += 5 + rank
        share_buffers(wrapper)
        assert wrapper.module.mark == 5

    on_ranks(2, share)


def test_parameters_that_ddp_ignores_are_not_shared():
    module = nn.Linear(1, 1)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    assert list(shared_parameters(module)) == ["weight"]


def test_a_layer_that_is_thawed_is_noticed():
    net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1).requires_grad_(False))
    known = set(net[0].parameters())
    assert trains_only(net, known)
    assert not trains_only(net.requires_grad_(), known)
