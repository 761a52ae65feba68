import torch
from lightning.pytorch import LightningModule
from torch import nn

from groundrod.runtime.adapter.compat import attributes


class Slotted:
    __slots__ = ("count", "unset")


def names(owner):
    return {it for table, passed in attributes.tables_of(owner) for it in table if not passed(it)}


def test_lightnings_own_attributes_are_left_out():
    module = LightningModule()
    module.kept, module.norm = [], nn.BatchNorm1d(1)
    module.register_buffer("cache", torch.zeros(1), persistent=False)
    assert names(module) == {"kept", "norm", "cache"}
    assert not attributes.is_saved(module, "cache")
    assert not any(
        attributes.holds_data(module.norm, it) for it, _ in attributes.tables_of(module.norm)
    )


def test_slots_are_a_table_too():
    owner = Slotted()
    owner.count = 1
    ((table, _),) = attributes.tables_of(owner)
    table["count"] += 1
    assert dict(table) == {"count": owner.count} == {"count": 2}


def test_an_edit_in_place_changes_the_version():
    tensor = torch.zeros(1)
    assert attributes.version_of(tensor) != attributes.version_of(tensor.add_(1))
