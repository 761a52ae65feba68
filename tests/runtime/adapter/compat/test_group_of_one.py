import sys

import pytest
import torch

from groundrod.runtime.adapter.compat.group_of_one import _is_for_shards

FSDP = "torch.distributed.fsdp._runtime_utils"


def called_through(*modules):
    """Return the innermost frame of calls that pass through these, from the outside in."""
    call = sys._getframe
    for name in reversed(modules):
        code = compile("lambda: inner()", __file__ if name == "model" else torch.__file__, "eval")
        call = eval(code, {"__name__": name, "inner": call})
    return call()


@pytest.mark.parametrize(
    ("callers", "expected"),
    [
        (["model", FSDP, "torch.overrides"], True),
        ([FSDP, "model"], False),
        (["model", "timm.utils", "torch.distributed.nn.functional"], False),
    ],
)
def test_only_fsdps_own_collectives_are_for_shards(callers, expected):
    frame = called_through(*callers, "torch.distributed.distributed_c10d")
    assert _is_for_shards(frame) == expected
