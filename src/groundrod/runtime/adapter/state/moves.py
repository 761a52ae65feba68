"""Read from the source where values go, by way of assignments, arguments and results.

Functions are told apart by their names alone, and the order of statements plays no part. So a move
may never happen in a run.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, ModuleType
from typing import Any, TypeGuard

from torch import Tensor, nn

from ...common.user_code import is_foreign_hook
from .flows import Move, Place
from .forms import first_line, last_name
from .parts import Slot
from .sites import nodes_in

SIZE, RANK, DEVICES = Place("", "size"), Place("", "rank"), Place("", "devices")
ASKED = Place("", "asked")  # what the number of ranks has followed from
ANY, SOME = "*", "?"  # the owner of what is set from outside, and of all that is read from there
_OF_THE_TRAINER = ("world_size", "num_devices", "num_nodes")
_OF_ANYTHING = dict.fromkeys(("get_world_size", "WORLD_SIZE"), SIZE)
_OF_ANYTHING |= dict.fromkeys(("global_rank", "get_rank", "RANK"), RANK)
SOURCES = (*_OF_THE_TRAINER, *_OF_ANYTHING)
_OF_ANYTHING |= dict.fromkeys(("device_count", "LOCAL_WORLD_SIZE", "SLURM_NTASKS"), DEVICES)
COUNTS = ("devices", "num_nodes")  # as the Trainer takes them
_PASSING = ("int", "float", "max", "get", "getenv")  # calls that return one of their arguments
_SCALING = ("div", "div_", "divide", "true_divide", "mul", "mul_", "multiply")
SEES_ONE = ("validation_step", "on_validation_", "test_step", "on_test_")


@cache
def moves_in(file: str) -> dict[str, list[Move]]:
    """Return them by the scope that makes them.

    A line has what its calls have `taken` and `given`. A `product` has a `factor` in its scope.
    """
    found: dict[str, list[Move]] = {}
    waiting = [(_Scope(file), tree) for tree in nodes_in(file)[:1]]
    for scope, node in waiting:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.Lambda):
            scope = _Scope(file, node, scope)
        found.setdefault(scope.own, []).extend(scope.moves(node))
        waiting += ((scope, it) for it in ast.iter_child_nodes(node))
    return found


def scope_of(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno}()"


def places_of(slot: Slot) -> list[Place]:
    if isinstance(slot.owner, ModuleType):
        return [Place(str(slot.owner.__file__), slot.name, True)]
    kind = slot.owner if isinstance(slot.owner, type) else type(slot.owner)
    bases = (it for it in kind.__mro__[:-1] if is_foreign_hook(it) and it is not nn.Module)
    return [Place(it, slot.name, True) for it in (ANY, *(base.__name__ for base in bases))]


class _Scope:
    def __init__(self, file: str, node: Any = None, outer: "_Scope | None" = None) -> None:
        self._file, self._outer, self._name = file, outer, getattr(node, "name", "")
        self._is_function = isinstance(node, ast.FunctionDef | ast.Lambda)
        self.kind: str = outer.kind if outer and self._is_function else self._name
        self.own = self._name or file
        if self._is_function:
            self.own = f"{file}:{first_line(node)}()"
        inside = [*ast.walk(node)] if self._is_function else []
        self.locals = {it.arg for it in inside if isinstance(it, ast.arg)}
        self.locals |= {it.id for it in inside if _is_stored(it)}
        self.locals -= {n for it in inside if isinstance(it, ast.Global) for n in it.names}

    def moves(self, node: ast.AST) -> Iterator[Move]:
        match node:
            case ast.arguments():
                yield from self._parameters(node)
            case ast.Assign(targets=targets, value=value):
                for target in targets:
                    yield from self._assign(target, value)
            case ast.AnnAssign(target, _, ast.expr() as value) | ast.NamedExpr(target, value):
                yield from self._assign(target, value)
            case ast.AugAssign(target, op, value):
                whole = ast.copy_location(ast.BinOp(target, op, value), node)
                yield from self._assign(target, whole)
            case ast.For(target, value) | ast.comprehension(target, value):
                yield from self._assign(target, ast.List([value]))
            case ast.Return(ast.expr() as value):
                yield from self.into(Place(f"{self._name}()", "result"), ast.List([value]))
            case ast.Dict(keys, values):
                for key, value in zip(keys, values, strict=True):
                    if isinstance(key, ast.Constant) and isinstance(key.value, str):
                        yield from self.into(Place(SOME, key.value, True), value)
            case ast.Call():
                yield from self._call(node)
            case ast.alias(name, asname):
                yield Place(SOME, name, True), Place(self._file, asname or name, True), False
            case ast.Name(name) if name not in self.locals and (outer := self.enclosing(name)):
                yield Place(outer.own, name), Place(self.own, name, True), False
            case ast.Attribute(base, name) if last_name(base) == "self":
                yield Place(ANY, name, True), Place(self.kind, name, True), True
        if factors := _factors(node):
            yield from self.into(self._at(node, "factor"), ast.List(factors))
            yield from self.into(self._at(node, "product"), ast.List(_parts(node)))

    def _parameters(self, given: ast.arguments) -> Iterator[Move]:
        called = self.kind if self._name == "__init__" else self._name
        named = [it.arg for it in (*given.args, *given.kwonlyargs) if it.arg != "self"]
        for number, it in enumerate(named):
            for key in (number, it):
                for lasts in (False, True):  # as in a partial
                    yield Place(f"{called}()", key, lasts), Place(self.own, it), True
            if self._name == "__init__":  # as for a hyperparameter
                yield Place(self.own, it), Place(SOME, it, True), False
        defaults = zip(reversed(given.args), reversed(given.defaults), strict=False)
        for argument, value in (*defaults, *zip(given.kwonlyargs, given.kw_defaults, strict=True)):
            if value and self._outer:
                yield from self._outer.into(Place(f"{called}()", argument.arg, True), value)

    def _call(self, node: ast.Call) -> Iterator[Move]:
        name, positional = last_name(node.func), node.args
        if lasts := name == "partial" and bool(positional):
            name, positional = last_name(positional[0]), positional[1:]
        arguments: dict[str | int, ast.expr] = dict(enumerate(positional))
        arguments |= {str(it.arg): it.value for it in node.keywords}
        for key, value in arguments.items():
            yield from self.into(Place(f"{name}()", key, lasts), value)
            for it in _viewed(value):
                yield from self.into(self._at(node.func, "taken"), it)
            if name in ("dict", "update") or name.endswith("Namespace"):
                yield from self.into(Place(SOME, key, True), value)
        match node.func, node.args:
            case _, [*_, ast.Constant(str(key)), value] if name in ("register_buffer", "setattr"):
                yield from self.into(Place(ANY, key, True), ast.List([value]))
            case ast.Attribute(base, "append" | "extend" | "add_" | "fill_" | "copy_"), [value]:
                yield from self._assign(base, ast.List([value]))

    def _assign(self, target: ast.expr, value: ast.expr) -> Iterator[Move]:
        match target, value:
            case ast.Tuple(targets), ast.Tuple(values):
                for pair in zip(targets, values, strict=False):
                    yield from self._assign(*pair)
            case ast.Tuple(targets), _:
                for it in targets:
                    yield from self._assign(it, ast.List([value]))
            case ast.Subscript(_, ast.Constant(str(key))), _:
                yield from self.into(Place(SOME, key, True), value)
            case ast.Subscript(base), _:
                yield from self._assign(base, ast.List([value]))
            case ast.Name() | ast.Attribute(), _:
                yield from self.into(place := self._place(target), value)
                yield from [(place, Place(SOME, place.name, True), False)] if place.lasts else ()

    def into(self, place: Place, value: ast.expr) -> Iterator[Move]:
        same = self._sources(value)
        for source in {*same, *self._mentioned(value)}:
            if source not in (SIZE, RANK) or not self._name.startswith(SEES_ONE):
                yield source, place, source in same
            if place.name in COUNTS and source.name not in ("result", "given"):
                yield source, ASKED, True

    def _sources(self, node: ast.AST) -> list[Place]:
        """Return where its value comes from, if that is unchanged."""
        parts: list[ast.expr] = []
        match node:
            case ast.Attribute(base, name) if name in _OF_THE_TRAINER and _is_lightnings(base):
                return [SIZE]
            case ast.Attribute(attr=name) | ast.Constant(str(name)) if name in _OF_ANYTHING:
                return [_OF_ANYTHING[name]]
            case ast.Call(called, [], []) if last_name(called) in _OF_ANYTHING:
                return [_OF_ANYTHING[last_name(called)]]
            case ast.Name() | ast.Attribute():
                return [self._place(node)]
            case ast.Call(called, args) if last_name(called) in _PASSING:
                parts = args
            case ast.IfExp(_, first, second):
                parts = [first, second]
            case ast.BoolOp(values=values):
                parts = values
            case ast.BinOp(ast.Constant(1), ast.Div(), part):
                parts = [part]
            case ast.Subscript(_, ast.Constant() as key):
                parts = [key]
            case ast.BinOp(left, ast.Mult(), right) if self._sources(left) == [SIZE]:
                parts = [right] if self._sources(right) == [SIZE] else []
        product = [self._at(node, "product")] if _factors(node) else []
        return [it for part in parts for it in self._sources(part)] or product

    def _mentioned(self, node: ast.AST) -> Iterator[Place]:
        """Yield all that its value is worked out from."""
        yield from (same := self._sources(node))
        if same == [SIZE]:
            return
        parts: Iterable[ast.AST] = ast.iter_child_nodes(node)
        match node:
            case ast.Attribute(base, name):
                yield from [Place(SOME, name, True)] if last_name(base) != "self" else ()
                parts = [base] if name == "data" and last_name(base) != "self" else ()
            case ast.Subscript(base, ast.Constant(str(key))) | ast.Call(
                ast.Attribute(base, "get"), [ast.Constant(str(key)), *_]
            ):
                yield Place(SOME, key, True)
                parts = [base] if isinstance(base, ast.Name | ast.Call) else ()
            case ast.Call(called):
                yield from (Place(f"{last_name(called)}()", "result"), self._at(called, "given"))
                parts = _parts(node)
            case ast.IfExp(_, first, second):
                parts = [first, second]
        for part in parts:
            yield from self._mentioned(part)

    def _place(self, node: ast.Name | ast.Attribute) -> Place:
        if isinstance(node, ast.Name):
            is_own = self.enclosing(node.id) or (_is_stored(node) and not self._is_function)
            scope = self.own if is_own or node.id in self.locals else self._file
            return Place(scope, node.id, node.id not in self.locals)
        return Place(self.kind if last_name(node.value) == "self" else ANY, node.attr, True)

    def enclosing(self, name: str) -> "_Scope | None":
        outer = self._outer
        return outer and (outer if name in outer.locals else outer.enclosing(name))

    def _at(self, node: Any, role: str) -> Place:
        column = f":{node.end_col_offset}" if role in ("product", "factor") else ""
        return Place(f"{self._file}:{node.end_lineno}{column}", role)


def _factors(node: ast.AST) -> list[ast.expr]:
    """Return by what it multiplies or divides."""
    match node:
        case ast.BinOp(op=ast.Mult()):
            return _parts(node)
        case ast.BinOp(_, ast.Div() | ast.FloorDiv(), value):
            return [value]
        case ast.AugAssign(_, ast.Div() | ast.FloorDiv() | ast.Mult(), value):
            return [value]
        case ast.Call(called, args) if last_name(called) in _SCALING:
            return args[-1:]
    return []


def _viewed(node: ast.expr) -> Iterator[ast.expr]:
    """Yield it, and whatever may change when it is changed in place."""
    yield node
    match node:
        case ast.List(parts) | ast.Tuple(parts):
            yield from (it for part in parts for it in _viewed(part))
        case ast.Subscript(base):
            yield from _viewed(base)
        case ast.Attribute(base, name) | ast.Call(ast.Attribute(base, name)):
            is_a_tensor = hasattr(Tensor, name) and last_name(base) not in ("self", "torch")
            yield from _viewed(base) if is_a_tensor else ()


def _parts(node: ast.AST) -> list[ast.expr]:
    if not isinstance(node, ast.Call):
        return [it for it in ast.iter_child_nodes(node) if isinstance(it, ast.expr)]
    owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
    return [*owner, *node.args, *(it.value for it in node.keywords)]


def _is_stored(node: ast.AST) -> TypeGuard[ast.Name]:
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def _is_lightnings(node: ast.expr) -> bool:
    return last_name(node) in ("trainer", "strategy")
