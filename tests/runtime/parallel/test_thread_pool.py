import subprocess
import sys

import pytest

# A new process, as the pool keeps the size that it was first given.
THREADS_OF_A_FORK = """
import os, torch
torch.set_num_threads(3)
torch.get_num_threads()  # after which torch no longer makes a fork's pool by itself
import groundrod.runtime.parallel
if not os.fork():
    os._exit(len(os.listdir("/proc/self/task")))
os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_fork_has_its_thread_pool_before_autograds_threads_could_race_to_make_it():
    program = [sys.executable, "-c", THREADS_OF_A_FORK]
    assert subprocess.run(program, timeout=120, check=False).returncode == 3
