"""What a machine really has."""

import ctypes
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from .cluster import Cluster, find_cluster

System = Literal["linux", "macos", "windows", "wsl"]
GB = 2**30


@dataclass(frozen=True)
class Facts:
    os: System
    cpus: int  # after affinity masks and cgroup quotas
    gpus: int = 0  # that torch can use: MPS on macOS, CUDA elsewhere
    memory: int = 64 * GB  # bytes available
    shared_memory: int | None = None  # bytes free in /dev/shm, where there is one
    unusable_gpu: Literal["cpu_build", "old_driver"] | None = None
    driver_cuda: int | None = None  # the newest major CUDA version that the driver runs
    notebook: bool = False
    accelerator_touched: bool = False
    cluster: Cluster | None = None
    omp_threads: int | None = None  # the user's OMP_NUM_THREADS


def gather() -> Facts:
    """Never initialises CUDA in this process, which would poison a later fork."""
    import torch

    system = this_system()
    driver = driver_cuda()
    unusable = diagnose_gpu(driver, torch.version.cuda)
    if system == "macos":
        gpus = int(torch.backends.mps.is_available())
    elif driver and "MIG" not in os.environ.get("CUDA_VISIBLE_DEVICES", ""):
        gpus = torch.cuda.device_count()  # asks NVML, as nvidia-smi just did, and not CUDA
    else:
        gpus = _count_gpus_in_child() if torch.version.hip or _has_cuda_driver() else 0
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


def this_system() -> System:
    if platform.system() == "Linux":
        return "wsl" if "microsoft" in platform.release().lower() else "linux"
    return "windows" if platform.system() == "Windows" else "macos"


def free_shared_memory() -> int | None:
    return shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else None


def usable_cpus(root: Path = Path("/")) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        # A quota on any enclosing group counts. Version 2 has one file, version 1 has two.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with suppress(OSError, ValueError):  # no such controller, or the quota is "max"
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    limits.append(max(1, quota // period))
    return min(limits)


def driver_cuda() -> int | None:
    """None when there is no NVIDIA GPU, or the user has hidden it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    driver = ask_nvidia_smi("driver_version").partition(".")[0]
    if not driver.isdecimal():
        return None
    return 13 if int(driver) >= 580 else 12 if int(driver) >= 525 else 11


def ask_nvidia_smi(fields: str) -> str:
    return _output("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader", seconds=10)


def _has_cuda_driver() -> bool:
    try:  # loading it is harmless; only cuInit is not
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return False
    return os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def _count_gpus_in_child() -> int:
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
