"""Open the run, and join ranks that a launcher has started, on one machine or several."""

import os
import pickle
import secrets
import socket
import sys
import time
from datetime import timedelta

import psutil
import torch
from torch import distributed

from ..adapter.safeguards import heartbeat
from ..common.errors import Refusal
from ..common.planning.cluster import find_cluster
from ..common.planning.plan import Plan
from ..common.processes import COLLECTIVE_TIMEOUT
from ..common.protocol.channel import ask, tell
from ..common.protocol.messages import Joined, Opened, OpenRun
from ..parallel import peers

_TO_ARRIVE = timedelta(minutes=5)


def open_run(request: OpenRun) -> Opened:
    """Under a launcher only rank 0 asks its supervisor, and passes the answer on."""
    opened = None
    if not request.plan.external or heartbeat.current().rank == 0:
        opened = ask(request)
        os.environ.update(opened.environment)
    if request.plan.external:
        opened = join(request.plan, opened, checked=request.config.run.checks != "off")
        opened.folder.mkdir(parents=True, exist_ok=True)  # on a node that doesn't see rank 0's
        cluster = find_cluster()
        tell(
            Joined(opened.supervisor, request.plan, peers.gather(cluster.owner if cluster else ""))
        )
    assert opened
    return opened


def join(plan: Plan, opened: Opened | None, checked: bool) -> Opened:
    """Make the process group. Rank 0 passes the run that it has opened, and all get it back."""
    store, rank, ranks = next(distributed.rendezvous("env://", timeout=_TO_ARRIVE))
    store.set_timeout(COLLECTIVE_TIMEOUT)
    # torchrun may keep its store over a restart, dead ranks' addresses and all. So each rank asks
    # under a new name of its own, and rank 0 answers with a new prefix.
    prefix = secrets.token_hex(8)
    if rank == 0:
        answer = pickle.dumps((prefix, opened, plan))
        while store.add(f"{prefix}/joined", 0) < ranks - 1:
            for other in range(1, ranks):
                store.set(store.get(f"asking/{other}").decode(), answer)
            time.sleep(0.1)
    else:
        store.set(f"asking/{rank}", prefix)
        prefix, opened, first = pickle.loads(store.get(prefix))
        _require_alike(plan, first)
        store.add(f"{prefix}/joined", 1)
    if plan.num_nodes > 1 and sys.platform == "linux":
        _choose_gloos_network(distributed.PrefixStore(prefix, store))
    if plan.accelerator == "cuda":
        torch.cuda.set_device((plan.gpu_ids or range(plan.devices))[int(os.environ["LOCAL_RANK"])])
    fresh = distributed.PrefixStore(prefix, store)
    with peers.checked_collectives(checked and plan.backend == "gloo"):
        distributed.init_process_group(
            plan.backend, store=fresh, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT
        )
    assert opened
    return opened


def _require_alike(own: Plan, first: Plan) -> None:
    """Each machine plans for itself, and one whose GPUs have failed plans for its CPUs."""
    for name in ("accelerator", "backend", "strategy"):
        if getattr(own, name) != getattr(first, name):
            ours, theirs = (f"{getattr(it, name)} ({it.reasons[name]})" for it in (own, first))
            raise Refusal(
                f"it has planned the {name} {ours}, but rank 0 has planned {theirs}.",
                "`doctor` on both machines, or leaving out the one that lacks its GPUs",
            )


def _choose_gloos_network(store: distributed.Store) -> None:
    """Use the one that leads to rank 0. gloo goes by the host's name, which may mean loopback."""
    cluster = find_cluster()
    assert cluster
    if cluster.node_rank:
        store.set("first host", socket.getaddrinfo(cluster.first_host, None)[0][4][0])  # type: ignore[arg-type]
    family, *_, address = socket.getaddrinfo(store.get("first host").decode(), cluster.port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # which sends nothing
        own = route.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(it.address == own for it in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def export_ranks() -> None:
    """Describe any launcher's ranks in torchrun's variables, which Lightning and torch then read.

    Lightning's plugins for the others would requeue a SLURM job themselves, and need mpi4py.
    """
    cluster = find_cluster()
    assert cluster
    os.environ.setdefault("MASTER_ADDR", cluster.first_host)
    os.environ.setdefault("MASTER_PORT", str(cluster.port))
    os.environ.update(
        RANK=str(cluster.rank),
        LOCAL_RANK=str(cluster.local_rank),
        GROUP_RANK=str(cluster.node_rank),
        WORLD_SIZE=str(cluster.processes),
    )
