"""Have `prepare_data` and `setup` draw the same numbers in every rank, stage, launch and command.

The first launch draws what one process of stock Lightning would. It records the generators as each
`setup` finds them, and every later call starts from that record, whatever was drawn in between.
"""

import base64
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..common.storage.random_file import read_states, write_states
from ..parallel import peers
from ..parallel.generators import is_generator
from ..parallel.random_state import get_random_state, set_random_state
from .compat.entropy import seeded_entropy
from .compat.setup_hooks import SetupListener, around_own_setup
from .loaders.attribute_state import AttributeState, State
from .unstable_order import orders_in, require_same

_ORDERS = "orders"  # their key in the file, beside those of the owners
_CPU = torch.device("cpu")
_UNRECORDED = (
    "note: setup() draws random numbers, and this run is too old to have recorded which. If they "
    "split the data, the split may differ from that of training."
)


class SetupDraws(SetupListener):
    """Make it once the task is built. `trained` says that an earlier launch has set the task up."""

    def __init__(self, seed: int, file: Path, trained: bool) -> None:
        self._seed, self._file, self._trained = seed, file, trained
        self._built = _state()
        self._generators: dict[str, State] = {}

    def before_preparing(self, trainer: Trainer) -> None:
        known = read_states(self._file) if trainer.is_global_zero else {}
        self._states = peers.gather(known)[0]
        self._orders = self._states.pop(_ORDERS, {})
        for owner, it in _owners(trainer).items():
            self._generators.setdefault(owner, _Generators(it).get())
        if self._states or not self._trained:  # Lightning seeds each rank that it starts anew
            _set_state(self._built)

    @contextmanager
    def around(self, trainer: Trainer, owner: str, hook: str) -> Iterator[None]:
        if hook == "prepare_data":
            with seeded_entropy(self._seed, owner, hook):
                yield
            return
        known = owner in self._states
        if not known:  # only rank 0 has prepared the data, which may have drawn
            self._states[owner] = peers.gather(_state())[0]
        _set_state(self._states[owner])
        _Generators(_owners(trainer)[owner]).set(self._generators[owner])
        with seeded_entropy(self._seed, owner, hook):
            yield
        orders = orders_in(_owners(trainer)[owner])
        if not known:
            self._orders[owner] = peers.gather(orders)[0]
        if not known and trainer.is_global_zero and trainer.state.fn == "fit":
            write_states(self._file, self._states | {_ORDERS: self._orders})
        require_same(owner, self._orders.get(owner, {}), orders)
        if self._trained and not known and _state() != self._states[owner]:
            trainer.print(_UNRECORDED, file=sys.stderr)

    def outside_a_trainer(self, owners: dict[str, Any]) -> None:
        """Give the record to the `setup` of a task that the user's own code will set up."""
        for owner, state in read_states(self._file).items():
            if (it := owners.get(owner)) is not None and is_overridden("setup", it):
                around_own_setup(it, partial(_drawing_as_recorded, state, self._seed, owner))


def _owners(trainer: Trainer) -> dict[str, Any]:
    owners = {"data": getattr(trainer, "datamodule", None), "model": trainer.lightning_module}
    return {name: it for name, it in owners.items() if it is not None}


class _Generators(AttributeState):
    """Those that a module or DataModule holds, or that lie at the top of its file."""

    def __init__(self, owner: object) -> None:
        file = sys.modules.get(type(owner).__module__)
        nearby = {k: it for k, it in getattr(file, "__dict__", {}).items() if is_generator(it)}
        super().__init__(SimpleNamespace(**(nearby | vars(owner))))

    def _is_wanted(self, value: Any) -> bool:
        return False


@contextmanager
def _drawing_as_recorded(state: dict[str, Any], seed: int, owner: str) -> Iterator[None]:
    outer = _state()
    _set_state(state)
    try:
        with seeded_entropy(seed, owner, "setup"):
            yield
    finally:
        _set_state(outer)


def _state() -> dict[str, Any]:
    state = get_random_state(_CPU)
    return state | {"torch": base64.b64encode(state["torch"].numpy()).decode()}


def _set_state(state: dict[str, Any]) -> None:
    stream = torch.frombuffer(bytearray(base64.b64decode(state["torch"])), dtype=torch.uint8)
    set_random_state(state | {"torch": stream}, _CPU)
