import pickle

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributed.fsdp import fully_shard

from groundrod.runtime.adapter.lent_mesh import lending_mesh

from forking import fork, on_ranks
from warm import linux, wait

pytestmark = [linux, pytest.mark.timeout(120)]


class Deferred(LightningModule):
    def __init__(self, names_its_mesh):
        super().__init__()
        self.names_its_mesh = names_its_mesh
        with torch.device("meta"):
            self.net = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 1))

    def configure_model(self):
        options = {"mesh": self.device_mesh["data_parallel"]} if self.names_its_mesh else {}
        for layer in (*self.net, self.net):
            fully_shard(layer, **options)


@pytest.mark.parametrize("names_its_mesh", [True, False])
@pytest.mark.parametrize("in_a_group", [True, False])
def test_module_is_left_plain_and_the_group_as_it_was(names_its_mesh, in_a_group):
    def run(rank):
        with lending_mesh(module := Deferred(names_its_mesh)):
            module.configure_model()
        assert torch.distributed.is_initialized() == in_a_group
        assert {type(it) for it in module.parameters()} == {nn.Parameter}
        assert module.net(torch.ones(2, 3)).isfinite().all()
        assert b"groundrod" not in pickle.dumps(module)

    if in_a_group:
        on_ranks(2, run)
    else:
        assert wait(fork(lambda: run(0) or 0, 1, 2)) == 0
