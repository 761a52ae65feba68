"""What a machine really has."""

import platform
from dataclasses import dataclass
from typing import Literal

from .cluster import Cluster

System = Literal["linux", "macos", "windows", "wsl"]
Unusable = Literal["cpu_build", "old_driver", "no_kernels", "no_memory"]
GB = 2**30


@dataclass(frozen=True)
class Facts:
    os: System
    cpus: int  # after affinity masks and cgroup quotas
    gpus: int = 0  # that torch can use: MPS on macOS, CUDA elsewhere
    memory: int = 64 * GB  # bytes available
    shared_memory: int | None = None  # bytes free in /dev/shm, where there is one
    unusable_gpu: Unusable | None = None  # why torch can't use a GPU that is there
    driver_cuda: int | None = None  # the newest major CUDA version that the driver runs
    notebook: bool = False
    accelerator_touched: bool = False
    cluster: Cluster | None = None
    omp_threads: int | None = None  # the user's OMP_NUM_THREADS
    capabilities: tuple[int, ...] = ()  # of NVIDIA GPUs, usable or not, if one is not; 86 is 8.6
    gpu_ids: tuple[int, ...] = ()  # of the usable GPUs, if others are among them

    @property
    def usable_gpus(self) -> list[int]:
        return list(self.gpu_ids or range(self.gpus))


def this_system() -> System:
    if platform.system() == "Linux":
        return "wsl" if "microsoft" in platform.release().lower() else "linux"
    return "windows" if platform.system() == "Windows" else "macos"
