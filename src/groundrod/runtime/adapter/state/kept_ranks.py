"""Find the attributes in which the user's code has kept the world size, or its rank.

Code that sees one process must see it in those too, or it would divide a sum over one rank by
several. Such an attribute has the real value, and the source shows how that got there: by way of
assignments and arguments, from the Trainer, from torch or from the launcher's variables.
"""

import ast
import linecache
from collections.abc import Iterator
from functools import cache
from types import ModuleType

from lightning.pytorch import Trainer

from ..compat.alone import Kept
from .held import Held
from .parts import Slot
from .sites import nodes_in

# A function, class or file, and a name or an argument's position in it.
_Place = tuple[str, str | int]
_ANY, _SIZE, _RANK = "*", ("", "size"), ("", "rank")
_OF_THE_TRAINER = dict.fromkeys(("world_size", "num_devices", "num_nodes"), _SIZE)
_OF_ANYTHING = dict.fromkeys(("get_world_size", "WORLD_SIZE"), _SIZE)
_OF_ANYTHING |= dict.fromkeys(("global_rank", "get_rank", "RANK"), _RANK)
_PASSING = ("int", "float", "max", "get", "getenv")  # calls that return one of their arguments


def kept_ranks(trainer: Trainer, held: Held) -> Kept:
    files = frozenset(it.co_filename for it in held.users_code())
    size, rank = trainer.world_size, trainer.global_rank

    def holders(origin: _Place, *values: float) -> list[tuple[object, str]]:
        places = _reached(files, origin)
        slots = (it for it in held.attributes() if type(it.get()) in (int, float)) if places else ()
        found = (it for it in slots if it.get() in values and _of(it) & places)
        return [(it.owner if isinstance(it.owner, type) else it.table, it.name) for it in found]

    return Kept(holders(_SIZE, size, 1 / size), holders(_RANK, rank))


def _of(slot: Slot) -> set[_Place]:
    if isinstance(slot.owner, ModuleType):
        return {(str(slot.owner.__file__), slot.name)}
    kind = slot.owner if isinstance(slot.owner, type) else type(slot.owner)
    return {(it, slot.name) for it in (_ANY, *(base.__name__ for base in kind.__mro__))}


@cache
def _reached(files: frozenset[str], origin: _Place) -> set[_Place]:
    texts = {it: "".join(linecache.getlines(it)) for it in files}
    if not any(name in it for it in texts.values() for name in _OF_THE_TRAINER | _OF_ANYTHING):
        return set()
    moves, reached = [move for it in files for move in _moves_in(it)], {origin}
    while more := {to for source, to in moves if source in reached} - reached:
        reached |= more
    return reached - {origin}


@cache
def _moves_in(file: str) -> list[tuple[_Place, _Place]]:
    return [move for tree in nodes_in(file)[:1] for move in _Scope(file, "", file).moves(tree)]


class _Scope:
    def __init__(self, file: str, kind: str, own: str) -> None:
        self._file, self._kind, self.own = file, kind, own

    def moves(self, node: ast.AST) -> Iterator[tuple[_Place, _Place]]:
        """Yield from where to where a value goes unchanged."""
        inner = self
        match node:
            case ast.ClassDef(name=name):
                inner = _Scope(self._file, name, name)
            case ast.FunctionDef(name=name, args=given):
                inner = _Scope(self._file, self._kind, f"{self._file}:{node.lineno}")
                called = self._kind if name == "__init__" else name
                named = [it.arg for it in (*given.args, *given.kwonlyargs) if it.arg != "self"]
                for number, it in enumerate(named):
                    yield (f"{called}()", number), (inner.own, it)
                    yield (f"{called}()", it), (inner.own, it)
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                for target, value in zip(targets, values, strict=False):
                    yield from self.moves(ast.Assign([target], value))
            case ast.Assign(targets=[target], value=value) | ast.AnnAssign(target, _, value):
                if isinstance(target, ast.Name | ast.Attribute):
                    yield from ((it, self._variable(target)) for it in self._sources(value))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                arguments: dict[str | int, ast.expr] = dict(enumerate(node.args))
                arguments |= {str(it.arg): it.value for it in node.keywords}
                for key, value in arguments.items():
                    yield from ((it, (f"{name}()", key)) for it in self._sources(value))
        for child in ast.iter_child_nodes(node):
            yield from inner.moves(child)

    def _variable(self, node: ast.Name | ast.Attribute) -> _Place:
        if isinstance(node, ast.Name):
            return self.own, node.id
        return self._kind if _last_name(node.value) == "self" else _ANY, node.attr

    def _sources(self, node: ast.expr | None) -> list[_Place]:
        parts: list[ast.expr] = []
        match node:
            case ast.Attribute(base, name) if name in _OF_THE_TRAINER and _is_lightnings(base):
                return [_SIZE]
            case ast.Attribute(attr=name) | ast.Constant(str(name)) if name in _OF_ANYTHING:
                return [_OF_ANYTHING[name]]
            case ast.Call(called, [], []) if _last_name(called) in _OF_ANYTHING:
                return [_OF_ANYTHING[_last_name(called)]]
            case ast.Name(id=name):
                return [self._variable(node), (self._file, name)]
            case ast.Attribute(attr=name):
                return [self._variable(node), (_ANY, name)]
            case ast.Call(called, args) if _last_name(called) in _PASSING:
                parts = args
            case ast.IfExp(_, first, second):
                parts = [first, second]
            case ast.BoolOp(values=values):
                parts = values
            case ast.BinOp(ast.Constant(1), ast.Div(), part):
                parts = [part]
            case ast.Subscript(_, ast.Constant() as key):
                parts = [key]
            case ast.BinOp(left, ast.Mult(), right) if self._sources(left) == [_SIZE]:
                parts = [right] if self._sources(right) == [_SIZE] else []
        return [it for part in parts for it in self._sources(part)]


def _is_lightnings(node: ast.expr) -> bool:
    return _last_name(node) in ("trainer", "strategy")


def _last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")
