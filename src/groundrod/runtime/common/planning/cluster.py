"""What a launcher, such as torchrun, srun or mpirun, says about this process."""

import os
import re
import sys
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import psutil

from ..processes import environment_of

# sbatch: in a SLURM job, but not started by srun. env: whatever has set only a rank and a size.
Launcher = Literal["torchrun", "srun", "sbatch", "mpirun", "jsrun", "env"]
# What torchrun sets, and Lightning or torch would take as a sign that the ranks exist already.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "MASTER_PORT")

_PARTS = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_MPI: list[tuple[Launcher, list[str]]] = [
    ("jsrun", [f"JSM_NAMESPACE_{part}" for part in _PARTS]),  # LSF's
    ("mpirun", [f"OMPI_COMM_WORLD_{part}" for part in _PARTS]),  # Open MPI
    ("mpirun", [f"MV2_COMM_WORLD_{part}" for part in _PARTS]),  # MVAPICH
    ("mpirun", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]),  # MPICH, Intel MPI
]
_RANK_AND_SIZE = [("RANK", "WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")]
# With these, an srun inside a job hides the other tasks' GPUs from each task.
_GPU_BINDINGS = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")
_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM's numbers for a batch script and an interactive shell

Environment = Mapping[str, str]


@dataclass(frozen=True)
class Cluster:
    launcher: Launcher
    nodes: int = 1
    processes: int = 1  # on all nodes; under sbatch, the tasks that the job asked for
    rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    hosts: str = ""  # rank 0's host, or a SLURM list that starts with it; empty if unknown
    port: int = 29500  # all ranks arrive at the same one
    job: str = ""  # names the run's folder
    owner: str = ""  # stays the same when the launcher restarts its processes, and only then
    requeued: bool = False  # by SLURM
    interactive: bool = False
    # What this node's processes were given together, or 0. Each may see only its own part.
    cpus: int = 0
    gpus: int = 0
    gpu_bindings: tuple[str, ...] = ()  # the variables that would hide GPUs in the next srun too

    @property
    def starts_ranks(self) -> bool:
        return self.launcher != "sbatch" and self.processes > 1

    @property
    def first_host(self) -> str:
        """Of node[03-05,9],other it is node03."""
        return re.sub(r"\[(\d+)[^]]*]", r"\1", self.hosts).partition(",")[0]

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.processes // self.nodes) if self.starts_ranks else 1

    def continues(self, owners: str | None) -> bool:
        """Tell whether this launch is a further try at a run that these agents have started.

        After a restart rank 0 may belong to any of them. torchrun's count of restarts says nothing,
        because it also restarts a launch that was refused for naming another one's run.
        """
        return self.requeued or self.owner in (owners or "").split()


def find_cluster(environment: Environment = os.environ) -> Cluster | None:
    """Return the innermost launcher, since torchrun and mpirun may run inside a SLURM job."""
    if cluster := _innermost(environment):
        host = environment.get("MASTER_ADDR") or cluster.hosts
        return replace(cluster, hosts=host, port=_number(environment, "MASTER_PORT", cluster.port))
    return None


def _innermost(environment: Environment) -> Cluster | None:
    slurm, mpi, torchrun = _slurm(environment), _mpi(environment), _torchrun(environment)
    outer = mpi or slurm
    # A script may have copied the outer launcher's ranks into some of torchrun's variables.
    copied = torchrun and outer and outer.starts_ranks and outer.processes == torchrun.processes
    inner = mpi if copied and "LOCAL_WORLD_SIZE" not in environment else torchrun or mpi
    if not inner and not (slurm and slurm.starts_ranks):
        inner = _rank_and_size(environment)
    if inner and slurm and "SLURM_JOB_ID" in environment:
        return replace(inner, job=slurm.job, requeued=slurm.requeued)
    return inner or slurm


