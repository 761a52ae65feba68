"""Tell what a line of code does with an attribute.

Only a few ways to add to a value are known to give the same result in any order of the batches.
Every other use counts as reading it. Each node here has its `parent`.
"""

import ast
import re
from collections.abc import Iterator
from typing import Any, Literal

from ...parallel.changes import MISSING, How

Use = How | Literal["reads", "logs", "guards", "awaits", "ignores"]
_METHODS: dict[str, Use] = {
    **dict.fromkeys(("append", "extend", "add", "add_", "sub_", "index_add_"), "adds"),
    **dict.fromkeys(("scatter_add_", "addmm_", "addcmul_"), "adds"),
    **dict.fromkeys(("copy_", "fill_", "zero_", "clear"), "puts"),
    **dict.fromkeys(("update", "index_copy_", "index_fill_", "scatter_", "setdefault"), "stores"),
}
_JOINS = ("cat", "concat", "concatenate", "vstack", "hstack", "append")
_EXTREMES: dict[str, Use] = {"max": "max", "maximum": "max", "min": "min", "minimum": "min"}
_PURE = ("max", "min", "float", "int", "len", "sum", "abs")


def use_of(node: Any) -> Use:
    whole, _, is_part = widened(node)
    return "stores" if (use := _use(node, whole)) == "puts" and is_part else use


def widened(node: Any) -> tuple[Any, Any, bool]:
    """Go from `self.a` to `self.a["k"].data`. Also return that key, and whether it is a part."""
    whole, key, is_part = node, MISSING, False
    while True:
        above = whole.parent
        is_method = getattr(above, "attr", None) in ("get", "setdefault")
        if isinstance(above, ast.Subscript) and above.value is whole:
            index = above.slice
        elif is_method and isinstance(above := above.parent, ast.Call) and above.args:
            index = above.args[0]
        elif getattr(above, "attr", None) == "data":
            whole = above
            continue
        else:
            return whole, key if isinstance(key, str) else MISSING, is_part
        key = index.value if isinstance(index, ast.Constant) and not is_part else key
        whole, is_part = above, is_part or ast.unparse(index) not in (":", "...")


def _use(node: Any, whole: Any) -> Use:
    above, statement = whole.parent, next(around(node, ast.stmt))
    if isinstance(above, ast.AugAssign) and above.target is whole:
        return "adds" if isinstance(above.op, ast.Add | ast.Sub | ast.BitOr) else "reads"
    if isinstance(above, ast.Attribute) and above.attr in ("device", "dtype"):
        return "ignores"
    if isinstance(above, ast.Expr) and called(whole) == "setdefault":
        return "stores"
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and call.func is above and called(call) != "copy_":
        return _METHODS.get(called(call), "reads")
    if (
        isinstance(call, ast.Call)
        and text_of(call.func).endswith("add.at")
        and call.args[0] is whole
    ):
        return "adds"
    if (pair := _assigned(statement)) and _root(pair[0]) == text_of(node):
        if pair[0] is whole:
            return _built_from(*pair, statement) or "puts"
        if _is_at(whole, pair[0]) and (use := _built_from(*pair, statement)):
            return use
    if isinstance(getattr(whole, "ctx", None), ast.Store):
        return "puts"
    if uses := _through_a_name(whole, statement):
        return next(it for it in ("reads", "logs", "guards", *uses) if it in uses)
    if formula_in(statement) and text_of(statement.targets[0]) != text_of(node):
        return "ignores"
    for test in around(node, ast.If | ast.IfExp):
        if test.test is whole or test.test in around(whole, ast.AST):
            return _guard(node, whole, test)
    shown = {called(it) for it in around(node, ast.Call)}
    return "ignores" if "print" in shown else "logs" if shown & {"log", "log_dict"} else "reads"


def _through_a_name(whole: Any, statement: Any) -> list[Use]:
    """Return the uses of `a` after `a = self.a`. Setting the name again is none."""
    pair, function = _assigned(statement), next(around(whole, ast.FunctionDef), None)
    if not (pair and function):
        return []
    pairs = zip(*(getattr(it, "elts", [it]) for it in pair), strict=False)
    names = [it.id for it, value in pairs if value is whole and isinstance(it, ast.Name)]
    later = (it for it in ast.walk(function) if getattr(it, "id", None) in names)
    loads = (it for it in later if it.lineno > statement.lineno and isinstance(it.ctx, ast.Load))  # type: ignore[attr-defined]
    return [use_of(it) for it in loads]


def _assigned(statement: Any) -> tuple[Any, Any] | None:
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return statement.targets[0], statement.value
    call: Any = statement.value if isinstance(statement, ast.Expr) else None
    return (call.func.value, call.args[0]) if call and called(call) == "copy_" else None


def _root(target: Any) -> str:
    while isinstance(target, ast.Subscript):
        target = target.value
    return text_of(target)


