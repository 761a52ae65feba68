"""The stand-in keeps each of its rules."""

import os
import time
from pathlib import Path

import pytest
import strict_nccl
import torch
from torch import distributed

from forking import fork
from warm import linux

pytestmark = linux


def on_two_ranks(function):
    def join_and_call(rank):
        import simulated_gpus  # noqa: F401

        store = distributed.FileStore("ranks", 2)
        distributed.init_process_group(strict_nccl.NAME, store=store, rank=rank, world_size=2)
        return function(rank) or 0

    pids = [fork(lambda rank=rank: join_and_call(rank), 1, 2) for rank in range(2)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0, 0], "see the captured output"


def test_it_rejects_what_nccl_rejects():
    def try_each(rank):
        whole = torch.ones(2, 2, dtype=torch.int32, device="cuda")
        for tensor, op, cause in [
            (torch.ones(2), distributed.ReduceOp.SUM, "device type cpu"),
            (whole.short(), distributed.ReduceOp.SUM, "data type is not supported"),
            (whole[:, 0], distributed.ReduceOp.SUM, "contiguous"),
            (whole, distributed.ReduceOp.BAND, "bitwise"),
        ]:
            with pytest.raises(Exception, match=cause):
                distributed.all_reduce(tensor, op)

    on_two_ranks(try_each)


def test_it_returns_at_once_and_the_host_spins_when_it_reads():
    def one_is_late(rank):
        while rank and not Path("returned").exists():
            time.sleep(0.01)
        time.sleep(0.5 * rank)
        distributed.all_reduce(total := torch.ones(1, device="cuda"))
        Path("returned").touch()
        before = time.thread_time()
        assert total.item() == 2
        assert rank or time.thread_time() > before
        distributed.barrier()

    on_two_ranks(one_is_late)


def test_it_never_reports_a_dead_peer():
    def one_leaves(rank):
        if rank == 0:
            distributed.all_reduce(torch.ones(1, device="cuda"))
            time.sleep(1)
            assert not strict_nccl.RECORDED[-1].retired

    on_two_ranks(one_leaves)


def test_it_pairs_by_order_and_gives_garbage():
    def differ(rank):
        distributed.all_reduce(total := torch.ones(1 + rank, device="cuda"))
        assert total.tolist() == [2, 1][: 1 + rank]
        distributed.barrier()

    on_two_ranks(differ)
