import os
import pickle
import time
from pathlib import Path

import pytest
import torch
from torch import distributed

from groundrod.runtime.adapter.compat.flight_recorder import collectives_begun, progress, records

from forking import on_ranks
from warm import linux


@linux
def test_a_collective_is_recorded_as_it_is_queued_and_as_it_ends(monkeypatch):
    monkeypatch.setitem(os.environ, "TORCH_FR_BUFFER_SIZE", "2000")

    def queue_one(rank):
        before = collectives_begun()
        while rank == 1 and not Path("read").exists():
            time.sleep(0.01)
        work = distributed.all_reduce(torch.ones(2, 3), async_op=True)
        assert collectives_begun() == before + 1
        if rank == 0:
            ((queued, ended),), last = progress(), records(stacks=True)[-1]
            Path("read").touch()
            assert ended < queued == last.collective.number
            assert (last.collective.kind, last.collective.ranks) == (
                "all_reduce of [6] ['Float']",
                2,
            )
            assert "queue_one" in [it.name for it in last.stack()]
            assert not last.is_done
        work.wait()
        deadline = time.monotonic() + 30  # gloo's thread notes the end after it has told us
        while not records(stacks=False)[-1].is_done:
            assert time.monotonic() < deadline
        assert records(stacks=False, only_of_devices=True) == []

    on_ranks(2, queue_one)
    assert (collectives_begun(), progress(), records(stacks=True)) == (0, [], [])


@pytest.mark.in_fork
@linux
def test_the_entries_of_a_coalesced_collective_are_one():
    def entry(number, name, retired):
        own = {"collective_seq_id": number, "profiling_name": f"nccl:{name}", "retired": retired}
        same = {"process_group": ("0", ""), "pg_id": 0, "is_p2p": False, "state": "scheduled"}
        return own | same | {"time_created_ns": number}

    entries = [entry(1, "coalesced", False), entry(2, "_broadcast_oop", False)]
    entries += [entry(2, "coalesced", True), entry(3, "gather", True), entry(3, "coalesced", False)]
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    torch._C._distributed_c10d._dump_nccl_trace = lambda *_: pickle.dumps({"entries": entries})
    found = [(it.collective.kind, it.is_done) for it in records(False, only_of_devices=True)]
    assert found == [("_broadcast_oop", True), ("gather", True)]