def _is_at(operand: Any, target: Any) -> bool:
    if called(operand) == "get" and operand.args:
        return f"{text_of(operand.func.value)}[{text_of(operand.args[0])}]" == text_of(target)
    return text_of(operand) == text_of(target)


def _built_from(target: Any, value: Any, statement: Any) -> Use | None:
    """Recognise `x = x + a`, `x = max(x, a)`, `x = cat([x, a])` and `if a > x: x = a`."""
    if sum(_is_at(it, target) for it in ast.walk(value) if isinstance(it, ast.expr)) == 0:
        return _compared(statement.parent, target) if isinstance(statement.parent, ast.If) else None
    if isinstance(value, ast.IfExp) and text_of(target) + " is " in text_of(value.test):
        return _built_from(target, value.orelse, statement) or _built_from(
            target, value.body, statement
        )
    use: Use | None = None
    parts: list[Any] = []
    if isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub):
        use, parts = "adds", [value]
        while isinstance(parts[0], ast.BinOp) and isinstance(parts[0].op, ast.Add | ast.Sub):
            parts[:1] = parts[0].left, parts[0].right
    elif called(value) in _EXTREMES:
        use, parts = (
            _EXTREMES[called(value)],
            sorted(value.args, key=lambda it: not _is_at(it, target)),
        )
    elif called(value) in _JOINS and value.args:
        use, parts = "joins", getattr(value.args[0], "elts", value.args)
    inside = (it for part in parts[1:] for it in ast.walk(part))
    is_alone = (
        use and parts and not any(_is_at(it, target) for it in inside if isinstance(it, ast.expr))
    )
    return use if is_alone and _is_at(parts[0], target) else None


def _compared(guard: Any, target: Any) -> Use | None:
    test, pair = guard.test, _assigned(guard.body[0])
    if isinstance(test, ast.Compare) and pair and len(guard.body) == 1 and not guard.orelse:
        sides = [text_of(it).removesuffix(".item()") for it in (test.left, *test.comparators)]
        new, old = (
            text_of(pair[1]).removesuffix(".item()").removesuffix(".detach()"),
            text_of(target),
        )
        larger, smaller = (
            isinstance(test.ops[0], it) for it in (ast.Gt | ast.GtE, ast.Lt | ast.LtE)
        )
        if (larger or smaller) and text_of(pair[0]) == old and sides in ([new, old], [old, new]):
            return "max" if larger == (sides[0] == new) else "min"
    return None


def _guard(node: Any, whole: Any, test: Any) -> Use:
    """A test before the attribute is set may fill a cache, or wait for a first value."""
    if isinstance(test, ast.If) and (extreme := _compared(test, whole)):
        return extreme
    is_none = isinstance(whole.parent, ast.Compare) and isinstance(
        whole.parent.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn
    )
    scope = test if isinstance(test, ast.If) else next(around(test, ast.stmt))
    stored = (it for it in ast.walk(scope) if isinstance(getattr(it, "ctx", None), ast.Store))
    is_set = called(node) == "hasattr" or any(_root(it) == text_of(node) for it in stored)
    is_flag = whole.parent is test or isinstance(whole.parent, ast.UnaryOp | ast.BoolOp)
    return "reads" if not is_set else "awaits" if is_none or is_flag else "guards"


def formula_in(statement: Any) -> tuple[str, str] | None:
    """Return the name of `self` and the right side of, say, `self.mean = self.a / self.n`."""
    if not isinstance(statement, ast.Assign) or not isinstance(statement.targets[0], ast.Attribute):
        return None
    owner, inside = getattr(statement.targets[0].value, "id", ""), [*ast.walk(statement.value)]
    names = {it.id for it in inside if isinstance(it, ast.Name)} - {*_PURE}
    attributes = [it for it in inside if isinstance(it, ast.Attribute)]
    is_pure = all(called(it) in _PURE for it in inside if isinstance(it, ast.Call))
    later = (
        it for it in ast.walk(next(around(statement, ast.AST))) if isinstance(it, ast.Attribute)
    )
    changed = {
        it.attr for it in later if it.lineno >= statement.lineno and isinstance(it.ctx, ast.Store)
    }
    is_other = changed.isdisjoint(it.attr for it in attributes) and any(
        isinstance(it, ast.BinOp) for it in inside
    )
    return (
        (owner, ast.unparse(statement.value)) if names == {owner} and is_pure and is_other else None
    )


def around(node: Any, kinds: Any) -> Iterator[Any]:
    while node := getattr(node, "parent", None):
        if isinstance(node, kinds):
            yield node


def called(call: Any) -> str:
    return last_name(call.func) if isinstance(call, ast.Call) else ""


def last_name(node: ast.expr) -> str:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def first_line(function: Any) -> int:
    """Return the one that its code has for its first."""
    return int([*getattr(function, "decorator_list", ()), function][0].lineno)


def text_of(node: Any) -> str:
    return re.sub(r"(?<!self)\.data\b", "", ast.unparse(node))