def _torchrun(environment: Environment) -> Cluster | None:
    if not {"LOCAL_RANK", "WORLD_SIZE"} <= environment.keys():
        return None
    name = environment.get("TORCHELASTIC_RUN_ID")
    # Without an agent the parent may be a shell, whose next launch is no restart.
    owner = _identity(_starter("TORCHELASTIC_RUN_ID")) if name else ""
    if name in (None, "none"):
        name = owner or _identity(psutil.Process())
    processes = _number(environment, "WORLD_SIZE", 1)
    each = _number(environment, "LOCAL_WORLD_SIZE", processes)
    local_rank = _number(environment, "LOCAL_RANK", 0)
    rank = _number(environment, "RANK", local_rank)
    return Cluster(
        "torchrun",
        nodes=_number(environment, "GROUP_WORLD_SIZE", processes // each),
        processes=processes,
        rank=rank,
        local_rank=local_rank,
        node_rank=_number(environment, "GROUP_RANK", rank // each),
        hosts=environment.get("MASTER_ADDR", "127.0.0.1"),
        job="torchrun-" + re.sub(r"[^\w.-]", "_", str(name)),
        owner=owner,
    )


def _mpi(environment: Environment) -> Cluster | None:
    found = [(launcher, names) for launcher, names in _MPI if set(names) <= environment.keys()]
    if not found:
        return None
    launcher, names = found[0]
    rank, processes, local_rank, each = (int(environment[name]) for name in names)
    nodes, starter = -(-processes // each), _starter(names[0])
    launch = environment.get("PMIX_NAMESPACE") or (_identity(starter) if nodes == 1 else "")
    launch += environment.get("SLURM_JOB_ID", "") + environment.get("LSB_JOBID", "")
    return Cluster(
        launcher,
        nodes=nodes,
        processes=processes,
        rank=rank,
        local_rank=local_rank,
        # The ranks fill one node after the other, or are dealt to the nodes in turn.
        node_rank=rank // each if rank % each == local_rank else rank % nodes,
        hosts=environment.get("MASTER_ADDR") or _schedulers_hosts(environment, launcher),
        port=_port(zlib.crc32(launch.encode())),
        job=f"{launcher}-{_identity(starter)}",
        cpus=_cpus_if_bound(starter),
    )


def _rank_and_size(environment: Environment) -> Cluster | None:
    """Read a launcher that doesn't say who shares a machine, such as Kubeflow's."""
    for rank_name, size_name in _RANK_AND_SIZE:
        if rank_name in environment and (processes := _number(environment, size_name, 1)) > 1:
            rank, host = _number(environment, rank_name, 0), environment.get("MASTER_ADDR", "")
            together = host in ("localhost", "::1") or host.startswith("127.")
            return Cluster(
                "env",
                nodes=1 if together else processes,
                processes=processes,
                rank=rank,
                local_rank=rank if together else 0,
                node_rank=0 if together else rank,
                hosts=host,
                job=f"ranks-{_identity(psutil.Process())}",
            )
    return None


def _slurm(environment: Environment) -> Cluster | None:
    def number(name: str, default: int) -> int:
        return _number(environment, f"SLURM_{name}", default)

    if not (job := environment.get("SLURM_JOB_ID")) and "SLURM_NTASKS" not in environment:
        return None
    rank = number("PROCID", 0)
    step = number("STEP_ID", number("STEPID", _SPECIAL_STEPS))
    nodes = number("STEP_NUM_NODES", number("NNODES", 1))
    processes = number("STEP_NUM_TASKS", number("NTASKS", nodes))
    shell = environment.get("SLURM_JOB_NAME") in ("bash", "interactive")
    hosts = environment.get("SLURM_STEP_NODELIST") or environment.get("SLURM_NODELIST", "127.0.0.1")
    return Cluster(
        "srun" if rank or step < _SPECIAL_STEPS else "sbatch",
        nodes=nodes,
        processes=processes,
        rank=rank,
        local_rank=number("LOCALID", 0),
        node_rank=number("NODEID", 0),
        hosts=hosts,
        port=_port(number("JOB_ID", 0) + 997 * step),
        job=f"slurm-{job}",
        requeued=number("RESTART_COUNT", 0) > 0,
        interactive=shell or "SLURM_PTY_PORT" in environment,
        cpus=number("CPUS_ON_NODE", number("CPUS_PER_TASK", 0) * (processes // nodes)),
        gpus=number("GPUS_ON_NODE", number("GPUS_PER_TASK", 0) * (processes // nodes)),
        gpu_bindings=tuple(name for name in _GPU_BINDINGS if name in environment),
    )


def _schedulers_hosts(environment: Environment, launcher: Launcher) -> str:
    if path := environment.get("LSB_DJOB_RANKFILE"):
        with suppress(OSError, IndexError):  # under jsrun the first host only launches
            return Path(path).read_text().split()[launcher == "jsrun"]
    return environment.get("SLURM_JOB_NODELIST", "")


def _number(environment: Environment, name: str, default: int) -> int:
    return int(text) if (text := environment.get(name, "")).isdecimal() else default


def _port(number: int) -> int:
    return 15_000 + number % 10_000


def _starter(variable: str) -> psutil.Process:
    """Return the launcher's process, which is the nearest ancestor that lacks what it sets."""
    own = psutil.Process()
    return next((each for each in own.parents() if variable not in environment_of(each)), own)


def _identity(process: psutil.Process) -> str:
    return f"{int(process.create_time())}-{process.pid}"


def _cpus_if_bound(starter: psutil.Process) -> int:
    """Count the launcher's CPUs, if it has tied this process to a part of them."""
    if sys.platform == "linux":
        with suppress(OSError):
            theirs, own = (len(os.sched_getaffinity(pid)) for pid in (starter.pid, 0))
            return theirs if theirs > own else 0
    return 0
