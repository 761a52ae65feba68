"""The boundary guard: before an object goes to another process, name what in it can't go."""

import array
import ast
import copyreg
import inspect
import io
import multiprocessing
import pickle
import socket
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ...common.errors import Refusal
from ..compat.modules import MEMBER_TABLES

_ATOMS = {type(None), bool, int, float, complex, str, bytes}
# Plain data, which must not be copied, and what multiprocessing itself knows how to send.
_LEAVES = (bytearray, array.array, pickle.PickleBuffer, np.generic, range, socket.socket)
_Part = tuple[str, object, Exception | None]
_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


def check_loader(loader: object) -> list[tuple[str, object]]:
    """Return the parts that will be pickled for each worker, with their paths."""
    if not (isinstance(loader, DataLoader) and loader.num_workers):
        return []
    method = start_method_of(loader)
    parts = check(workers_parts(loader), method, "a loader worker")
    return [] if method == "fork" else [(path, value) for path, value, _ in parts]


def workers_parts(loader: DataLoader[Any]) -> dict[str, Any]:
    return {name: getattr(loader, name) for name in ("dataset", "collate_fn", "worker_init_fn")}


def start_method_of(loader: DataLoader[Any]) -> str:
    return str((loader.multiprocessing_context or multiprocessing).get_start_method())


def check(objects: dict[str, object], start_method: str, destination: str) -> list[_Part]:
    """Refuse the first part of `objects` that can't be sent, or else return all."""
    if start_method != "fork":
        require_main_guard()
    for _, _, refusal in obstacles(parts := [*walk(objects)], start_method, destination):
        raise refusal
    return parts


def obstacles(
    parts: Iterable[_Part], start_method: str, destination: str
) -> Iterator[tuple[str, object, Refusal]]:
    """Yield each part that can't be sent, with its path, following what pickle would.

    A fork pickles nothing, so then only memory on a device is in the way.
    """
    pickled = start_method != "fork"
    for path, value, error in parts:
        if isinstance(value, (torch.Tensor, *_STORAGES)) and value.device.type != "cpu":
            problem = (
                f"{path} is on the device {value.device}, and would go to {destination}. "
                "Only CPU memory may cross a process boundary."
            )
            fix = _owner_fix(path) or "keeping it on the CPU; Lightning moves models and batches"
        elif pickled and isinstance(value, torch.Tensor) and value.grad_fn is not None:
            problem, fix = f"{path} is part of a graph, so can't go to {destination}.", ".detach()"
        elif pickled and error:
            what, fix = _describe(value, error)
            problem = (
                f"{path} is {what}, which can't be sent to {destination} under {start_method}."
            )
            fix = _owner_fix(path) or fix
        else:
            continue
        yield path, value, Refusal(problem, fix)


def walk(objects: dict[str, object]) -> Iterator[_Part]:
    """Yield each part of `objects`, nearest first, with its path and what pickle would raise."""
    waiting = deque(objects.items())
    seen: dict[int, object] = {}  # holds each object, so that no id is used twice
    while waiting:
        path, value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)], failure = value, None
        try:
            waiting.extend((path + step, x) for step, x in _parts(value) if type(x) not in _ATOMS)
        except Exception as error:  # whatever it is, pickle would raise it too
            failure = error
        yield path, value, failure


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    kind = type(value)
    is_leaf = isinstance(value, (*_LEAVES, torch.Tensor, *_STORAGES))
    if is_leaf or kind.__module__.startswith("multiprocessing."):
        return
    if isinstance(value, np.ndarray):
        yield from _items(value.flat if value.dtype == object else ())
    elif kind in (list, tuple, set, frozenset):
        yield from _items(value)
    elif kind is dict:
        yield from ((f"[{key!r}]", item) for key, item in value.items())
        yield from ((".keys()", key) for key in value)
    elif kind is MethodType:
        yield ".__self__", value.__self__
    elif kind is partial:
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    elif isinstance(value, FunctionType | type):
        pickle.dumps(value)  # by name, so this fails for lambdas and local definitions
    else:
        reducer = copyreg.dispatch_table.get(kind)
        reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if not isinstance(reduced, str):
            yield from _reduced_parts(value, *reduced)


def _reduced_parts(
    value: object, maker: Any, arguments: Any, state: Any = None, *contents: Any
) -> Iterator[tuple[str, object]]:
    yield from (("", part) for part in (maker, *arguments))
    for table in state if type(state) is tuple else [state]:  # a pair, with __slots__
        if type(table) is not dict:
            yield "", table
            continue
        for name, item in table.items():
            if name in MEMBER_TABLES and isinstance(value, torch.nn.Module):
                yield from ((f".{child}", member) for child, member in item.items())
            else:
                yield f".{name}", item
    items, pairs = [*contents, None, None][:2]
    yield from _items(items or ())
    yield from ((f"[{key!r}]", item) for key, item in pairs or ())


def _items(items: Any) -> Iterator[tuple[str, object]]:
    return ((f"[{i}]", item) for i, item in enumerate(items) if type(item) not in _ATOMS)


def _describe(value: object, error: Exception) -> tuple[str, str]:
    later = "creating it on first use in the new process, or dropping it in __getstate__"
    if isinstance(value, FunctionType):
        what = "a lambda" if value.__name__ == "<lambda>" else f"the function {value.__qualname__}"
        return what, "a function at the top level of a module, with functools.partial for arguments"
    if isinstance(value, type):
        return f"of the local class {value.__qualname__}", "a class at the top level of a module"
    if isinstance(value, io.IOBase):
        return "an open file", f"keeping its path and {later}"
    if type(value).__module__ == "_thread":
        return "a lock", later
    return f"a {type(value).__name__} ({error})", later


def _owner_fix(path: str) -> str | None:
    if ".__self__" not in path:
        return None
    method = path.partition(".__self__")[0]
    return (
        f"a plain function or staticmethod as {method}: a bound method takes its whole object along"
    )


def require_main_guard() -> None:
    """Refuse a main script that a spawned process would run again, starting more processes."""
    main = sys.modules["__main__"]
    script = Path(getattr(main, "__file__", None) or "")
    if script.suffix != ".py" or script.stem == "__main__" or not script.is_file():
        return
    lines = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(main):
            lines.append(frame.f_lineno)
    with io.open_code(str(script)) as file:  # which gives a run's own copy, if that is running
        statements = ast.parse(file.read()).body
    running = [
        ast.dump(statement)
        for statement in statements
        if any(statement.lineno <= line <= (statement.end_lineno or 0) for line in lines)
    ]
    guards = ("'__main__'", "parent_process", "current_process")
    guarded = any(guard in statement for guard in guards for statement in running)
    if running and not guarded:
        raise Refusal(
            f"{script.name} has no main guard, so each new process would run line "
            f"{lines[-1]} again.",
            'indenting that code under `if __name__ == "__main__":`',
        )
