"""Tell whether validation's hooks gather what training has left different on each rank.

They see one process, in which gathering does nothing. That is right for validation's own results.
But Hogwild's workers, and ranks that play in environments, each keep their own counters and lists.
"""

import linecache
import re
import sys
from collections.abc import Iterable

from lightning.pytorch import LightningModule, Trainer

from ...common.errors import Refusal
from ...common.user_code import current_place, is_users_file, own_stack
from ...parallel import peers
from ..compat import loop_events
from .held import Held
from .parts import Slot

_LOG = LightningModule.log.__code__


class OwnValues(loop_events.LoopListener):
    def __init__(self, trainer: Trainer, is_hogwild: bool) -> None:
        self._trainer, self._is_hogwild = trainer, is_hogwild
        self._held: Held | None = None
        self._own: set[str] = set()
        self.whole = {"callback_metrics", "logged_metrics"}  # which in validation cover all ranks
        self.sizes = {"world_size", "get_world_size", "num_devices"}  # which in validation are 1

    def before_first_batch(self) -> None:
        if self._is_hogwild or {"gym", "gymnasium"} & sys.modules.keys():
            self._held = Held(self._trainer, copies=False)

    def before_validation(self) -> None:
        if self._held and (self._is_hogwild or Held(self._trainer, False).has_an_environment):
            self._own |= {it.name for it in self._held.changed() if not it.is_buffer}

    def before_validation_loaders(self) -> None:
        """Agree, or one rank would wait in a gather that another passes over.

        Any earlier, a worker would wait here while rank 0 wants it to pause for a checkpoint.
        """
        self._own = self._own.union(*peers.gather(self._own))

    def names_of(self, changed: list[Slot], metrics: Iterable[str]) -> set[str]:
        """Return those of what validation's batches have changed, if they can matter."""
        names = {it.name for it in changed} | {it.rpartition(".")[2] for it in metrics}
        return names if self._own else set()

    def is_gathered(self) -> bool:
        """Go by the user's nearest line, or else function, that uses either kind of attribute."""
        sizes: set[str] = set()
        for frame, line in own_stack(sys._getframe()) if self._own else ():
            code = frame.f_code
            if code is _LOG:  # whose values are pooled by name
                break
            if not is_users_file(code.co_filename):
                continue
            sizes |= self.sizes.intersection(code.co_names)
            on_the_line = re.findall(r"\.(\w+)", linecache.getline(code.co_filename, line))
            for names in (set(on_the_line), set(code.co_names)):
                own, whole = (names & self._own) - self.whole, names & self.whole
                if own and sizes:
                    raise Refusal(
                        f"{current_place()} gathers {min(own)}, which is each rank's own, in code "
                        f"that uses {min(sizes)}. But validation sees one process.",
                        "self.all_gather or all_reduce alone, or gathering in on_train_epoch_end",
                    )
                if own and whole:
                    raise Refusal(
                        f"{current_place()} gathers in a function that uses {min(own)}, which is "
                        f"each rank's own, and {min(whole)}, which in validation covers all ranks.",
                        f"gathering {min(own)} in a function of its own, or in on_train_epoch_end",
                    )
                if own or whole:
                    return bool(own)
        return False
