import importlib

import pytest
from torch import distributed

from groundrod.runtime.adapter.compat.alone import View
from groundrod.runtime.adapter.compat.stand_ins import standing_in


@pytest.fixture
def load(tmp_path, monkeypatch):
    (tmp_path / "borrower.py").write_text("from torch.distributed import get_rank as rank\n")
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: importlib.import_module("borrower")


def showing(rank):
    return View(standing_in({"get_rank": lambda: rank}))


def test_a_function_that_was_imported_by_name_is_replaced_too(load):
    module = load()
    with showing(7):
        assert (module.rank(), distributed.get_rank()) == (7, 7)
    assert module.rank is distributed.get_rank


def test_a_module_that_is_imported_meanwhile_does_not_keep_the_stand_in(load):
    with showing(7):
        module = load()
    with showing(8):
        assert module.rank() == 8
    with pytest.raises(ValueError, match="has not been initialized"):
        module.rank()
