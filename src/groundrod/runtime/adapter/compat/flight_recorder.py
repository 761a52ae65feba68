"""Read torch's flight recorder, which notes each collective as it is queued and as it ends.

torch keeps one for gloo and one for NCCL, each with the last 2,000. Any thread may read them.
"""

import math
import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from traceback import FrameSummary
from typing import Any

import torch
from torch import distributed

from ...common.collectives import Collective

_HOST, _DEVICE = "_dump_fr_trace", "_dump_nccl_trace"
# Each rank gives these as many values of one type. The others may differ, as a gather's root does.
_SYMMETRIC = ("all_reduce", "broadcast", "reduce", "all_gather", "_all_gather_base")


@dataclass(frozen=True)
class Record:
    collective: Collective
    queued_at: int
    is_done: bool
    frames: list[dict[str, Any]]

    def stack(self) -> list[FrameSummary]:
        """Return it from the inside out. Autograd's own threads have none."""
        return [
            FrameSummary(it["filename"], it["line"], it["name"], lookup_line=False)
            for it in self.frames
        ]


def collectives_begun() -> int:
    """Count the collectives that this rank has queued in the default group, finished or not."""
    group: Any = distributed.group.WORLD if distributed.is_available() else None
    with suppress(RuntimeError):  # a backend that doesn't count
        return int(group._get_sequence_number_for_group()) if group else 0
    return 0


def progress() -> list[tuple[int, int]]:
    """Return the numbers of each group's last collective that was queued, and that has ended."""
    return [
        (int(it["last_enqueued_collective"]), int(it["last_completed_collective"]))
        for dump in _dumps((_HOST, _DEVICE), entries=False, stacks=False)
        for it in dump.get("pg_status", {}).values()
    ]


def records(stacks: bool, only_of_devices: bool = False) -> list[Record]:
    """Return those of the groups that exist, oldest first. That takes milliseconds."""
    found: dict[tuple[str, int], Record] = {}
    for dump in _dumps((_DEVICE,) if only_of_devices else (_HOST, _DEVICE), True, stacks):
        groups, entries = _groups(), dump.get("entries", [])
        latest = {it["process_group"][0]: it["pg_id"] for it in entries}  # a name can be used anew
        for entry in entries:
            name = entry["process_group"][0]
            if name in groups and entry["pg_id"] == latest[name] and not entry["is_p2p"]:
                collective = Collective(*groups[name], entry["collective_seq_id"], _kind(entry))
                is_done = entry["retired"] or entry["state"] == "completed"
                # The parts of a coalesced one never end. A last entry ends for them, and a batch
                # of sends has such an entry too, with the number of the collective before it.
                if first := found.get(key := (collective.group, collective.number)):
                    found[key] = replace(first, is_done=first.is_done or is_done)
                elif collective.kind != "coalesced":
                    frames = entry.get("frames", [])
                    found[key] = Record(collective, entry["time_created_ns"], is_done, frames)
    return sorted(found.values(), key=lambda it: it.queued_at)


def _dumps(names: tuple[str, ...], entries: bool, stacks: bool) -> Iterator[dict[str, Any]]:
    for name in names if distributed.is_available() and distributed.is_initialized() else ():
        if dump := getattr(torch._C._distributed_c10d, name, None):  # a build may lack NCCL
            yield pickle.loads(dump(entries, stacks, False))


def _groups() -> dict[str, tuple[str, int]]:
    """Return each group's label and size by its name, which the parts of a split may share."""
    world = distributed.distributed_c10d._world
    names, members = dict(world.pg_names), dict(world.pg_group_ranks)
    named = ((names[group], ranks) for group, ranks in members.items() if group in names and ranks)
    return {name: (f"{name}/{min(ranks)}", len(ranks)) for name, ranks in named}


def _kind(entry: dict[str, Any]) -> str:
    name: str = entry["profiling_name"].partition(":")[2]
    if name not in _SYMMETRIC:
        return name
    return f"{name} of {[*map(math.prod, entry['input_sizes'])]} {entry['input_dtypes']}"
