import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

from groundrod.runtime.adapter.compat.unwrapping import unwrap

from forking import on_ranks
from warm import linux

pytestmark = [linux, pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(120)]


@pytest.mark.parametrize("original", [True, False])
def test_module_is_as_it_was_before_it_was_sharded(original):
    def sharded(module):
        halves = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
        options = {"mixed_precision": halves, "use_orig_params": original}
        return FullyShardedDataParallel(module, device_id=torch.device("cpu"), **options)

    def run(rank):
        torch.manual_seed(0)
        module, rows = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), torch.ones(2, 3)
        module[2].weight = module[0].weight
        module.register_buffer("scale", torch.ones(1))
        plain = copy.deepcopy(module)
        module[1] = sharded(module[1])
        (wrapper := sharded(module))(rows).sum().backward()
        unwrap(wrapper, offload=False)
        torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=0)
        assert torch.equal(module(rows), plain(rows))
        assert module[2].weight is module[0].weight
        assert [vars(it).keys() for it in module.modules()] == [
            vars(it).keys() for it in plain.modules()
        ]
        module(rows).sum().backward()

    on_ranks(2, run)
