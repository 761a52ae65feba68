import os
import signal
import sys
import threading
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader

from groundrod.runtime.adapter.compat.stacks import (
    activity,
    is_lost_peer,
    is_lost_worker,
    is_mismatch,
)
from groundrod.runtime.parallel.peers import checked_collectives

from forking import fork, on_ranks
from warm import linux


def activity_of(thread):
    frames = traceback.walk_stack(sys._current_frames()[thread.ident])
    return activity([frame.f_code for frame, _ in frames])


def touch_once_busy_with(expected, path):
    """From another thread, as the heartbeat looks."""

    def watch():
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and activity_of(threading.main_thread()) != expected:
            time.sleep(0.01)
        Path(path).write_text(activity_of(threading.main_thread()))

    threading.Thread(target=watch, daemon=True).start()


def wait_for(path):
    while not (Path(path).exists() and (text := Path(path).read_text())):
        time.sleep(0.01)
    return text


def test_compiling_is_told_from_computing():
    seen = []

    def backend(graph, inputs):
        seen.append(activity_of(threading.current_thread()))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert (seen, activity_of(threading.current_thread())) == (["compiling"], "computing")


@linux
def test_wait_for_a_loader_worker_is_recognised():
    options = {"multiprocessing_context": "fork", "collate_fn": lambda _: wait_for("seen")}
    batches = iter(DataLoader(range(1), num_workers=1, **options))
    touch_once_busy_with("waiting for data", "seen")
    assert list(batches) == ["waiting for data"]


@linux
def test_wait_for_another_rank_and_its_loss_are_recognised():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

    def join(rank):
        store = distributed.FileStore("store", 2)
        options = {"rank": rank, "world_size": 2, "timeout": timedelta(seconds=60)}
        distributed.init_process_group("gloo", store=store, **options)

    def leave():
        join(1)
        wait_for("seen")
        return 0

    def wait():
        join(0)
        touch_once_busy_with("waiting for ranks", "seen")
        with pytest.raises(RuntimeError) as caught:
            distributed.all_reduce(torch.ones(1))
        assert is_lost_peer(caught.value), caught.value
        return 0

    ranks = [fork(function, 1, 2) for function in (leave, wait)]
    assert [os.waitpid(pid, 0)[1] for pid in ranks] == [0, 0]
    assert Path("seen").read_text() == "waiting for ranks"
    assert not is_lost_peer(RuntimeError("shapes cannot be multiplied"))


@linux
def test_different_collectives_are_recognised():
    def differ(rank):
        with checked_collectives(True):
            group = distributed.new_group()
        with pytest.raises(RuntimeError) as caught:
            distributed.all_reduce(torch.ones(1 + rank), group=group)
        assert is_mismatch(caught.value), caught.value

    on_ranks(2, differ)
    assert not is_mismatch(RuntimeError("size mismatch"))


@linux
def test_killed_worker_is_told_from_one_that_raises():
    def raises(batch):
        raise RuntimeError("its own")

    for collate, lost in ((raises, False), (lambda _: os.kill(os.getpid(), signal.SIGKILL), True)):
        options = {"multiprocessing_context": "fork", "collate_fn": collate}
        with pytest.raises(RuntimeError) as caught:
            list(DataLoader(range(1), num_workers=1, **options))
        assert is_lost_worker(caught.value) == lost
