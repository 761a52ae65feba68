"""Tell whether validation's hooks gather what training has left different on each rank.

They see one process, in which gathering does nothing. That is right for validation's own results.
But Hogwild's workers, and ranks that play in environments, each keep their own counters and lists.
"""

import linecache
import re
import sys

from lightning.pytorch import Trainer

from ...common.errors import Refusal
from ...common.user_code import current_place, is_users_file, own_stack
from ..compat import loop_events
from .held import Held

_WHOLE = {"world_size", "get_world_size", "callback_metrics", "logged_metrics"}


class OwnValues(loop_events.LoopListener):
    def __init__(self, trainer: Trainer, is_hogwild: bool) -> None:
        self._trainer, self._is_hogwild = trainer, is_hogwild
        self._held: Held | None = None
        self._own: set[str] = set()
        self._whole = {*_WHOLE}

    def before_first_batch(self) -> None:
        held = Held(self._trainer, copies=False)
        self._held = held if self._is_hogwild or held.has_an_environment else None

    def before_validation(self) -> None:
        changed = self._held.changed() if self._held else ()
        self._own |= {it.name for it in changed if not it.is_buffer}

    def validated(self, held: Held) -> None:
        """`held` is from before validation's batches."""
        if self._own:
            self._whole |= {it.name for it in held.changed()}
            self._whole |= {it.rpartition(".")[2] for it in held.metrics}

    def is_gathered(self) -> bool:
        """Go by the user's nearest line, or else function, that uses either kind of attribute."""
        for frame, line in own_stack(sys._getframe()) if self._own else ():
            code = frame.f_code
            if code.co_name == "log":  # Lightning's, whose values are pooled by name
                break
            if not is_users_file(code.co_filename):
                continue
            on_the_line = re.findall(r"\.(\w+)", linecache.getline(code.co_filename, line))
            for names in (set(on_the_line), set(code.co_names)):
                own, whole = (names & self._own) - self._whole, names & self._whole
                if own and whole:
                    raise Refusal(
                        f"{current_place()} gathers in a function that uses {min(own)}, which is "
                        f"each rank's own, and {min(whole)}, which in validation covers all ranks.",
                        f"gathering {min(own)} in a function of its own, or in on_train_epoch_end",
                    )
                if own or whole:
                    return bool(own)
        return False
