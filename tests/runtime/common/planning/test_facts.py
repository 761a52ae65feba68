import os
import subprocess

import pytest
import torch

from groundrod.runtime.entries import machine


@pytest.mark.parametrize(
    ("driver", "build", "problem"),
    [("581.15", None, "cpu_build"), ("550.54.14", "13.0", "old_driver"), ("550.54", "12.6", None)],
)
def test_gpu_that_torch_cannot_use(monkeypatch, driver, build, problem):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    answer = subprocess.CompletedProcess([], 0, f"{driver}\n")
    monkeypatch.setattr(subprocess, "run", lambda *arguments, **options: answer)
    monkeypatch.setattr(machine, "this_system", lambda: "linux")
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    found = machine.gather_facts()
    assert (found.unusable_gpu, found.gpus) == (problem, 0 if problem else 1)
