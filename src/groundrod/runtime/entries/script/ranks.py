"""Ranks that each run the script, as under `ddp`. Between two fits, each runs as if it were alone.

No one can know which fit is the last. So after each, rank 0 goes on while the others wait. If it
comes to another fit they catch up, and if it ends they end where they are.
"""

from typing import Any

from torch import distributed

from ...adapter.compat.default_group import DefaultGroup
from ...parallel.peers import new_group, without_gloos_greeting


class Ranks:
    """Make it before the script starts."""

    def __init__(self) -> None:
        self._default = DefaultGroup()
        self._all: Any = None
        self._own: Any = None

    @property
    def are_apart(self) -> bool:
        return self._default.is_replaced

    def part(self) -> None:
        """From now on a collective of Lightning's, a metric's or the script's waits for no one."""
        if self._all is None:
            self._all = new_group()  # not NCCL, under which a rank spins while it waits
            with without_gloos_greeting():
                own = [distributed.get_rank()]
                self._own = distributed.new_group(
                    own, backend="gloo", use_local_synchronization=True
                )
        distributed.barrier(self._all)
        self._default.replace_by(self._own)

    def meet(self) -> None:
        self._default.restore()

    def rejoin(self) -> None:
        """Wait until the further ranks have caught up."""
        if self.are_apart:
            self.meet()
            distributed.barrier(self._all)

    def pass_on(self, message: Any = None) -> Any:
        """Return rank 0's message, once it has one. The ranks stay apart."""
        box = [message]
        self.meet()
        distributed.broadcast_object_list(box, 0, self._all)
        self._default.replace_by(self._own)
        return box[0]

    def end(self) -> None:
        self.meet()
        if distributed.is_available() and distributed.is_initialized():
            distributed.destroy_process_group()
