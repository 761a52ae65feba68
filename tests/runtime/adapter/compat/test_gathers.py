from unittest.mock import patch

import torch

from groundrod.runtime.adapter.compat.gathers import hearing_gathers


def test_only_a_tensor_that_needs_a_gradient_is_heard():
    heard, learnt = [], torch.ones(1, requires_grad=True)
    with patch.object(torch.distributed, "all_gather") as stock:
        with hearing_gathers(lambda tensor, where: heard.append(tensor)):
            torch.distributed.all_gather([], learnt)
            torch.distributed.all_gather([], learnt.detach())
        assert stock.call_count == 2
    assert heard == [learnt]
