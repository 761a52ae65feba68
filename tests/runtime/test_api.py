import _thread
import os
import signal
import threading
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

import groundrod

import fragile
from harness import TESTS, tiny_config
from warm import checkpoint, summary

CELL = """
import torch, groundrod
torch.ones(2, requires_grad=True).sum().backward()
settings = {"trainer.strategy": "%s", "trainer.devices": 2, "wandb.tags": ["a b"]}
result = groundrod.run("tiny.yaml", settings)
assert result.metrics["test/loss"] < 1e-3 and result.checkpoint.is_relative_to(result.folder)
"""


@pytest.mark.thorough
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


@pytest.mark.preloaded
def test_interrupt_without_a_signal_stops_the_run_and_saves():
    """This is how a notebook's kernel is interrupted on Windows. It ends no blocking call."""
    over = threading.Event()

    def interrupt_once_saved():
        while not over.wait(0.05):
            if Path("run/checkpoints/last.ckpt").exists():
                _thread.interrupt_main()
                break

    threading.Thread(target=interrupt_once_saved, daemon=True).start()
    # It prints nothing while it trains, and never ends.
    settings = {"run.dir": "run", "run.checkpoint_every": 0.1, "wandb.mode": "disabled"}
    settings |= {"trainer.max_epochs": -1, "trainer.enable_progress_bar": False}
    # A shell ignores SIGINT in what it starts in the background.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            groundrod.run(fragile.config(), settings)
    finally:
        over.set()
        signal.signal(signal.SIGINT, handler)
    assert summary("run")["status"] == "interrupted"
    assert summary("run")["global_step"] == checkpoint("run")["global_step"] > 0


def test_bad_input_raises_a_refusal():
    with pytest.raises(groundrod.runtime.Refusal, match=r"Did you mean run\.seed"):
        groundrod.run(tiny_config(), {"run.sed": 1})
