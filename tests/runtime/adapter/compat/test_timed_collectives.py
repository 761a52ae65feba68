import pytest
from torch import distributed

from groundrod.runtime.adapter.compat.timed_collectives import timing_collectives


def test_a_collective_is_framed_even_if_it_fails():
    stock, heard = distributed.barrier, []
    timing = timing_collectives(heard.append, lambda it: heard.append(f"/{it}"), "waits")
    with timing, pytest.raises(ValueError, match="not been initialized"):
        distributed.barrier()
    assert (heard, distributed.barrier) == (["waits", "/waits"], stock)
