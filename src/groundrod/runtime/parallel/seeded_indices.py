"""Give a batch's indices the random numbers with which they are loaded.

So those depend on the batch alone: not on the rank, the worker, or where the run resumed.
"""

from typing import Any

_about_to_load: list[tuple[Any, tuple[int, ...]]] = []  # at most one


def for_this_process(indices: Any, identity: tuple[int, ...]) -> Any:
    """Return `indices` as they are. Their process loads them before it asks for more."""
    _about_to_load[:] = [(indices, identity)]
    return indices


def identity_of(indices: Any) -> tuple[int, ...] | None:
    """Return that of indices which are about to be loaded, if they have one."""
    return _about_to_load.pop()[1] if _about_to_load and _about_to_load[0][0] is indices else None


def for_a_worker(indices: Any, identity: tuple[int, ...]) -> Any:
    """Return `indices` that take the identity along as they are pickled. A list stays one."""
    kind: Any = {list: _SeededList, int: _SeededInt}.get(type(indices))
    result = kind(indices) if kind else _Seeded()
    result.arrival = indices, identity
    return result


class _Seeded:
    arrival: tuple[Any, tuple[int, ...]]

    def __reduce__(self) -> tuple[Any, ...]:
        return for_this_process, self.arrival


class _SeededInt(_Seeded, int):
    pass


class _SeededList(_Seeded, list[Any]):
    pass
