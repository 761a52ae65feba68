"""Importing this makes one GPU pass for several. `two_gpus.MODULE.CLASS` is a target that does so.

NCCL rejects ranks that share a GPU, so without the fixture `nccl` the link falls back to gloo.
"""

import importlib
from dataclasses import replace

import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from groundrod.runtime.entries import machine, planner
from groundrod.runtime.entries.probes import gpu_link, small_task  # noqa: F401


def __getattr__(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        raise AttributeError(name) from None


def on_first(backend, devices, *rest, real=gpu_link.try_link):
    return real(backend, ["cuda:0"] * len(devices), *rest)


gpu_link.try_link = on_first
planner.gather_facts = lambda: replace(machine.gather_facts(), gpus=4)
CUDAAccelerator.parse_devices = staticmethod(lambda count: [0] * count)
CUDAAccelerator.get_parallel_devices = staticmethod(lambda ids: [torch.device("cuda:0")] * len(ids))
