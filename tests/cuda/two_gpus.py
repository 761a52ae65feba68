"""Importing this makes one GPU pass for two. NCCL rejects that, so the link falls back to gloo."""

import sys
from dataclasses import replace

import torch
from lightning.pytorch.accelerators import CUDAAccelerator

from groundrod.runtime.planning import facts, links

from tiny import Line  # noqa: F401


def on_first(backend, devices, *rest, real=links.try_link):
    return real(backend, ["cuda:0"] * len(devices), *rest)


links.try_link = on_first
sys.modules["groundrod.train"].gather = lambda: replace(facts.gather(), gpus=2)
CUDAAccelerator.parse_devices = staticmethod(lambda count: [0] * count)
CUDAAccelerator.get_parallel_devices = staticmethod(lambda ids: [torch.device("cuda:0")] * len(ids))
