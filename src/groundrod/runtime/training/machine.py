"""Gather the facts about this machine. It is apart from the planner because it asks torch."""

import os
import sys

import psutil
import torch

from ..planning.cluster import find_cluster
from ..planning.facts import Facts, free_shared_memory, this_system, usable_cpus
from ..planning.gpu_driver import count_gpus_in_child, diagnose_gpu, driver_cuda, has_cuda_driver


def gather_facts() -> Facts:
    """Look at the machine without starting CUDA, which would make a later fork unsafe."""
    system = this_system()
    driver = driver_cuda()
    unusable = diagnose_gpu(driver, torch.version.cuda)
    if system == "macos":
        gpus = int(torch.backends.mps.is_available())
    elif driver and "MIG" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        gpus = torch.cuda.device_count()  # asks NVML, as nvidia-smi just did, and not CUDA
    else:
        gpus = count_gpus_in_child() if torch.version.hip or has_cuda_driver() else 0
    threads = os.environ.get("OMP_NUM_THREADS", "")
    return Facts(
        os=system,
        cpus=usable_cpus(),
        gpus=0 if unusable else gpus,
        memory=psutil.virtual_memory().available,
        shared_memory=free_shared_memory(),
        unusable_gpu=unusable,
        driver_cuda=driver,
        notebook=hasattr(sys, "ps1"),  # set by any interactive interpreter, Jupyter's too
        accelerator_touched=torch.cuda.is_initialized(),
        cluster=find_cluster(),
        omp_threads=int(threads) or None if threads.isdecimal() else None,
    )
