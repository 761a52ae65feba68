"""Join ranks that torchrun or srun has started, on one machine or several."""

import os
import pickle
import secrets
import time
from datetime import timedelta

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import distributed

from ..planning.plan import Plan
from ..processes import COLLECTIVE_TIMEOUT
from ..protocol.messages import Opened
from ..safeguards.peers import checked_collectives

_TO_ARRIVE = timedelta(minutes=5)


def join(plan: Plan, opened: Opened | None, checked: bool) -> Opened:
    """Make the process group. Rank 0 passes the run that it has opened, and all get it back."""
    store, rank, ranks = next(distributed.rendezvous("env://", timeout=_TO_ARRIVE))
    store.set_timeout(COLLECTIVE_TIMEOUT)
    # torchrun may keep its store over a restart, dead ranks' addresses and all. So each rank asks
    # under a new name of its own, and rank 0 answers with a new prefix.
    prefix = secrets.token_hex(8)
    if rank == 0:
        answer = pickle.dumps((prefix, opened))
        while store.add(f"{prefix}/joined", 0) < ranks - 1:
            for other in range(1, ranks):
                store.set(store.get(f"asking/{other}").decode(), answer)
            time.sleep(0.1)
    else:
        store.set(f"asking/{rank}", prefix)
        prefix, opened = pickle.loads(store.get(prefix))
        store.add(f"{prefix}/joined", 1)
    if plan.accelerator == "cuda":
        torch.cuda.set_device((plan.gpu_ids or range(plan.devices))[int(os.environ["LOCAL_RANK"])])
    fresh = distributed.PrefixStore(prefix, store)
    with checked_collectives(checked and plan.backend == "gloo"):
        distributed.init_process_group(
            plan.backend, store=fresh, rank=rank, world_size=ranks, timeout=COLLECTIVE_TIMEOUT
        )
    assert opened
    return opened


def translate_srun() -> None:
    """Set torchrun's variables from srun's. Lightning's SLURM plugin would requeue too."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    os.environ.setdefault("MASTER_PORT", str(15_000 + (job + 997 * step) % 10_000))
    names = {"RANK": "PROCID", "LOCAL_RANK": "LOCALID", "GROUP_RANK": "NODEID"}
    for ours, theirs in (names | {"WORLD_SIZE": "NTASKS"}).items():
        os.environ[ours] = os.environ[f"SLURM_{theirs}"]
