import pytest

from groundrod.runtime import Refusal
from groundrod.runtime.planning.cluster import find_cluster
from groundrod.runtime.planning.facts import Facts
from groundrod.runtime.planning.request import Request
from groundrod.runtime.planning.rules import make_plan


def slurm(nodes, tasks, **more):
    variables = {"JOB_ID": 7, "NNODES": nodes, "NTASKS": tasks, "PROCID": 0} | more
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def plan(environment, **request):
    return make_plan(Facts("linux", 8, cluster=find_cluster(environment)), Request(**request))


TORCHRUN = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}


@pytest.mark.parametrize("environment", [TORCHRUN, slurm(2, 4, STEP_ID=0)])
def test_plan_follows_the_launcher(environment):
    made = plan(environment)
    assert (made.strategy, made.num_nodes, made.devices, made.external) == ("ddp", 2, 2, True)
    assert not {"MASTER_ADDR", "GLOO_SOCKET_IFNAME"} & made.environment.keys()


@pytest.mark.parametrize(
    ("environment", "asked", "line"),
    [
        (slurm(1, 1, STEP_ID=0), {"devices": 2}, "srun --nodes=1 --ntasks-per-node=2 python"),
        (slurm(2, 4), {}, "srun --nodes=2 --ntasks-per-node=2 python"),
        (slurm(2, 4, STEP_ID=0), {"devices": 4}, "srun --nodes=2 --ntasks-per-node=4 python"),
        (slurm(2, 3, STEP_ID=0), {}, "srun --nodes=2 --ntasks-per-node=1 python"),
        (TORCHRUN, {"devices": 3}, "torchrun --nnodes=2 --nproc-per-node=3"),
        ({}, {"num_nodes": 2}, "torchrun --nnodes=2 --nproc-per-node=1"),
        (slurm(1, 2, STEP_ID=0), {"strategy": "hogwild"}, "trainer.strategy=ddp"),
        ({}, {"num_nodes": 2, "strategy": "hogwild"}, "trainer.num_nodes=1"),
    ],
)
def test_mismatch_is_refused_with_the_right_line(environment, asked, line):
    with pytest.raises(Refusal) as caught:
        plan(environment, **asked)
    assert line in caught.value.fix


def test_one_task_may_start_its_own_workers():
    assert plan(slurm(1, 1, STEP_ID=0), strategy="hogwild", devices=4).start_method == "fork"
    assert plan(slurm(1, 1, STEP_ID=0, JOB_NAME="bash"), devices=2).start_method == "popen"
