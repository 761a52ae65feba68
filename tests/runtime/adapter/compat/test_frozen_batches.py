from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch.utilities import move_data_to_device

from groundrod.runtime.adapter.compat.frozen_batches import allow_frozen_dataclasses


@dataclass(frozen=True, slots=True)
class Batch:
    parts: list
    name: str = "kept"


@pytest.mark.in_fork
def test_a_frozen_batch_is_moved_as_a_copy():
    batch, meta = Batch([torch.ones(2), Batch([torch.ones(1)])]), torch.device("meta")
    allow_frozen_dataclasses()
    moved = move_data_to_device({"batch": batch}, meta)["batch"]
    assert (moved.parts[0].device, moved.parts[1].parts[0].device) == (meta, meta)
    assert (moved.name, batch.parts[0].device.type) == ("kept", "cpu")
