"""Join ranks that torchrun or srun has started, on one machine or several."""

import os
import pickle
import secrets
import time
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import distributed

from ..planning.plan import Plan

PATIENCE = timedelta(days=7)  # for any collective: telling slow from stuck is the watchdog's job
_TO_ARRIVE = timedelta(minutes=5)


def join(plan: Plan, news: object) -> Any:
    """Make the process group. Returns rank 0's `news`."""
    store, rank, ranks = next(distributed.rendezvous("env://", timeout=_TO_ARRIVE))
    store.set_timeout(PATIENCE)
    # torchrun may keep its store over a restart, dead ranks' addresses and all. So each rank asks
    # under a new name of its own, and rank 0 answers with a new prefix.
    prefix = secrets.token_hex(8)
    if rank == 0:
        answer = pickle.dumps((prefix, news))
        while store.add(f"{prefix}/joined", 0) < ranks - 1:
            for other in range(1, ranks):
                store.set(store.get(f"asking/{other}").decode(), answer)
            time.sleep(0.1)
    else:
        store.set(f"asking/{rank}", prefix)
        prefix, news = pickle.loads(store.get(prefix))
        store.add(f"{prefix}/joined", 1)
    if plan.accelerator == "cuda":
        torch.cuda.set_device((plan.gpu_ids or range(plan.devices))[int(os.environ["LOCAL_RANK"])])
    fresh = distributed.PrefixStore(prefix, store)
    distributed.init_process_group(
        plan.backend, store=fresh, rank=rank, world_size=ranks, timeout=PATIENCE
    )
    return news


def speak_torchrun() -> None:
    """Translate srun's variables. Lightning's SLURMEnvironment has a rival way to requeue."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST", "127.0.0.1")
    job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    os.environ.setdefault("MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(nodes))
    os.environ.setdefault("MASTER_PORT", str(15_000 + (job + 997 * step) % 10_000))
    names = {"RANK": "PROCID", "LOCAL_RANK": "LOCALID", "GROUP_RANK": "NODEID"}
    for ours, theirs in (names | {"WORLD_SIZE": "NTASKS"}).items():
        os.environ[ours] = os.environ[f"SLURM_{theirs}"]
