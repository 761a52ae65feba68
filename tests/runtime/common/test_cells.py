import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

from groundrod.runtime import Refusal, api
from groundrod.runtime.common import project
from groundrod.runtime.common.cells import importable

CELLS = [
    "import os.path\nimport math as m\nfrom fractions import Fraction as F\nSIZE = 1\nbig = m.nan",
    "class Mine:\n    old = True",
    "def twice(x):\n    return 2 * x\nprint('a side effect')",
    "class Mine:\n    size = SIZE\n    def value(self):\n"
    "        return twice(F(floor(m.sqrt(SIZE)))), os.path.sep\n"
    "class Greedy:\n    def value(self):\n        return rows",
    "floor = m.floor\nSIZE += 2\nrows = iter([])\nclass Patched: ...\nPatched.size = 2",
]


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    monkeypatch.syspath_prepend(Path.cwd())
    for cell in CELLS:
        exec(cell, vars(main))
    timed = f"get_ipython().run_cell_magic('time', '', {CELLS[2]!r})"
    main._ih = [*CELLS[:2], timed, *CELLS[3:], "a syntax error"]
    return main


@pytest.mark.in_fork
def test_a_class_is_copied_with_just_what_it_needs(notebook, capsys):
    settings = importable({"model": {"_target_": notebook.Mine}, "b": "__main__.Mine"}, Path())
    assert settings["model"]["_target_"] == settings["b"]
    capsys.readouterr()
    copy = import_module(settings["b"].removesuffix(".Mine"))
    assert copy.Mine().value() == notebook.Mine().value()
    assert (capsys.readouterr().out, hasattr(copy, "Greedy")) == ("", False)


@pytest.mark.parametrize(
    ("name", "problem"),
    [("Greedy", "needs rows, a list_iterator"), ("Patched", "Patched.size"), ("No", "no No")],
)
def test_what_only_the_kernel_has_is_named(notebook, name, problem):
    with pytest.raises(Refusal, match=problem):
        importable(f"__main__.{name}", Path())


def test_a_call_from_notebooks_means_the_projects_root(monkeypatch):
    root = Path.cwd().resolve()
    monkeypatch.setattr(project, "SOURCE", root / "src/package")
    Path("notebooks").mkdir()
    Path("notebooks/rows.csv").touch()
    monkeypatch.chdir("notebooks")
    settings = {"a": "rows.csv", "b": "../out", "c": "data/x.csv", "d": "val/loss"}
    assert project.home_folder() == root
    assert api._words("mine", settings, root) == [
        *("mine", f"a={root / 'notebooks/rows.csv'}", f"b={root / 'out'}"),
        *("c=data/x.csv", "d=val/loss"),
    ]
