"""Training on several processes works on this machine, for real and through the command line."""

import pytest
import torch

from harness import tiny_config, train
from tiny import SIZES
from warm import linux  # only: template


@pytest.mark.parametrize(
    ("strategy", "devices", "workers"),
    [
        ("single", 1, 0),  # only: template
        ("ddp", 2, 1),
        ("ddp_spawn", 2, 0),  # only: template
        pytest.param("ddp_fork", 3, 0, marks=linux),  # only: template
        ("hogwild", 2, 1),
    ],
)
@pytest.mark.thorough_except("ddp-*", "ddp_spawn-*", "hogwild-*")  # only: template
@pytest.mark.preloaded(but="*ddp_spawn*")  # only: template
def test_strategy_learns_in_one_run(strategy, devices, workers):
    run = train(
        tiny_config(),
        f"trainer.strategy={strategy}",
        f"trainer.devices={devices}",
        f"data.num_workers={workers}",
    )
    assert run.read("summary.json")["status"] == "finished"
    assert run.metrics["test/loss"] < 1e-3
    assert run.metrics["test/count"] == SIZES["test"]
    assert run.metrics["perf/samples_per_s"] > 0
    assert len(list(run.folder.glob("wandb/*run-*"))) == 1
    assert "warn" not in run.output.lower()
    assert "site-packages" not in run.output

    ranks = [run.read(f"rank{rank}.json") for rank in range(devices)]
    assert sorted(i for rank in ranks for i in rank["samples"]) == list(range(SIZES["train"]))
    assert len({rank["initial"] for rank in ranks}) == 1
    assert len({rank["final"] for rank in ranks}) == 1
    assert len({rank["random"] for rank in ranks}) == devices
    assert {rank["threads"] for rank in ranks} == {run.read("plan.json")["threads"]}
    assert {flag for rank in ranks for flag in rank["in_worker"]} == {workers > 0}

    last = torch.load(run.folder / "checkpoints/last.ckpt", weights_only=True)
    assert last["global_step"] == run.read("summary.json")["global_step"] > 0
    assert last["state_dict"]["layer.weight"].item() == ranks[0]["final"]
    assert (run.folder / "checkpoints/best.ckpt").exists()
