"""`make test-cuda`: every path that uses a GPU, for real. It needs Linux and one NVIDIA GPU."""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image

import fragile
from harness import finish, start, tiny_config, train
from warm import checkpoint, command, summary

SAMPLE = "data.source=sample"
SPY = "callbacks.spy._target_=spies.Devices"
HOGWILD = ["trainer.strategy=hogwild", "trainer.devices=2"]
CUDA = "trainer.accelerator=cuda"


def assert_ran_on(run, device, processes):
    seen = [run.read(f"devices{rank}.json") for rank in range(processes)]
    assert seen == [{"weights": device, "driver": device == "cuda"}] * processes
    assert "Warning" not in run.output.replace("UserWarning: TensorFloat32", ""), run.output
    assert "Traceback" not in run.output


@pytest.mark.parametrize(
    ("strategy", "devices", "setting"),
    [
        ("auto", 1, "data.num_workers=auto"),
        ("single", 1, "trainer.precision=16-mixed"),
        ("single", 1, "run.compile=true"),
        ("ddp", 1, "data.num_workers=2"),
        ("ddp_spawn", 1, "data.num_workers=1"),
        ("ddp_fork", 1, "trainer.precision=bf16-mixed"),
        ("fsdp", 1, "data.num_workers=auto"),
        ("hogwild", 4, "data.num_workers=1"),
        ("hogwild", 2, "hogwild.start_method=fork"),
        ("hogwild", 2, "trainer.precision=16-mixed"),
        ("hogwild", 2, "trainer.precision=bf16-true"),
    ],
)
def test_mnist_learns(strategy, devices, setting):
    settings = [f"trainer.strategy={strategy}", f"trainer.devices={devices}", setting]
    run = train("mnist_hogwild", SAMPLE, SPY, "trainer.max_epochs=3", *settings)
    assert run.metrics["test/acc"] > 0.93, run.output
    saved = torch.load(run.folder / "checkpoints/last.ckpt", "cpu", weights_only=True)
    assert saved["global_step"] == run.read("summary.json")["global_step"]
    assert_ran_on(run, "cuda", devices)


def test_two_ranks_on_one_gpu_use_the_cpu_and_say_how_to_use_the_gpu():
    run = train(tiny_config(), SPY, "trainer.accelerator=auto", "trainer.devices=2")
    assert "the GPU stays idle" in run.output
    assert_ran_on(run, "cpu", 2)


def test_a_link_that_nccl_rejects_falls_back_to_gloo():
    run = train(tiny_config(), SPY, CUDA, "model._target_=two_gpus.tiny.Line", "trainer.devices=2")
    assert run.read("plan.json")["backend"] == "gloo"
    assert run.metrics["test/loss"] < 1e-3
    assert run.read("rank0.json")["final"] == run.read("rank1.json")["final"]
    assert_ran_on(run, "cuda", 2)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a3c_solves_cartpole_with_four_workers(device):
    run = train("a3c_cartpole", SPY, f"trainer.accelerator={device}", "trainer.devices=4")
    assert run.metrics["eval/return"] > 400
    assert run.read("plan.json")["start_method"] == ("fork" if device == "cpu" else "spawn")
    assert_ran_on(run, device, 4)


@pytest.mark.parametrize("settings", [["a3c_pong", "model.lstm=true"], ["a3c_pendulum"]])
def test_a3c_with_images_memory_and_continuous_actions(settings):
    short = ["data.total_steps=8000", "data.eval_every=8000", "data.eval_max_steps=20"]
    run = train(*settings, SPY, CUDA, "trainer.devices=2", *short, "data.test_episodes=1")
    assert run.metrics["env_steps"] >= 8000
    assert_ran_on(run, "cuda", 2)


def test_evolve_agrees_with_the_cpu():
    short = ["evolve", "trainer.max_epochs=10"]
    train(*short, "run.dir=gpu", CUDA, "data.num_workers=2")
    command("train", *short, "run.dir=cpu", "trainer.accelerator=cpu", "data.num_workers=0")
    found = [summary(folder)["metrics"]["best/nll"] for folder in ("gpu", "cpu")]
    assert found[0] == pytest.approx(found[1], rel=1e-6)


