import pytest
import torch
from lightning.pytorch import LightningModule

from groundrod.runtime.adapter.compat import detached


class Doubles(LightningModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch


def test_a_module_without_its_trainer_makes_up_nothing():
    logged = {}
    module = detached.without_a_trainer(Doubles(), logged.setdefault)
    module.log("loss", 1)
    assert logged == {"loss": 1}
    for name in ("current_epoch", "logger", "global_rank"):
        with pytest.raises(RuntimeError, match="the step uses trainer"):
            getattr(module, name)


@pytest.mark.parametrize(("hooks", "expected"), [(True, 2), (False, 1)])
def test_a_batch_passes_the_transfer_hooks(hooks, expected):
    assert (
        detached.transferred(Doubles(), torch.ones(()), torch.device("cpu"), (0, 0), hooks)
        == expected
    )
