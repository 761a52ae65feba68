import os
from pathlib import Path

import pytest

from groundrod.runtime.entries.probes.same_run import compare_runs

CORRUPTED = """
from groundrod.runtime.entries.probes.small_task import SmallTask

class Task(SmallTask):
    def on_before_optimizer_step(self, optimizer):
        self.net[0].weight.grad *= 1 + 0.1 * (self.trainer.strategy.world_size > 1)
"""


@pytest.mark.thorough
def test_one_device_and_all_agree():
    result = compare_runs("cpu", 2)
    assert result.ok, result.detail


@pytest.mark.preloaded
def test_a_link_that_corrupts_gradients_is_found():
    Path("corrupted.py").write_text(CORRUPTED)
    os.environ["PYTHONPATH"] += f"{os.pathsep}{Path.cwd()}"
    result = compare_runs("cpu", 2, "corrupted.Task")
    assert result.status == "wrong values", result.detail
