"""Go through a validation loader on several ranks, with an item for each batch of one process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from math import inf
from typing import Any, Literal, NamedTuple

import torch

from . import peers

# split: each batch on one rank. even: so too, but every rank computes in each round.
Way = Literal["split", "even", "whole"]
# Whether the loader gives every batch, None in place of other ranks' batches, or just this rank's.
Gives = Literal["all", "numbered", "own"]


class Own(NamedTuple):
    """A batch for this rank. Unless it `counts`, it only fills a round."""

    batch: Any
    counts: bool = True


@dataclass
class Share:
    """Yields `Own` or None for each batch. If the way is whole, it yields the batches themselves.

    Batch n belongs to rank n % ranks.
    """

    reader: Iterable[Any]
    gives: Gives
    length: float  # within the limit
    way: Way
    rank: int
    ranks: int
    device: torch.device

    def __len__(self) -> int:
        if self.length == inf:
            raise TypeError("it has no length")
        return int(self.length)

    def __iter__(self) -> Iterator[Any]:
        limit = None if self.length == inf else int(self.length)
        if self.way == "whole" and self.gives == "all":
            return islice(self.reader, limit)
        return self._whole(limit) if self.way == "whole" else self._split(limit)

    def _rounds(self, limit: int | None) -> Iterator[tuple[int, list[Any]]]:
        """Yield each round's size, with a list of this rank's batch if it has one."""
        if self.gives == "own":
            count = None if limit is None else len(range(self.rank, limit, self.ranks))
            yield from ((self.ranks, [it]) for it in islice(self.reader, count))
            return
        items = islice(self.reader, limit)
        while batches := list(islice(items, self.ranks)):
            yield len(batches), batches[self.rank : self.rank + 1]

    def _whole(self, limit: int | None) -> Iterator[Any]:
        for _, own in chain(self._rounds(limit), repeat((0, []))):
            if not (batches := list(chain(*peers.gather_tensors(own, self.device)))):
                return
            yield from batches

    def _split(self, limit: int | None) -> Iterator[Own | None]:
        # A rank with no data of its own must still be seen to pass this loader.
        rounds = chain(self._rounds(limit), repeat((0, [])))
        for number, (size, own) in enumerate(rounds):
            has_batch = peers.gather(bool(own)) if self.way == "even" else [bool(size)]
            if not any(has_batch):
                yield from [] if number or self.gives != "own" else [None]
                return
            items: list[Own | None] = [None] * max(size, 1)
            if not all(has_batch):
                lent = next(chain(*peers.gather_tensors(own, self.device)))
                items[0] = None if own else Own(lent, counts=False)
            if own:
                items[self.rank] = Own(own[0])
            yield from items
