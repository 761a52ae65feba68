"""trainer.strategy as a node: the planner rules on it, and its class and arguments are used."""

import json
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy

from groundrod.runtime import Refusal
from groundrod.runtime.common.config.config import load_config
from groundrod.runtime.common.planning.facts import Facts
from groundrod.runtime.entries.planner import check_and_plan
from groundrod.runtime.entries.strategies import strategy_for

from moved_in import HYDRA, write
from warm import command, linux

STOCK = "_target_: lightning.pytorch.strategies."
LINUX, WINDOWS = Facts("linux", 8, 2), Facts("windows", 8, 2)


class Noting(DDPStrategy):
    def __init__(self, word: str, **options):
        super().__init__(start_method="fork", **options)
        self.word = word

    def on_train_end(self):
        noted = [self.word, self.model.bucket_bytes_cap, self.model.static_graph]
        Path(f"rank{self.global_rank}.json").write_text(json.dumps(noted))


class Drifts(Callback):
    def on_train_epoch_end(self, trainer, module):
        module.net[0].bias.data += trainer.global_rank


def planned(node, facts=LINUX, *settings):
    write({"exp.yaml": HYDRA})
    words = ["exp.yaml", "trainer.accelerator=auto", f"trainer.strategy={{{node}}}", *settings]
    config = load_config(words)
    plan = check_and_plan(config, facts)
    return plan, strategy_for(config, plan)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (STOCK + "DDPStrategy, find_unused_parameters: true", ("ddp", "popen", "nccl")),
        (STOCK + "DDPStrategy, start_method: spawn", ("ddp_spawn", "spawn", "nccl")),
        (STOCK + "DDPStrategy, process_group_backend: gloo", ("ddp", "popen", "gloo")),
        (f"_target_: {__name__}.Noting, word: a", ("ddp_fork", "fork", "nccl")),
        (STOCK + "FSDPStrategy, auto_wrap_policy: [torch.nn.Linear]", ("fsdp", "popen", "nccl")),
        (STOCK + "SingleDeviceStrategy, device: 'cuda:1'", ("single", None, None)),
        ("_target_: groundrod.runtime.HogwildStrategy", ("hogwild", "spawn", "gloo")),
        ("class_path: DDPStrategy, dict_kwargs: {static_graph: true}", ("ddp", "popen", "nccl")),
    ],
)
def test_the_plan_follows_the_node(node, expected):
    plan, _ = planned(node)
    assert (plan.strategy, plan.start_method, plan.backend) == expected
    assert plan.gpu_ids == ([1] if "cuda:1" in node else None)


def test_the_nodes_arguments_reach_the_strategy():
    assert planned(STOCK + "DDPStrategy, timeout: 90")[1]._timeout == timedelta(seconds=90)
    node = "_target_: groundrod.runtime.HogwildStrategy, optimizer_state: private"
    assert planned(node)[1].sharing == "private"


@pytest.mark.parametrize(
    ("node", "facts", "expected"),
    [
        (STOCK + "DDPStrategy, start_method: fork", WINDOWS, "which Windows does not have"),
        (STOCK + "DDPStrategy, process_group_backend: nccl", WINDOWS, "process_group_backend=gloo"),
        (STOCK + "DDPStrategy, find_unused_parameter: true", LINUX, "find_unused_parameters?"),
        (STOCK + "DDPStrategy, start_method: forkserver", LINUX, "start_method=spawn"),
        (STOCK + "FSDPStrategy", WINDOWS, "needs CUDA GPUs and NCCL"),
        (STOCK + "DeepSpeedStrategy, stage: 2", LINUX, "folder of shards"),
        (STOCK + "ModelParallelStrategy", LINUX, "tensor_parallel_size=1"),
        ("_target_: torch.nn.ReLU", LINUX, "is not a"),
    ],
)
def test_the_planner_refuses_what_cant_work(node, facts, expected):
    with pytest.raises(Refusal) as caught:
        planned(node, facts)
    assert expected in str(caught.value)


@linux
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.thorough
def test_a_users_class_trains_as_ddp_does_and_keeps_the_safeguards(static):
    write({"exp.yaml": HYDRA})
    node = f"{{_target_: {__name__}.Noting, word: mine, bucket_cap_mb: 1, static_graph: {static}}}"
    two = ["train", "exp.yaml", "trainer.devices=2"]
    command(*two, "run.dir=node", f"trainer.strategy={node}", "trainer.max_epochs=1")
    command("resume", "node", "trainer.max_epochs=2")
    assert json.loads(Path("rank1.json").read_text()) == ["mine", 2**20, static]
    command(*two, "run.dir=name", "trainer.strategy=ddp_fork")
    files = (f"{run}/checkpoints/last.ckpt" for run in ("node", "name"))  # they hold a partial
    torch.testing.assert_close(*(torch.load(it, weights_only=False)["state_dict"] for it in files))
    command("eval", "node")
    drifts = f"callbacks.a._target_={__name__}.Drifts"
    assert "net.0.bias" in command(*two, f"trainer.strategy={node}", drifts, expect=1).output
