"""Find the attributes in which the user's code has kept the world size, its rank, or a group.

Code that sees one process must see it in those too, or it would divide a sum over one rank by
several. Such an attribute has the real value, and the source shows that it got there unchanged.
"""

import linecache
from functools import cache
from itertools import chain

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import distributed

from ...common.config.origins import Origins
from ...common.user_code import is_users_file
from ..compat.alone import Kept
from .flows import Flows, Place
from .held import Held
from .moves import RANK, SIZE, SOURCES, moves_in, places_of
from .parts import Slot
from .stale_sizes import StaleSizes

_COLLECTIVES = distributed.__path__[0]  # whose callers are of interest, and not their insides


class KeptRanks:
    def __init__(self, trainer: Trainer, origins: Origins) -> None:
        self._trainer, self._origins, self._safe_lines = trainer, origins, set[str]()

    def among(self, held: Held) -> Kept:
        trainer = self._trainer
        size, rank = trainer.world_size, trainer.global_rank
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        rows = {getattr(it, "batch_size", 1) or 1 for it in CombinedLoader(loaders).flattened}
        files = frozenset(it.co_filename for it in held.users_code())
        files -= {it for it in files if it.startswith(_COLLECTIVES)}
        # A batch's size is often a share of a total, and yet it holds for one process too.
        stale = StaleSizes(held, files, self._origins, {1, *rows} - {size}, self._safe_lines)
        flows = _flows(files)
        sizes = _holders(held, flows, SIZE, size, 1 / size)
        ranks = _holders(held, flows, RANK, rank)
        return Kept(sizes, ranks, _groups(held, size), stale.check)


def _holders(held: Held, flows: Flows, origin: Place, *values: float) -> list[tuple[object, str]]:
    if not (places := flows.copies(origin).keys() - {origin}):
        return []
    slots = (it for it in held.attributes() if type(it.get()) in (int, float))
    return [_address(it) for it in slots if it.get() in values and places & {*places_of(it)}]


def _groups(held: Held, size: int) -> list[tuple[object, str]]:
    """Those of torch's own objects stay, since FSDP gathers its weights through them."""
    slots = (it for it in held.attributes() if type(it.get()) is distributed.ProcessGroup)
    theirs = (it for it in slots if not type(it.owner).__module__.startswith("torch."))
    return [_address(it) for it in theirs if it.get().size() == size]


def _address(slot: Slot) -> tuple[object, str]:
    return slot.owner if isinstance(slot.owner, type) else slot.table, slot.name


@cache
def _flows(files: frozenset[str]) -> Flows:
    """A library's file is read only if it speaks of ranks, since that takes seconds for some."""
    texts = {it: "".join(linecache.getlines(it)) for it in files}
    read = {it for it, text in texts.items() if any(name in text for name in SOURCES)}
    read |= {it for it in files if read and is_users_file(it)}
    return Flows(chain(*(moves for it in read for moves in moves_in(it).values())))
