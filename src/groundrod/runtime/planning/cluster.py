"""What torchrun or SLURM says about this process."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import psutil

# What torchrun sets, and Lightning or torch would take as a sign that the ranks exist already.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "MASTER_PORT")
_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM's numbers for a batch script and an interactive shell


@dataclass(frozen=True)
class Cluster:
    launcher: Literal["torchrun", "srun", "sbatch"]  # sbatch: in a job, but not started by srun
    nodes: int = 1
    processes: int = 1  # on all nodes; under sbatch, the tasks that the job asked for
    rank: int = 0
    job: str = ""  # names the run's folder
    owner: str = ""  # stays the same when the launcher restarts its processes, and only then
    restarted: bool = False
    interactive: bool = False
    cpus_per_task: int = 0  # 0 where it isn't known

    @property
    def starts_ranks(self) -> bool:
        return self.launcher != "sbatch" and self.processes > 1


def find_cluster(environment: Mapping[str, str] = os.environ) -> Cluster | None:
    def number(name: str, default: int) -> int:
        return int(text) if (text := environment.get(name, "")).isdecimal() else default

    job = environment.get("SLURM_JOB_ID")
    requeued = number("SLURM_RESTART_COUNT", 0) > 0
    if "LOCAL_RANK" in environment and "WORLD_SIZE" in environment:
        agent = psutil.Process(os.getppid())
        owner = f"{int(agent.create_time())}-{agent.pid}"
        name = environment.get("TORCHELASTIC_RUN_ID", "none")
        name = owner if name == "none" else re.sub(r"[^\w.-]", "_", name)
        processes = number("WORLD_SIZE", 1)
        return Cluster(
            "torchrun",
            nodes=number("GROUP_WORLD_SIZE", processes // number("LOCAL_WORLD_SIZE", processes)),
            processes=processes,
            rank=number("RANK", 0),
            job=f"slurm-{job}" if job else f"torchrun-{name}",
            owner=owner,
            restarted=requeued or number("TORCHELASTIC_RESTART_COUNT", 0) > 0,
        )
    if not job and "SLURM_NTASKS" not in environment:
        return None
    rank = number("SLURM_PROCID", 0)
    step = number("SLURM_STEP_ID", number("SLURM_STEPID", _SPECIAL_STEPS))
    nodes = number("SLURM_STEP_NUM_NODES", number("SLURM_NNODES", 1))
    shell = environment.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return Cluster(
        "srun" if rank or step < _SPECIAL_STEPS else "sbatch",
        nodes=nodes,
        processes=number("SLURM_STEP_NUM_TASKS", number("SLURM_NTASKS", nodes)),
        rank=rank,
        job=f"slurm-{job}",
        restarted=requeued,
        interactive=shell or "SLURM_PTY_PORT" in environment,
        cpus_per_task=number("SLURM_CPUS_PER_TASK", 0),
    )
