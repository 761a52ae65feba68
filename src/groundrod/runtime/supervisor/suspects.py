"""Tell the rank that has caused a stall from those that only wait for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from ..common.protocol.messages import Beat


class Lead(IntEnum):
    """How far a rank that stands still has come. Whoever is furthest behind holds up the rest."""

    SILENT = 0
    AT_WORK = 1
    WAITING = 2  # for other ranks
    GOING_ON = 3  # as a Hogwild worker may


@dataclass(frozen=True)
class Suspect:
    lead: Lead
    stack: str  # under a heading
    seconds: float  # for which its supervisor has seen no progress


def suspect(beat: Beat, stands_still: bool, seconds: float) -> Suspect:
    lead = Lead.SILENT if not beat.stack else Lead.WAITING if beat.wait else Lead.AT_WORK
    stack = beat.stack.rstrip() or "  It does not answer: it is suspended, or stuck outside Python."
    heading = f"rank {beat.rank} (pid {beat.pid})"
    return Suspect(lead if stands_still else Lead.GOING_ON, f"{heading}:\n{stack}", seconds)


def describe(suspects: Mapping[int, Suspect]) -> str:
    least = min(it.lead for it in suspects.values())
    who = ", ".join(f"rank {rank}" for rank in sorted(suspects) if suspects[rank].lead == least)
    seconds = max(it.seconds for it in suspects.values())
    return "\n".join(
        [
            f"{who} stalled: no progress for {seconds:.0f} s. Each rank's stack:",
            *(suspects[rank].stack for rank in sorted(suspects)),
            f"If {who} was only slow, raise run.stall_timeout, or set it to null.",
        ]
    )
