"""Put what the ranks' batches have appended to a list into the order of one process. Pure."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

Number = tuple[int, ...]  # of a batch. Later batches have larger ones.


class BatchOrder:
    """Knows which of this rank's batches has added each item of some lists."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, list[Number]] = {}

    def note(self, key: Hashable, length: int, number: Number) -> None:
        """The list has that length after the batch. Before any, note it with an empty number."""
        numbers = self._numbers.setdefault(key, [])
        if length < len(numbers):  # it was emptied
            numbers.clear()
        numbers += [number] * (length - len(numbers))

    def numbers(self, key: Hashable, length: int) -> list[Number]:
        known = self._numbers.get(key, [])[:length]
        return known + (known[-1:] or [()]) * (length - len(known))


def in_batch_order(key: Hashable, shares: Iterable[tuple[Sequence[Any], BatchOrder]]) -> list[Any]:
    numbered = (
        pair
        for items, it in shares
        for pair in zip(it.numbers(key, len(items)), items, strict=True)
    )
    return [item for _, item in sorted(numbered, key=lambda pair: pair[0])]
