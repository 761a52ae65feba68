"""What the NVIDIA driver says, asked without starting CUDA in this process."""

import ctypes
import os
import re
import subprocess
import sys
from typing import Any, Literal

from .gpu_builds import has_kernels

_ASK_CUDA = """
import torch
torch.cuda.init()
print(*torch.cuda.get_arch_list())
for index in range(torch.cuda.device_count()):
    print(*torch.cuda.get_device_capability(index), sep=".")
"""


def driver_cuda() -> int | None:
    """Return the newest major CUDA version that the driver runs, or None with no visible GPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    driver = ask_nvidia_smi("driver_version").partition(".")[0]
    if not driver.isdecimal():
        return None
    return 13 if int(driver) >= 580 else 12 if int(driver) >= 525 else 11


def ask_nvidia_smi(fields: str) -> str:
    return _output("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader", seconds=10)


def has_cuda_driver() -> bool:
    try:  # loading it is harmless; only cuInit is not
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def listed_capabilities() -> tuple[int, ...]:
    """Return the compute capability of each GPU, hidden ones too. An old driver lists none."""
    return _capabilities(ask_nvidia_smi("compute_cap"))


def gpus_for_trials() -> list[str]:
    """Return the visible GPUs. Of several kinds, leave out those that torch has no kernels for."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(ask_nvidia_smi("uuid").split()))
    gpus = [gpu for gpu in visible.split(",") if gpu not in ("", "-1")]
    if len(gpus) < 2 or len({*listed_capabilities()}) < 2:
        return gpus
    archs, seen = start_cuda_in_child(CUDA_VISIBLE_DEVICES=visible)
    return [gpu for gpu, card in zip(gpus, seen, strict=False) if has_kernels(archs, card)]


def start_cuda_in_child(**variables: str) -> tuple[list[str], tuple[int, ...]]:
    """Return the build's arch list, and the compute capabilities of the GPUs that CUDA finds."""
    text = _output(sys.executable, "-c", _ASK_CUDA, seconds=120, **variables)
    return re.findall(r"(?:sm|compute)_\w+", text), _capabilities(text)


def _capabilities(text: str) -> tuple[int, ...]:
    found = re.findall(r"^(\d+)\.(\d)$", text, re.MULTILINE)
    return tuple(10 * int(major) + int(minor) for major, minor in found)


def _output(*command: str, seconds: float, **variables: str) -> str:
    options: dict[str, Any] = {"env": os.environ | variables, "timeout": seconds}
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
    except (OSError, subprocess.SubprocessError):
        return ""
    return str(done.stdout)


def diagnose_gpu(
    driver: int | None, torch_cuda: str | None
) -> Literal["cpu_build", "old_driver"] | None:
    if driver is None:
        return None
    if torch_cuda is None:
        return "cpu_build"
    # 13 stands for "13 or newer": nothing is known here about later drivers.
    return "old_driver" if driver < min(13, int(torch_cuda.partition(".")[0])) else None
