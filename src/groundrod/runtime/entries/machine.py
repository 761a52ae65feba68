"""Gather the facts about this machine. It is apart from the planner because it asks torch."""

import os
import sys
from dataclasses import replace

import torch

from ..common.planning import gpu_driver
from ..common.planning.cluster import find_cluster
from ..common.planning.facts import Facts, this_system
from ..common.planning.gpu_builds import has_kernels
from ..common.planning.limits import free_memory, free_shared_memory, usable_cpus


def gather_facts() -> Facts:
    """Look at the machine without starting CUDA, which would make a later fork unsafe."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    facts = Facts(
        os=this_system(),
        cpus=usable_cpus(),
        memory=free_memory(),
        shared_memory=free_shared_memory(),
        notebook=hasattr(sys, "ps1"),  # set by any interactive interpreter, Jupyter's too
        accelerator_touched=torch.cuda.is_initialized(),
        cluster=find_cluster(),
        omp_threads=int(threads) or None if threads.isdecimal() else None,
    )
    return _with_mps(facts) if facts.os == "macos" else _with_cuda(facts)


def _with_mps(facts: Facts) -> Facts:
    """Try the GPU in this very process, since nothing forks on macOS."""
    if not torch.backends.mps.is_available():
        return facts
    try:
        ones = torch.ones(8, 8, device="mps")
        (ones @ ones).cpu()
    except RuntimeError:
        return replace(facts, unusable_gpu="no_memory")
    return replace(facts, gpus=1)


def _with_cuda(facts: Facts) -> Facts:
    driver = gpu_driver.driver_cuda()
    if not (driver or torch.version.hip or gpu_driver.has_cuda_driver()):
        return facts
    facts = replace(facts, driver_cuda=driver)
    doubt = gpu_driver.diagnose_gpu(driver, torch.version.cuda)
    listed = gpu_driver.listed_capabilities()
    if doubt == "cpu_build":
        return replace(facts, unusable_gpu=doubt, capabilities=listed)
    plain = driver and not doubt and "MIG" not in os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if plain and all(has_kernels(torch.cuda.get_arch_list(), card) for card in listed):
        return replace(facts, gpus=torch.cuda.device_count())  # asks NVML, and not CUDA

    # Only CUDA itself knows its order of the GPUs, and whether NVIDIA's forward-compatibility
    # package makes up for an old driver.
    archs, seen = gpu_driver.start_cuda_in_child()
    if not seen:
        return replace(facts, unusable_gpu=doubt, capabilities=listed)
    ids = tuple(index for index, card in enumerate(seen) if has_kernels(archs, card))
    if len(ids) == len(seen):
        return replace(facts, gpus=len(ids))
    return replace(facts, gpus=len(ids), gpu_ids=ids, unusable_gpu="no_kernels", capabilities=seen)
