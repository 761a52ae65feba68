"""Take a rank through a round in which it has no batch, in step with the others.

It runs no `training_step`, and adds zeros to the gradients. The hooks around the batch still run,
since they may save, or average the weights. One that turns out to need the batch is undone.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

from lightning.pytorch import Trainer
from torchmetrics import Metric

from ...common.errors import Refusal
from ...parallel import peers
from ...parallel.even_rows import rows_in
from .flight_recorder import collectives_begun
from .hook_calls import hook_calls
from .logged_values import whole_state

ARGUMENTS_OF_THE_BATCH = {"on_train_batch_start": 1, "on_train_batch_end": 2}
_DEEPEST = 4  # of the containers in which a hook may keep its batch


class _NeedsTheBatch(Refusal):
    pass


class NoBatch:
    """Any use of it raises an error that has its name."""

    def __getattribute__(self, name: str) -> Any:
        raise _NeedsTheBatch(
            "a hook has kept the NoBatch of a rank that had no batch in a round, and uses it now.",
            "keeping the parts that are needed, in place of the whole batch or outputs",
        )


class IdleRounds:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        # Where a step holds collectives, an idle rank computes an earlier batch, with no weight.
        self.must_compute = False
        self.exchanges = False  # whether those are the user's own
        self.earlier: Any = None
        self._served: set[int] = set()  # the ranks that have had a batch
        self._rounds = 0
        self._exchanging: dict[tuple[int, str], tuple[Any, ...]] = {}  # hooks, with their arguments

    def enter(
        self,
        this_round: ExitStack,
        batch: Any,
        is_idle: bool,
        numbers: range,
        around: Callable[..., Any] | None = None,
    ) -> Any:
        """Return the batch for Lightning's loop. All ranks call this together.

        `around` gets each call of a batch hook first, after the Caller that would make it.
        """
        ranks = self._trainer.world_size
        self._rounds += 1
        self.earlier = self.earlier if is_idle else batch
        if len(self._served) < ranks:
            self._served.update(number % ranks for number in numbers)
            if self.must_compute and len(self._served) < ranks:
                lent = peers.gather(batch)[numbers.start % ranks]
                self.earlier = lent if self.earlier is None else self.earlier
        watches = ranks > 1 and self._rounds.bit_count() == 1
        caller = self._without_a_batch if is_idle else self._watch if watches else _as_given
        if around or is_idle or watches:
            calls = hook_calls(self._trainer)
            calls.of_the_round = partial(around, caller) if around else caller
            this_round.callback(setattr, calls, "of_the_round", None)
        if not is_idle:
            return batch
        module = self._trainer.lightning_module
        if self.must_compute:
            this_round.enter_context(patch.object(module, "training_step", self._unrecorded()))
            return self.earlier
        for name in ("_on_before_batch_transfer", "_apply_batch_transfer_handler"):
            this_round.enter_context(patch.object(module, name, _as_it_is))
        this_round.enter_context(patch.object(module, "training_step", _skip))
        return ()

    def if_uneven(self, batch: Any, number: int | None) -> list[Any]:
        """Return the round's batches if one is short, and their rows can be spread anew."""
        sizes = peers.gather(rows_in(self.earlier if number is None else batch))
        if None in sizes or len(set(sizes)) == 1:
            return []
        ranks = (it for it in peers.gather((number, batch)) if it[0] is not None)
        return [batch for _, batch in sorted(ranks, key=lambda it: it[0] or 0)]

    def _unrecorded(self) -> Callable[..., Any]:
        module = self._trainer.lightning_module
        step = module.training_step

        def training_step(*args: Any, **kwargs: Any) -> Any:
            metrics = [each for each in module.modules() if isinstance(each, Metric)]
            states = [{k: _copy(v) for k, v in whole_state(it).items()} for it in metrics]
            with patch.object(module, "log", _skip):
                output = step(*args, **kwargs)
            for metric, state in zip(metrics, states, strict=True):
                vars(metric).update(state)
            return output

        training_step.__wrapped__ = step  # type: ignore[attr-defined]  # for its signature
        return training_step

    def _watch(self, owner: object, name: str, hook: Callable[..., Any], args: Any) -> Any:
        before, result = collectives_begun(), hook(*args)
        if collectives_begun() != before:
            self._exchanging[id(owner), name] = args[:-1]
        return result

    def _without_a_batch(self, owner: object, name: str, hook: Any, args: Any) -> Any:
        if earlier := self._exchanging.get((id(owner), name)):  # the others will wait for it
            return hook(*earlier, args[-1])
        before = dict(vars(owner))
        lengths = [(it, len(it)) for it in before.values() if type(it) is list]
        nothing, result = NoBatch(), None
        try:
            result = hook(*[nothing] * ARGUMENTS_OF_THE_BATCH[name], args[-1])
            added = [it for key, it in vars(owner).items() if it is not before.get(key)]
            needs_it = _holds([*added, *(items[length:] for items, length in lengths)], nothing)
        except Exception as error:
            if not (needs_it := NoBatch.__name__ in str(error)):
                raise
        if needs_it:
            vars(owner).clear()
            vars(owner).update(before)
            for items, length in lengths:
                del items[length:]
        return result


def _holds(values: list[Any], wanted: object) -> bool:
    """A count of references would not do: the heartbeat's thread may hold the hook's frame."""
    for _ in range(_DEEPEST):
        if any(it is wanted for it in values):
            return True
        values = gc.get_referents(*(it for it in values if not callable(it)))
    return False


def _copy(state: Any) -> Any:
    return state.clone() if hasattr(state, "clone") else [*state] if type(state) is list else state


def _as_given(owner: object, name: str, hook: Any, args: Any) -> Any:
    return hook(*args)


def _as_it_is(batch: Any, *args: Any, **kwargs: Any) -> Any:
    return batch


def _skip(*args: Any, **kwargs: Any) -> None:
    pass
