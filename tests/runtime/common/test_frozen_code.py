import importlib
import inspect
import multiprocessing
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from groundrod.runtime.adapter.compat.spawned import in_each_spawned_process
from groundrod.runtime.common import frozen_code

from warm import linux

pytestmark = [linux, pytest.mark.in_fork]
FILES = {
    "script.py": "VALUE = 'then'\n",
    "package/__init__.py": "VALUE = 'then'\n",
    "package/inner.py": "def value():\n    return 'then'\n",
    "bare/inner.py": "VALUE = 'then'\n",
    "conf/task.yaml": "then",
    "package/rows.csv": "then",
    ".venv/lib/library.py": "then",
    "env/pyvenv.cfg": "",
    "env/library.py": "then",
}


@pytest.fixture(autouse=True)
def project(isolated, monkeypatch):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())


def edit_from_outside():
    os.system("sed -i s/then/now/ " + " ".join(FILES))


@pytest.mark.parametrize("change", ["edit", "delete"])
def test_code_and_configs_stay_as_they_were_and_data_does_not(change):
    frozen_code.freeze([Path()], {})
    edit_from_outside()
    assert Path("package/rows.csv").read_text() == Path("env/library.py").read_text() == "now"
    if change == "delete":
        os.system("rm -r script.py bare conf package/*.py")
    assert importlib.import_module("package").VALUE == "then"
    assert importlib.import_module("bare.inner").VALUE == "then"
    inner = importlib.import_module("package.inner")
    assert (inner.value(), inner.__file__) == ("then", os.path.abspath("package/inner.py"))  # noqa: PTH100
    assert runpy.run_path("script.py")["VALUE"] == "then"
    assert change == "delete" or "then" in inspect.getsource(inner.value)
    with open("conf/task.yaml") as file:  # noqa: PTH123
        assert (file.read(), file.name) == ("then", "conf/task.yaml")


def test_json_is_a_config_only_if_it_is_small_and_named_or_beside_code():
    kept = ["conf/task.json", "conf/task.toml", "other/named.json"]
    texts = dict.fromkeys([*kept, "other/labels.json"], "then") | {
        "rows.json": "then" + " " * 70000
    }
    for name, text in texts.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    frozen_code.freeze([Path(), Path("other/named.json"), Path("rows.json")], {})
    os.system("sed -i s/then/now/ " + " ".join(texts))
    assert [it for it in texts if "then" in Path(it).read_text()] == kept


def test_a_folder_that_is_read_only_has_its_copy_at_home(monkeypatch):
    monkeypatch.setenv("HOME", str(home := Path("home").absolute()))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    frozen_code.freeze([Path()], {})
    edit_from_outside()
    assert Path("conf/task.yaml").read_text() == "then"
    assert [*Path.cwd().rglob(".own-runs")] == [home / ".groundrod/.own-runs"]


def test_a_spawned_worker_has_them_too():
    frozen_code.freeze([Path()], {})
    in_each_spawned_process("frozen", frozen_code.apply)
    edit_from_outside()
    sys.modules["__main__"].__spec__ = sys.modules["__main__"].__file__ = None  # not pytest again
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(importlib.import_module("package.inner").value) == "then"


def test_a_file_that_the_run_writes_is_read_as_written():
    frozen_code.freeze([Path()], {})
    Path("conf/task.yaml").write_text("written")
    assert Path("conf/task.yaml").read_text() == "written"


def test_the_same_code_is_kept_once_and_data_is_not_searched():
    for number in range(300):
        Path(f"images/{number}").mkdir(parents=True)
    Path("images/7/label.yaml").write_text("a label")
    frozen_code.freeze([Path()], {})
    kept = sorted(Path(".own-runs/code").glob("[!.]*"))
    assert len(kept) == 4  # three different texts, and the listing
    shutil.rmtree("images")
    frozen_code.freeze([Path()], {})
    assert sorted(Path(".own-runs/code").glob("[!.]*")) == kept
