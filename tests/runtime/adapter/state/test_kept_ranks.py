import os
from types import SimpleNamespace

from lightning.pytorch import LightningModule
from torch import distributed

from groundrod.runtime.adapter.state.held import Held
from groundrod.runtime.adapter.state.kept_ranks import KeptRanks
from groundrod.runtime.common.config.origins import Origins

TRAINER = SimpleNamespace(
    world_size=2, num_devices=2, num_nodes=1, global_rank=1, testing=False, val_dataloaders=None
)


class Loss:
    def __init__(self, margin, *, count):
        self.margin, self.count = margin, count


class Grid:
    def __init__(self, world_size):
        self.world_size, self.ranks = world_size, 2


class Keeps(LightningModule):
    def prepare(self, trainer):
        size = trainer.world_size
        self.ranks: int = max(1, size)
        self.share = 1 / size
        self.devices = trainer.num_devices * trainer.num_nodes
        self.asked = distributed.get_world_size() if distributed.is_initialized() else 2
        self.launched = int(os.environ.get("WORLD_SIZE", "2"))
        self.loss, self.place = Loss(2, count=self.ranks), trainer.global_rank

        self.grid = Grid(world_size=2)
        self.side = self.grid.world_size
        self.classes, self.layers, self.rows_each, self.doubled = 2, 1, 4 // size, size * 1.0 * 2


def test_an_attribute_counts_only_if_its_value_came_from_the_ranks():
    (module := Keeps()).prepare(TRAINER)
    kept = KeptRanks(TRAINER, Origins()).among(Held(module))
    sizes = ["ranks", "share", "devices", "asked", "launched", "count"]
    assert [name for _, name in kept.sizes] == sizes
    assert kept.ranks == [(vars(module), "place")]
