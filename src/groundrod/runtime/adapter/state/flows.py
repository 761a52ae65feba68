"""Follow values from place to place."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Place(NamedTuple):
    scope: str  # a function, a class, a file or a line
    name: str | int
    lasts: bool = False  # from one hook to the next


Move = tuple[Place, Place, bool]  # from where, to where, and whether the value stays the same


class Flows:
    def __init__(self, moves: Iterable[Move]) -> None:
        self._onward: dict[Place, list[tuple[Place, bool]]] = defaultdict(list)
        self._back: dict[Place, list[tuple[Place, bool]]] = defaultdict(list)
        self.add(moves)

    def add(self, moves: Iterable[Move]) -> None:
        for source, to, same in moves:
            self._onward[source].append((to, same))
            self._back[to].append((source, same))

    def copies(self, *starts: Place) -> dict[Place, Place]:
        """Return the places that get their values unchanged, each with its start."""
        return _reach(self._onward, starts, lambda _, same: same)

    def originals(self, *starts: Place) -> dict[Place, Place]:
        return _reach(self._back, starts, lambda _, same: same)

    def derived(self, *starts: Place, but: Iterable[Place] = ()) -> dict[Place, Place]:
        passed = {*but}
        return _reach(self._onward, starts, lambda to, _: to not in passed)


def _reach(
    moves: dict[Place, list[tuple[Place, bool]]],
    starts: Iterable[Place],
    follows: Callable[[Place, bool], bool],
) -> dict[Place, Place]:
    reached = {it: it for it in starts}
    for place in (waiting := [*reached]):
        for to, same in moves.get(place, ()):
            if to not in reached and follows(to, same):
                reached[to] = reached[place]
                waiting.append(to)
    return reached
