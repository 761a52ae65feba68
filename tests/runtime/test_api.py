import os
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import groundrod

from harness import TESTS, tiny_config

CELL = """
import torch, groundrod
torch.ones(2, requires_grad=True).sum().backward()
settings = {"trainer.strategy": "%s", "trainer.devices": 2, "wandb.tags": ["a b"]}
result = groundrod.run("tiny.yaml", settings)
assert result.metrics["test/loss"] < 1e-3 and result.checkpoint.is_relative_to(result.folder)
"""


def test_two_processes_twice_in_a_real_kernel():
    tiny_config()
    os.environ.update(PYTHONPATH=str(TESTS), IPYTHONDIR=str(Path("ipython").absolute()))
    manager, client = start_new_kernel(startup_timeout=120)
    shown = []
    try:
        for strategy in ("ddp", "hogwild"):
            reply = client.execute_interactive(
                CELL % strategy, timeout=140, output_hook=shown.append
            )
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert "".join(message["content"].get("text", "") for message in shown).count("finished:") == 2
    assert len(list(Path("runs").iterdir())) == 2


def test_bad_input_raises_a_refusal():
    with pytest.raises(groundrod.runtime.Refusal, match=r"Did you mean run\.seed"):
        groundrod.run(tiny_config(), {"run.sed": 1})
