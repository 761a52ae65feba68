"""Deal batches out where no rank can sit out a round, or where no step joins them. Pure.

That is Hogwild, and training that depends on the number of devices. rounds.py has the rest.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal


@dataclass(frozen=True)
class Rules:
    """What may be done with the last batches, when they don't make a whole round."""

    ranks: int
    # Whether their rows may be regrouped, as those of a plain `batch_size` may.
    regroup: bool
    # Otherwise: some ranks get none, the batches are dropped, or earlier ones fill the round.
    leftover: Literal["uneven", "drop", "repeat"]


Round = list[Any]  # the batches for ranks 0, 1 and so on; the last may have fewer than ranks


def deal(batches: Iterable[Any], rules: Rules) -> Iterator[Round]:
    """Yield a round for each step. Every rank gets at least one batch, if there is any."""
    ranks, held = rules.ranks, list[Any]()
    for batch in batches:
        if len(held) == 2 * ranks:  # the last two rounds are held back, as they may be regrouped
            yield held[:ranks]
            del held[:ranks]
        held.append(batch)
    if rules.regroup and (rules.leftover != "uneven" or len(held) < ranks):
        held = _regrouped(held, ranks)
    whole = held[:ranks] if len(held) > ranks else []
    last = held[len(whole) :]
    if whole:
        yield whole
    if len(last) == ranks or (whole and rules.leftover == "uneven"):
        yield last
    elif last and (rules.leftover == "repeat" or not whole):
        yield list(islice(cycle(last + whole), ranks))


def _regrouped(held: list[Any], ranks: int) -> list[Any]:
    """Spread the last round's rows evenly, or the last two rounds' if it has too few.

    Batches of one row are avoided where that is possible, because BatchNorm rejects them.
    """
    starts = [ranks, 0] if len(held) > ranks else [0]
    for fewest in (2, 1):
        for rounds, start in enumerate(starts, 1):
            rows, parts = [row for batch in held[start:] for row in batch], rounds * ranks
            if len(rows) >= fewest * parts:
                size, longer = divmod(len(rows), parts)
                ends = [size * part + min(part, longer) for part in range(parts + 1)]
                return held[:start] + [rows[ends[i] : ends[i + 1]] for i in range(parts)]
    return held
