"""The CPUs and the memory that this job may use, which SLURM and containers limit by cgroups."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_ROOT = Path("/")
# By version: the files with a limit, the one with what is used, and the prefix in memory.stat.
_MEMORY_FILES = {
    1: (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"),
    2: (["memory.max", "memory.high"], "memory.current", ""),
}


def _groups(root: Path) -> Iterator[tuple[int, Path]]:
    """Yield the version and the folder of each cgroup. A limit on an enclosing one counts too."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            yield 1 if controllers else 2, root / "sys/fs/cgroup" / controllers / level


def usable_cpus(root: Path = _ROOT) -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for version, folder in _groups(root):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if version == 1 else ["cpu.max"]
        with suppress(OSError, ValueError):  # no such controller, or the quota is "max"
            quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
            if quota > 0:
                limits.append(max(1, quota // period))
    return min(limits)


def free_memory(root: Path = _ROOT) -> int:
    """Return the bytes that can still be filled. The kernel gives up its cache of files first."""
    rooms = [psutil.virtual_memory().available]
    for version, folder in _groups(root):
        limits, usage, prefix = _MEMORY_FILES[version]
        for name in limits:
            with suppress(OSError, ValueError):
                room = int((folder / name).read_text()) - int((folder / usage).read_text())
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cached = (stats.get(f"{prefix}{it}_file", 0) for it in ("active", "inactive"))
                rooms.append(max(0, room + sum(map(int, cached))))
    return min(rooms)


def free_shared_memory(root: Path = _ROOT) -> int | None:
    """What is written to /dev/shm counts as the job's memory too."""
    folder = root / "dev/shm"
    return min(shutil.disk_usage(folder).free, free_memory(root)) if folder.is_dir() else None
