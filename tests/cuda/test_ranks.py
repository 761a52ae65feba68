"""Two ranks that share the GPU, over the real NCCL and over gloo, give the run of one process."""

import json
from pathlib import Path

import pytest
import torch
from beside_one import CONFIG, assert_as_one_process
from collective_cases import MISTAKES, assert_named, seconds_since_the_fault

from groundrod.runtime.entries.probes import same_run

from harness import finish, start
from warm import checkpoint, command, summary


def words(target, ranks, *settings):
    Path("beside.yaml").write_text(CONFIG)
    devices = [f"trainer.strategy={'ddp' if ranks > 1 else 'auto'}", f"trainer.devices={ranks}"]
    model = f"model._target_=two_gpus.{target}"
    return ["beside.yaml", model, "trainer.accelerator=cuda", *devices, *settings]


def train(folder, target, ranks, *settings, expect=0):
    arguments = words(target, ranks, *settings, f"run.dir={folder}")
    return command("train", *arguments, expect=expect, deadline=200).output


def backend(folder):
    return json.loads(Path(folder, "plan.json").read_text())["backend"]


@pytest.mark.parametrize(
    "case",
    [
        "same_modules.Typical",
        "same_modules.Typical model.workers=2 trainer.gradient_clip_val=1",
        "same_modules.ByBatchNumber",
        "same_modules.WithCallbacks",
        "same_modules.LogsLate",
        "same_modules.Sparse",
        "same_modules.Streamed",
        "same_modules.Typical run.exact_sums=true",
        "stateful_modules.Counters",
        "stateful_modules.Outputs",
        "scoring_modules.Keeps",
    ],
)
def test_nccl_gives_the_run_of_one_process(nccl, case):
    target, *settings = *case.split(), "run.batches_per_step=3"
    train("one", target, 1, *settings)
    output = train("many", target, 2, *settings)
    assert_as_one_process()
    assert backend("many") == "nccl", output
    assert "warning" not in output


def test_gloo_gives_the_run_of_one_process():
    train("one", "same_modules.Typical", 1, "run.batches_per_step=2")
    output = train("many", "same_modules.Typical", 2)
    assert_as_one_process()
    assert backend("many") == "gloo", output


def test_a_resume_on_other_devices_goes_on_with_the_same_run(nccl):
    settings = "same_modules.Typical", 1, "run.batches_per_step=2"
    train("one", *settings)
    train("many", *settings, "model.stop_at=2", expect=143)
    step = checkpoint("many")["global_step"]
    two = "trainer.strategy=ddp", "trainer.devices=2"
    command("resume", "many", *two, f"model.stop_at={step + 3}", expect=143, deadline=200)
    command("resume", "many", "trainer.strategy=auto", "trainer.devices=1", "model.stop_at=null")
    assert_as_one_process()


@pytest.mark.parametrize("case", MISTAKES)
def test_a_lone_or_different_collective_is_named_within_30_seconds(nccl, case):
    output = train("run", f"collective_cases.{case}", 2, "trainer.max_epochs=50", expect=1)
    assert_named(case, output)


def test_doctors_comparison_of_one_gpu_with_all(nccl):
    result = same_run.compare_runs("cuda", 2, f"two_gpus.{same_run.TASK}")
    assert result.ok, result.detail


def test_a_slow_rank_is_not_stopped(nccl):
    assert "warning" not in train("run", "collective_cases.Slow", 2)


def test_a_rank_that_fails_ends_the_other_under_torchrun(nccl):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    arguments = words("collective_cases.Fails", 2, "run.dir=run")
    finish(start("train", *arguments, launcher=launcher), expect=1)
    assert seconds_since_the_fault() < 30
    assert "the real cause" in summary("run")["error"]


@pytest.mark.parametrize(
    ("target", "setting"),
    [
        ("collective_cases.AllSkip", "trainer.precision=16-mixed"),
        ("collective_cases.Plain", "trainer.sync_batchnorm=true"),
        ("collective_cases.Plain", "trainer.strategy=fsdp"),
        ("collective_cases.Plain", "trainer.strategy=ddp_spawn"),
    ],
)
def test_it_trains_and_resumes(nccl, target, setting):
    train("whole", target, 2, setting)
    train("parts", target, 2, setting, "model.stop_at=3", expect=143)
    command("resume", "parts", "model.stop_at=null", deadline=200)
    weights = (checkpoint(it)["state_dict"] for it in ("whole", "parts"))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
