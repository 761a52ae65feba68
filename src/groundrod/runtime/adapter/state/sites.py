"""Find the places at which code uses an attribute."""

import ast
import inspect
import linecache
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from types import CodeType
from typing import Any

from lightning.pytorch import Callback, LightningModule

from ...common.project import short_path
from ...parallel.changes import MISSING
from ..compat.hook_calls import AROUND_A_BATCH
from .forms import Use, around, called, first_line, formula_in, text_of, use_of, widened

BATCH_HOOKS = (*AROUND_A_BATCH, "training_step", "on_before_backward", "on_after_backward")
TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_FOR_A_BATCH = (*BATCH_HOOKS, *TRANSFERS, "forward")
_RANKS = ("global_rank", "local_rank", "get_rank")
_CLOCKS = ("time", "perf_counter", "monotonic", "now", "perf_counter_ns", "time_ns")
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)


@dataclass(frozen=True)
class Site:
    use: Use
    place: str
    key: Any = MISSING  # if it is about one constant key of a dict
    formula: tuple[str, str] | None = None  # that gives it from the object's other attributes
    function: str = ""
    names_its_rank: bool = False  # its function does, as for a file of each rank
    reads_a_clock: bool = False  # likewise

    @property
    def reads(self) -> bool:
        return self.use in ("reads", "logs", "guards", "awaits")

    @property
    def writes(self) -> bool:
        return self.use in ("adds", "joins", "max", "min", "stores", "puts")

    @property
    def in_a_batch(self) -> bool:
        """Otherwise its function is a hook for something else, or a constructor."""
        is_hook = hasattr(LightningModule, self.function) or hasattr(Callback, self.function)
        return self.function in _FOR_A_BATCH or not is_hook


@cache
def sites_at(code: CodeType, offset: int, name: str) -> tuple[Site, list[Site]]:
    """Return the site of an instruction, and those of its function that may see an old value."""
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    for node in nodes_in(code.co_filename):
        is_call = isinstance(node, ast.Call) and called(node) in ("getattr", "hasattr")
        is_it = is_call or getattr(node, "attr", None) == name
        if is_it and (node.end_lineno, node.end_col_offset) == (line, column):
            return _site(node), _early_reads(node)
    return Site("reads", f"{short_path(code.co_filename)}:{line}"), []


def sites_in(own: Iterable[CodeType], others: Iterable[CodeType], name: str) -> dict[Site, bool]:
    """Find an attribute in its owner's methods and in other functions, without running them.

    Each site comes with whether a batch may see there what an earlier one has left.
    """
    found: dict[Site, bool] = {}
    for code, is_own in (*((it, True) for it in own), *((it, False) for it in others)):
        for node in _mentions(code, name):
            if isinstance(node, ast.Name) or _is_of_self(node) == is_own:
                site = _site(node)
                found.setdefault(site, False)
                builds_on_it = site.in_a_batch and site.use in ("adds", "joins", "max", "min")
                if builds_on_it or code.co_name in _FOR_A_BATCH:
                    found |= dict.fromkeys(_early_reads(node) if site.writes else (), True)
    return found


def constant_steps(method: Any) -> dict[str, float]:
    """Return what a method adds to attributes whenever it runs, by lines such as `self.n += 1`."""
    code, steps = getattr(inspect.unwrap(method), "__code__", None), {}
    for name in code.co_names if code else ():
        found = [it for it in _mentions(code, name) if _site(it).writes] if code else []
        match found and len(found) == 1 and found[0].parent:
            case ast.AugAssign(ast.Attribute(), ast.Add(), ast.Constant(int(by) | float(by))) as it:
                line: Any = it
                returns = (each for each in ast.walk(line.parent) if isinstance(each, ast.Return))
                is_certain = isinstance(line.parent, ast.FunctionDef) and _is_of_self(found[0])
                if is_certain and all(each.lineno > line.lineno for each in returns):
                    steps[name] = by
    return steps


@cache
def nodes_in(file: str) -> list[Any]:
    """The first is the whole file."""
    try:
        nodes: list[Any] = list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # it has been edited since
        return []
    for node in nodes:
        for child in ast.iter_child_nodes(node):
            child.parent, child.file = node, file  # type: ignore[attr-defined]
    return nodes


def _mentions(code: CodeType, name: str) -> Iterator[Any]:
    if _has_name(code, name):
        for function in (
            it for it in nodes_in(code.co_filename) if isinstance(it, ast.FunctionDef)
        ):
            for node in ast.walk(function) if first_line(function) == code.co_firstlineno else ():
                is_global = isinstance(node, ast.Name) and name not in code.co_varnames
                if getattr(node, "id" if is_global else "attr", None) == name:
                    yield node


def _has_name(code: CodeType, name: str) -> bool:
    inner = (it for it in code.co_consts if isinstance(it, CodeType))
    return name in code.co_names or any(_has_name(it, name) for it in inner)


def _is_of_self(node: Any) -> bool:
    method = [*around(node, ast.FunctionDef)][-1:]
    is_method = method and isinstance(method[0].parent, ast.ClassDef) and method[0].args.args
    return bool(is_method) and getattr(node.value, "id", None) == method[0].args.args[0].arg


def _early_reads(node: Any) -> list[Site]:
    """A reset after the additions counts too, since it depends on how far they have come."""
    function, text, early, added = next(around(node, _FUNCTIONS), node), text_of(node), [], False
    same = (it for it in ast.walk(function) if type(it) is type(node) and text_of(it) == text)
    statements = ((next(around(it, ast.stmt)), it) for it in same)
    for statement, it in sorted(statements, key=lambda it: (it[0].lineno, _site(it[1]).writes)):
        site = _site(it)
        is_certain = not any(function in around(it, ast.AST) for it in around(statement, ast.If))
        if site.use == "puts" and added:
            early.append(replace(site, use="reads"))
        elif site.use == "puts" and is_certain and not site.formula and site.key is MISSING:
            break
        elif site.reads:
            early.append(site)
        added |= site.use == "adds" and is_certain
    return early


@cache
def _site(node: Any) -> Site:
    function = next(around(node, ast.FunctionDef), node)
    inside: list[Any] = [*ast.walk(function)]
    ranks = (it.parent for it in inside if getattr(it, "attr", None) in _RANKS)
    return Site(
        use_of(node),
        f"{short_path(node.file)}:{node.lineno}",
        widened(node)[1],
        formula_in(node.parent) if isinstance(getattr(node, "ctx", None), ast.Store) else None,
        getattr(function, "name", ""),
        any(
            isinstance(it.parent if called(it) in _RANKS else it, ast.FormattedValue)
            for it in ranks
        ),
        any(called(it) in _CLOCKS for it in inside),
    )
