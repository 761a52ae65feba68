"""Compare what torch has recorded of each rank's collectives.

A backend pairs the n-th collective of one rank in a group with the n-th of the others, whatever
these are. NCCL then hangs, or delivers garbage.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .errors import Refusal

OUTSIDE = "outside your code"  # how the place of a waiting rank ends, if it is no line


@dataclass(frozen=True)
class Collective:
    group: str
    ranks: int  # in the group
    number: int  # within the group
    kind: str  # what must be alike on all of them
    line: str = ""


@dataclass(frozen=True)
class Wait:
    """Where a rank waits for others."""

    line: str
    awaited: Collective | None = None  # its oldest unfinished one, if torch has recorded it
    recent: tuple[Collective, ...] = ()  # around that, and each group's last; in one beat only


def first_difference(ranks: Mapping[int, Collection[Collective]]) -> dict[int, str]:
    """Return the ranks' lines at the earliest collective that they have called differently."""
    paired: dict[tuple[int, str], dict[int, Collective]] = {}
    for rank, collectives in ranks.items():
        for each in collectives:
            paired.setdefault((each.number, each.group), {})[rank] = each
    for _, calls in sorted(paired.items()):
        if len({it.kind for it in calls.values()}) > 1:
            return {rank: it.line for rank, it in calls.items()}
    return {}


def deadlock_among(waits: Mapping[int, Wait]) -> Refusal | None:
    """All ranks wait. Unless they have all begun what one of them awaits, none can go on."""
    if lines := first_difference({rank: it.recent for rank, it in waits.items()}):
        return mismatch(lines)
    if len({it.line for it in waits.values()}) == 1 and not any(
        it.awaited for it in waits.values()
    ):
        return None  # they are in one call, such as that which connects a large group
    begun = [{it.group: it.number for it in wait.recent} for wait in waits.values()]
    for awaited in {it.awaited for it in waits.values() if it.awaited}:
        if sum(it.get(awaited.group, 0) >= awaited.number for it in begun) >= awaited.ranks:
            return None  # a long transfer, or a device that has much to do before it
    return mismatch({rank: it.line for rank, it in waits.items()})


def mismatch(lines: Mapping[int, str]) -> Refusal:
    places = "".join(f"\n  rank {rank} is at {lines[rank]}" for rank in sorted(lines))
    own = {rank: line for rank, line in sorted(lines.items()) if not line.endswith(OUTSIDE)}
    if not own:
        cause = (
            "One has had more batches than another, or more backward passes in a batch, or it has "
            "returned None from a step with SyncBatchNorm or FSDP, whose layers need every rank."
        )
        fix = (
            "equally many on each rank, and the loss times 0 in place of None. For a stream, "
            "loader(stream, shard=True) sees to the batches"
        )
    elif len(own) < len(lines):
        cause = f"Rank {min(own)} has called a collective there that another rank has passed by."
        fix = "running that line on every rank, whatever its number and its batch"
    elif len({*own.values()}) == 1:
        cause, fix = "They call that collective with different shapes.", "one shape on all ranks"
    else:
        cause, fix = "They call different collectives.", "the same ones, in the same order"
    return Refusal(f"the ranks wait for each other in different places.{places}\n  {cause}", fix)