def test_images_train_and_the_model_is_used_with_and_without_the_gpu():
    for colour in ("red", "blue"):
        Path("photos", colour).mkdir(parents=True)
        for number in range(20):
            Image.new("RGB", (40 + number, 40), colour).save(f"photos/{colour}/{number}.png")
    run = train("image_folder", SPY, "data.num_workers=2", "data.batch_size=4")
    assert_ran_on(run, "cuda", 1)
    for visible in ("0", "-1"):
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        rows = list(csv.DictReader(command("predict", run.folder, "photos").output.splitlines()))
        assert [row["class"] for row in rows] == ["blue"] * 20 + ["red"] * 20
        assert "val/acc" in command("eval", run.folder).output
        command("export", run.folder)


@pytest.mark.parametrize("setting", ["model.schedule=cycle", "trainer.precision=16-mixed"])
def test_resumed_run_is_bit_identical(setting):
    settings = ["train", fragile.config(), CUDA, setting]
    command(*settings, "run.dir=whole")
    command(*settings, "run.dir=broken", fault="stop step 0 26", expect=143)
    command("resume", "broken")
    weights = (checkpoint(folder)["state_dict"] for folder in ("whole", "broken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_fsdp_keeps_two_checkpoints_and_resumes():
    settings = ["mnist", SAMPLE, "trainer.strategy=fsdp", "trainer.devices=1"]
    run = train(*settings, "trainer.max_epochs=2")
    assert (run.folder / "checkpoints/previous.ckpt").exists()
    steps = run.read("summary.json")["global_step"]
    finish(start("resume", run.folder, "trainer.max_epochs=3"))
    assert run.read("summary.json")["global_step"] == steps * 3 // 2
    assert run.metrics["test/acc"] > 0.93


@pytest.mark.parametrize("then", ["cuda", "cpu"])
def test_hogwild_stops_on_request_and_goes_on(then):
    settings = ["run.dir=run", "data.num_workers=1"]
    process = start("train", fragile.config(), CUDA, *HOGWILD, "model.pause=0.2", *settings)
    while not Path("run/checkpoints/last.ckpt").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.05)
    for each in (process, *psutil.Process(process.pid).children(recursive=True)):  # as SLURM does
        each.terminate()
    finish(process, expect=143)
    assert summary("run")["global_step"] < 36
    finish(
        start("resume", "run", f"trainer.accelerator={then}", "model.pause=0", "data.num_workers=0")
    )
    assert summary("run")["global_step"] == 36


def test_non_finite_loss_stops_the_run():
    run = command("train", fragile.config(), CUDA, fault="nan step 0 30", expect=1)
    assert "the loss became nan at step 30" in run.output
    assert checkpoint(run.folder)["global_step"] == 24


@pytest.mark.parametrize(
    ("settings", "code", "expected"),
    [
        (["model._target_=spies.Cached", *HOGWILD], 2, "model.cache['mask'] is on the device cuda"),
        (["data._target_=spies.BoundCollate"], 1, "collate_fn.__self__.params is on the device"),
        (["model._target_=spies.Warmed", "trainer.strategy=ddp_fork"], 2, "has used a GPU"),
        (["trainer.devices=2"], 2, "2 processes need a GPU each"),
    ],
)
def test_what_cannot_work_is_named(settings, code, expected):
    run = train(tiny_config(), CUDA, *settings, expect=code)
    assert expected in run.output
    assert "Traceback" not in run.output


def test_hogwild_by_hand():
    output = subprocess.check_output([sys.executable, "-m", "spies"], text=True, timeout=240)
    assert "slope 3.0" in output


def test_sweep_gives_each_trial_the_gpu():
    words = ["${env}", "${interpreter}", "-m", "groundrod", "train", tiny_config(), CUDA, "${args}"]
    space = {"method": "grid", "command": words, "parameters": {"run.seed": {"values": [1, 2]}}}
    Path("sweep.yaml").write_text(json.dumps(space))
    del os.environ["CUDA_VISIBLE_DEVICES"]
    plans = finish(start("sweep", "sweep.yaml")).folder.glob("trial-*/plan.json")
    assert [json.loads(plan.read_text())["accelerator"] for plan in plans] == ["cuda"] * 2


def test_doctor_tries_the_gpu():
    checks = json.loads(finish(start("doctor", "--json")).output)["checks"]
    assert {check["name"]: check["status"] for check in checks}["cuda:0"] == "ok"
