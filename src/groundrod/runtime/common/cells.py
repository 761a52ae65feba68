"""Copy a class out of a notebook's cells into a file, from which other processes can import it."""

import ast
import builtins
import hashlib
import symtable
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

from .errors import Refusal
from .storage.atomic_write import write_text

MAIN = "__main__"
_FOLDER = ("runs", "cells")
_FIX = "making it inside the class, giving it as an argument in the settings, or `%%writefile`"
_Definition = ast.ClassDef | ast.FunctionDef


def importable(value: Any, root: Path) -> Any:
    """Return the settings with a dotted path for each class, and none that leads into a cell."""
    if isinstance(value, Mapping):
        return {key: importable(it, root) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [importable(it, root) for it in value]
    if callable(value) and hasattr(value, "__qualname__"):
        value = f"{value.__module__}.{value.__qualname__}"
    if not (isinstance(value, str) and value.startswith(f"{MAIN}.")):
        return value
    inner = value.removeprefix(f"{MAIN}.")
    text = _Copy(inner.partition(".")[0]).text()
    name = f"cell_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    if not (path := root.joinpath(*_FOLDER, f"{name}.py")).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text)
    return ".".join((*_FOLDER, name, inner))


class _Copy:
    """It has the definitions that a name needs, their imports, and today's value of constants."""

    def __init__(self, name: str) -> None:
        self._scope, self._wanted = vars(sys.modules[MAIN]), name
        self._statements = [*self._read()]
        self._head: dict[str, None] = {}
        self._definitions: dict[int, _Definition] = {}
        if name not in self._scope:
            raise Refusal(f"there is no {name} in this notebook or script.", "running its cell")
        self._seen = {name}
        self._add(name)

    def _read(self) -> Iterator[ast.stmt]:
        file = self._scope.get("__file__")
        for source in self._scope.get("_ih") or ([Path(file).read_bytes()] if file else []):
            yield from _statements(source)

    def text(self) -> str:
        future = [
            ast.unparse(it) for it in self._statements if getattr(it, "module", "") == "__future__"
        ]
        head = "\n".join([*dict.fromkeys(future), *sorted(self._head)])
        return (
            "\n\n\n".join([head, *(ast.unparse(it) for _, it in sorted(self._definitions.items()))])
            + "\n"
        )

    def _add(self, name: str) -> None:
        value = self._scope[name]
        if isinstance(value, ModuleType):
            self._head[f"import {value.__name__} as {name}"] = None
            self._head |= dict.fromkeys(self._imports_of(name))
        elif getattr(value, "__module__", None) == MAIN and hasattr(value, "__qualname__"):
            self._define(name)
        elif (literal := _literal(value)) is not None:
            self._head[f"{name} = {literal}"] = None
        elif (
            line := next(
                filter(None, (self._import_from(it, name) for it in self._statements)), None
            )
        ) or (line := _import_by_its_name(value, name)):
            self._head[line] = None
        else:
            self._refuse(f"{name}, a {type(value).__name__} that only this process has")

    def _imports_of(self, package: str) -> Iterator[str]:
        """`import a.b` binds `a`, which may not import `b` by itself."""
        for statement in (it for it in self._statements if isinstance(it, ast.Import)):
            for each in statement.names:
                if (
                    each.name.startswith(f"{package}.")
                    and each.name in sys.modules
                    and not each.asname
                ):
                    yield f"import {each.name}"

    def _import_from(self, statement: ast.stmt, name: str) -> str | None:
        for each in statement.names if isinstance(statement, ast.ImportFrom) else ():
            module, own = getattr(statement, "module", ""), name if each.name == "*" else each.name
            if getattr(sys.modules.get(module), own, self) is self._scope[name]:
                return f"from {module} import {own} as {name}"
        return None

    def _define(self, name: str) -> None:
        places = [
            n
            for n, it in enumerate(self._statements)
            if isinstance(it, _Definition) and it.name == name
        ]
        if not places:
            self._refuse(f"{name}, which no `class` or `def` at the top of a cell has made")
        for node in (it for each in self._statements[places[-1] + 1 :] for it in _outside(each)):
            match node:
                case ast.Attribute(value=ast.Name(owner), ctx=ast.Store()) if owner == name:
                    self._refuse(f"{name}.{node.attr}, which was set after its definition")
        definition: Any = self._statements[places[-1]]
        self._definitions[places[-1]] = definition
        for used in sorted({*_globals(symtable.symtable(ast.unparse(definition), MAIN, "exec"))}):
            is_pythons = used.startswith("__") or self._scope.get(used) is getattr(
                builtins, used, self
            )
            if used in self._scope and used not in self._seen and not is_pythons:
                self._seen.add(used)
                self._add(used)

    def _refuse(self, what: str) -> None:
        raise Refusal(
            f"{self._wanted} can't be copied to the run's processes: it needs {what}.", _FIX
        )


def _statements(source: str | bytes) -> Iterator[ast.stmt]:
    """IPython has turned a cell under a magic such as %%time into a call with its text."""
    with suppress(SyntaxError):
        for statement in ast.parse(source).body:
            match statement:
                case ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [magic, _, cell])):
                    if ast.literal_eval(magic) in ("time", "capture", "prun"):
                        yield from _statements(ast.literal_eval(cell))
                case _:
                    yield statement


def _import_by_its_name(value: Any, name: str) -> str | None:
    """For such a global as `act = F.relu`."""
    module, own = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
    is_there = module != MAIN and getattr(sys.modules.get(module), own, None) is value
    return f"from {module} import {own} as {name}" if is_there else None


def _outside(node: ast.AST) -> Iterator[ast.AST]:
    """Yield what has run as its cell ran."""
    if not isinstance(node, _Definition):
        yield node
        yield from (it for each in ast.iter_child_nodes(node) for it in _outside(each))


def _globals(table: symtable.SymbolTable) -> Iterator[str]:
    """The body of a class may read a global before it assigns that name."""
    is_a_function = isinstance(table, symtable.Function)
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or not is_a_function):
            yield symbol.get_name()
    yield from (it for each in table.get_children() for it in _globals(each))


def _literal(value: Any) -> str | None:
    if isinstance(value, PurePath):
        return f"__import__('pathlib').Path({str(Path(value).absolute())!r})"
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if type(value).__module__ == "builtins" and ast.literal_eval(text := repr(value)) == value:
            return text
    return None
