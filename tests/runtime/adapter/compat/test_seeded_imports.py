import multiprocessing
import sys
from pathlib import Path

import pytest
import torch

from groundrod.runtime.adapter.compat import seeded_imports, spawned

SOURCE = """
import random, sys
import numpy as np, torch

DRAWN = [float(torch.rand(())), np.random.rand(), random.random(), np.random.default_rng().random()]

def compare(theirs):
    sys.exit(int(DRAWN != theirs))
"""


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """Earlier tests have imported modules in this one, from folders that a child can't see."""
    monkeypatch.setattr(seeded_imports, "_IMPORTS", seeded_imports._Imports())
    monkeypatch.delitem(spawned._CALLS, seeded_imports.__name__, False)


def test_each_configs_imports_start_from_its_seed(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    drawn = []
    for name in ("one", "other"):
        Path(f"{name}.py").write_text(SOURCE)
    for name in ("one", "other"):
        seeded_imports.begin_imports()
        drawn.append(seeded_imports.import_seeded(name, 3).DRAWN[:3])
    assert drawn[0] == drawn[1]


@pytest.mark.preloaded
def test_a_spawned_process_draws_the_same_as_it_imports(monkeypatch):
    Path("drawing.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(Path.cwd())
    module = seeded_imports.import_seeded("drawing", 3)
    assert module.DRAWN[0] == float(torch.rand((), generator=torch.Generator().manual_seed(3)))
    child = multiprocessing.get_context("spawn").Process(target=module.compare, args=[module.DRAWN])
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_a_module_that_draws_nothing_costs_other_processes_nothing(monkeypatch):
    Path("quiet.py").write_text("")
    monkeypatch.syspath_prepend(Path.cwd())
    assert seeded_imports.import_seeded("quiet", 3) is sys.modules["quiet"]
    assert seeded_imports.__name__ not in spawned._CALLS
