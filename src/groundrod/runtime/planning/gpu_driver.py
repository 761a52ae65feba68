"""What the NVIDIA driver says, asked without starting CUDA in this process."""

import ctypes
import os
import subprocess
import sys
from typing import Literal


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


def count_gpus_in_child() -> int:
    code = "import torch; print(torch.cuda.device_count())"
    return int(_output(sys.executable, "-c", code, seconds=120) or 0)


def _output(*command: str, seconds: float) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout


def diagnose_gpu(
    driver: int | None, torch_cuda: str | None
) -> Literal["cpu_build", "old_driver"] | None:
    if driver is None:
        return None
    if torch_cuda is None:
        return "cpu_build"
    # 13 stands for "13 or newer": nothing is known here about later drivers.
    return "old_driver" if driver < min(13, int(torch_cuda.partition(".")[0])) else None
