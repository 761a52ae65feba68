"""Show `configure_optimizers` the devices by which the run counts, whichever it has now.

So a rate or a schedule that it works out from the Trainer is the same on any devices.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning.pytorch import Trainer

from .patching import mix_into


@contextmanager
def showing_ranks(trainer: Trainer, ranks: int | None) -> Iterator[None]:
    """Within the block the Trainer has one node with that many devices, or with None its own."""
    before, vars(trainer)["shown_ranks"] = vars(trainer).get("shown_ranks"), ranks
    allow_showing(trainer)
    try:
        yield
    finally:
        vars(trainer)["shown_ranks"] = before


def allow_showing(trainer: Trainer) -> None:
    mix_into(trainer, _Showing)


class _Showing(Trainer):
    @property
    def local_rank(self) -> int:
        shown: int | None = vars(self).get("shown_rank")
        return super().local_rank if shown is None else shown

    @property
    def world_size(self) -> int:
        return vars(self).get("shown_ranks") or super().world_size

    @property
    def num_devices(self) -> int:
        return vars(self).get("shown_ranks") or super().num_devices

    @property
    def num_nodes(self) -> int:
        return 1 if vars(self).get("shown_ranks") else super().num_nodes
