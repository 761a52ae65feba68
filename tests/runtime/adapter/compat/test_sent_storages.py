import multiprocessing

import pytest
import torch

from groundrod.runtime.adapter.compat.sent_storages import keep_sent_storages


@pytest.mark.in_fork
@pytest.mark.preloaded
def test_generators_reach_a_spawned_process():
    keep_sent_storages()
    generators = [torch.Generator().manual_seed(seed) for seed in range(3)]
    test = "assert [it.initial_seed() for it in generators] == [0, 1, 2]"
    process = multiprocessing.get_context("spawn").Process(
        target=exec, args=(test, {"generators": generators})
    )
    process.start()
    process.join(60)
    assert process.exitcode == 0
