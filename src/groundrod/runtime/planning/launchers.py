"""Make the request agree with what torchrun or SLURM has started, or refuse it. Pure."""

from dataclasses import replace

from ..errors import Refusal
from .cluster import Cluster
from .plan import SELF_LAUNCHING
from .request import Request


def follow_launcher(cluster: Cluster | None, request: Request) -> Request:
    if cluster and cluster.starts_ranks:
        each, uneven = divmod(cluster.processes, cluster.nodes)
        nodes, devices = request.num_nodes or cluster.nodes, request.devices or each
        if uneven or (nodes, devices) != (cluster.nodes, each):
            raise Refusal(
                f"{cluster.launcher} started {cluster.processes} processes on {cluster.nodes} "
                f"node(s), but the run needs {devices} on each of {nodes}.",
                _launch_line(cluster, request, nodes, devices),
            )
        return replace(request, num_nodes=nodes, devices=devices)

    batch = (
        cluster if cluster and cluster.launcher != "torchrun" and not cluster.interactive else None
    )
    nodes = request.num_nodes or (batch.nodes if batch else 1)
    tasks = batch.processes // batch.nodes if batch else 1
    devices = request.devices or tasks
    if batch and not request.strategy.startswith(SELF_LAUNCHING) and nodes * devices > 1:
        started = "srun started one task" if batch.launcher == "srun" else "srun was not used"
        problem = f"under SLURM each of the {nodes * devices} ranks must be a task, but {started}."
        raise Refusal(problem, _launch_line(batch, request, nodes, devices))
    if (request.num_nodes or 1) > 1 and request.strategy != "hogwild":
        raise Refusal(
            f"num_nodes is {nodes}, but only torchrun or srun can start ranks on other machines.",
            _launch_line(cluster, request, nodes, devices) + "  (on each machine)",
        )
    return request


def _launch_line(cluster: Cluster | None, request: Request, nodes: int, devices: int) -> str:
    if cluster and cluster.launcher != "torchrun":
        return f"srun --nodes={nodes} --ntasks-per-node={devices} {request.command()}"
    words = ["torchrun", f"--nnodes={nodes}", f"--nproc-per-node={devices}"]
    words += ["--rdzv-backend=c10d", "--rdzv-endpoint=HOST:29400"] if nodes > 1 else []
    return replace(request, python=tuple(words)).command()
