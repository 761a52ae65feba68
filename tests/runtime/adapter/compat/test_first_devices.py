from lightning.pytorch import Trainer

from groundrod.runtime.adapter.compat.first_devices import showing_ranks


def test_the_trainer_shows_other_devices_only_within_the_block():
    def devices():
        return trainer.world_size, trainer.num_devices, trainer.num_nodes

    trainer = Trainer(accelerator="cpu", strategy="ddp", devices=2, num_nodes=3)
    with showing_ranks(trainer, 4):
        with showing_ranks(trainer, None):
            assert devices() == (6, 2, 3)
        assert devices() == (4, 4, 1)
    assert devices() == (6, 2, 3)
