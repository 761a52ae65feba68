import os
from types import SimpleNamespace

import psutil
import pytest

from groundrod.runtime.common.planning import limits


def tree(root, cgroup, files):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": cgroup}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("1:cpu:/gone", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_cpu_quota(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert limits.usable_cpus(tree(tmp_path, cgroup, files)) == expected


def second(folder="", limit=1000, high="max"):
    stat = "anon 400\nshmem 100\nactive_file 50\ninactive_file 150"
    files = {"max": limit, "high": high, "current": 700, "stat": stat}
    return {f"{folder}memory.{name}": text for name, text in files.items()}


def first(folder, limit=1000):
    stat = "inactive_file 1\ntotal_active_file 50\ntotal_inactive_file 150"
    files = {"limit_in_bytes": limit, "usage_in_bytes": 700, "stat": stat}
    return {f"memory/{folder}memory.{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", second(), 500),
        ("0::/", second(limit="max"), 9000),
        ("0::/", second(high=800), 300),
        ("0::/", second(limit=100), 0),
        ("0::/job/step", second("job/") | second("job/step/", "max"), 500),
        ("4:memory:/slurm/job\n0::/", first("slurm/job/"), 500),
        ("4:memory:/docker/outside", first(""), 500),
        ("4:memory:/", first("", 2**63 - 4096), 9000),
    ],
)
def test_memory_and_shared_memory_are_the_jobs_own(tmp_path, monkeypatch, cgroup, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    assert limits.free_memory(tree(tmp_path, cgroup, files)) == expected
    assert limits.free_shared_memory(tmp_path) is None
    (tmp_path / "dev/shm").mkdir(parents=True)
    assert limits.free_shared_memory(tmp_path) == expected
