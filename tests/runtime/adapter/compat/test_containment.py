"""Patches and private names stay in compat/ and check's simulator, with tests for each file."""

import ast
from pathlib import Path

import pytest

from groundrod.runtime.adapter import compat
from groundrod.runtime.tools.check import simulator

COMPAT = Path(compat.__file__).parent
TESTS = Path(__file__).parents[2]
# The folders that may patch, each with the folder of its tests.
ALLOWED = {
    COMPAT: TESTS / "adapter/compat",
    Path(simulator.__file__).parent: TESTS / "tools/simulator",
}
LIBRARIES = ("lightning", "torch", "torchmetrics")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def intrusions(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls" | "os" | "sys" | "atexit")):
                pass
            case ast.Attribute(attr=name) if is_private(name):
                yield name
            case ast.Attribute(attr="__class__", ctx=ast.Store()):
                yield "__class__"
            case ast.Subscript(value=ast.Call(func=ast.Name("vars")), ctx=ast.Store()):
                yield "vars"
            case ast.Call(func=ast.Name("setattr")) | ast.ImportFrom(module="unittest.mock"):
                yield "patch"
            case ast.ImportFrom(module=str(module), level=0) if module.startswith(LIBRARIES):
                names = [*module.split("."), *(each.name for each in node.names)]
                yield from filter(is_private, names)


@pytest.mark.parametrize(
    "source",
    [
        "trainer._run",
        "loop.__class__ = Mine",
        "vars(strategy)['setup'] = mine",
        "setattr(a, 'b', c)",
        "from torch._utils import ExceptionWrapper",
        "from lightning.pytorch.loops import _FitLoop",
    ],
)
def test_intrusion_is_recognised(source):
    assert list(intrusions(source))


def test_nothing_outside_compat_patches_or_uses_a_private_name():
    outside = [path for path in COMPAT.parents[1].rglob("*.py") if path.parent not in ALLOWED]
    found = {path.name: list(intrusions(path.read_bytes())) for path in outside}
    assert len(outside) > 50
    assert found.pop("frozen_code.py") == ["patch"]  # of Python's `open`, also where torch is not
    assert {name: uses for name, uses in found.items() if uses} == {}


@pytest.mark.parametrize("folder", ALLOWED, ids=lambda it: it.name)
def test_each_file_that_may_patch_has_tests(folder):
    tested = {path.name.removeprefix("test_") for path in ALLOWED[folder].iterdir()}
    assert {path.name for path in folder.glob("[a-z]*.py")} <= tested
