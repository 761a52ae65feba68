"""Have the ranks' training loops take turns at the batches of one process.

Each pass through Lightning's epoch loop is one round. While batches run, the Trainer counts this
rank's rounds, as Lightning's users expect. Whatever must be the same on any devices sees the counts
of the run's definition instead.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any, Protocol
from unittest.mock import patch

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.loops import _FitLoop, _TrainingEpochLoop
from lightning.pytorch.loops import fit_loop as fit_module
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.loops.optimization.automatic import ClosureResult, _AutomaticOptimization

from ...parallel.rounds import Rounds
from .counted_hooks import CountedHooks
from .first_devices import showing_ranks
from .hook_calls import forget_hook_calls
from .idle_rounds import IdleRounds
from .loop_events import listeners, mix_into_loop
from .patching import wrap
from .turn_fetcher import TurnFetcher, set_limits


class Dealer(Protocol):
    def readers(self, loaders: list[Any], fetches_itself: bool) -> list[Any]:
        """Return what to read in place of each training loader. It may end the turns."""


class Turns:
    """Without `rounds`, each rank runs Lightning's own loop over batches of its own."""

    def __init__(self, trainer: Trainer, dealer: Dealer) -> None:
        self.trainer, self.dealer = trainer, dealer
        self.rounds: Rounds | None = None
        self.numbers = range(0)  # of the batches in the latest round
        self.own: int | None = None
        self.is_cut = False  # whether the round has been ended before its last batch
        self.idle = IdleRounds(trainer)
        self.counted_hooks: CountedHooks | None = None  # where a round is not one counted batch
        self.ranks_average = True  # their gradients, or else they add them up
        self._defined: tuple[int, Any] | None = None  # while the Trainer counts rounds
        vars(trainer)["turns"] = self
        mix_into_loop(trainer.fit_loop, _Fit)
        wrap(trainer.strategy, "setup_optimizers", _with_the_runs_counts, turns_of)

    def take(self, rounds: Rounds) -> None:
        """One process by itself is spared these classes, which a small model's rate would show."""
        self.rounds, loop = rounds, self.trainer.fit_loop.epoch_loop
        mix_into_loop(loop, _InRounds)
        mix_into_loop(loop.automatic_optimization, _Optimization)

    def remove(self) -> None:
        self.count_rounds(False)
        vars(self.trainer).pop("turns", None)
        forget_hook_calls(self.trainer)

    @property
    def closes_step(self) -> bool:
        assert self.rounds
        return self.numbers.stop % self.rounds.per_step == 0

    @property
    def some_are_idle(self) -> bool:
        return self.rounds is not None and len(self.numbers) < self.rounds.ranks

    def defined_counts(self) -> tuple[int, Any]:
        """Return `accumulate_grad_batches` and `num_training_batches`, as the run defines them."""
        trainer = self.trainer
        return self._defined or (trainer.accumulate_grad_batches, trainer.num_training_batches)

    def count_rounds(self, wanted: bool) -> bool:
        """Choose which counts the Trainer shows, and return the earlier choice."""
        trainer, before = self.trainer, self._defined is not None
        counts, self._defined = self.defined_counts(), None
        if wanted and self.rounds:
            # A callback may have changed the accumulation for this epoch.
            self.rounds = replace(self.rounds, per_step=counts[0] * self.rounds.unit)
            self._defined, length = counts, getattr(trainer.fit_loop._data_fetcher, "length", None)
            counts = self.rounds.per_rank, inf if length is None else self.rounds.count(length)
        trainer.accumulate_grad_batches, trainer.fit_loop.max_batches = counts
        return before

    @contextmanager
    def as_defined(self, batches: int) -> Iterator[None]:
        """Within the block, the Trainer stands at the last of the epoch's first `batches`."""
        assert self.rounds
        progress = self.trainer.fit_loop.epoch_loop.batch_progress.current
        ready, progress.ready = progress.ready, self.rounds.counted(batches)
        counted_rounds = self.count_rounds(False)
        try:
            yield
        finally:
            progress.ready = ready
            self.count_rounds(counted_rounds)

    def next_validation(self) -> float:
        """Return after how many of the epoch's batches it is due."""
        trainer, loop, done = self.trainer, self.trainer.fit_loop.epoch_loop, self.numbers.stop
        assert self.rounds
        every, unit = trainer.val_check_batch, self.rounds.unit
        if self.rounds.as_counted or every in (None, inf) or not loop._should_check_val_epoch():
            return inf
        earlier = loop.batch_progress.total.completed - self.rounds.counted(done)
        earlier *= trainer.check_val_every_n_epoch is None
        assert every
        return (((done // unit + earlier) // every + 1) * every - earlier) * unit

    def end_after(self, number: int) -> None:
        """That batch has asked to stop, so one process would compute no later one."""
        if number + 1 < self.numbers.stop and self.trainer.fit_loop._can_stop_early:
            self.numbers, self.is_cut = range(self.numbers.start, number + 1), True

    def begin_round(self, numbers: range) -> None:
        assert self.rounds
        rounds, progress = self.rounds, self.trainer.fit_loop.epoch_loop.batch_progress
        self.numbers, self.own = numbers, rounds.own(numbers, self.trainer.global_rank)
        self.counted_hooks, self.is_cut = None, False
        if not rounds.as_counted:  # the loop then adds one to each
            self.counted_hooks = CountedHooks(self.trainer, numbers, rounds.unit, self.as_defined)
            progress.current.increment_by(rounds.count(numbers.stop) - 1 - progress.current.ready)
            added = rounds.counted(numbers.stop) - rounds.counted(numbers.start)
            progress.total.increment_by(added - 1)


def turns_of(trainer: Trainer) -> Turns | None:
    turns: Turns | None = vars(trainer).get("turns")
    return turns


def in_rounds(trainer: Trainer) -> Turns | None:
    """Return the turns if the ranks take any, or one process stands in for several."""
    turns: Turns | None = trainer.__dict__.get("turns")
    return turns if turns and turns.rounds else None


def _with_the_runs_counts(stock: Any, find: Any, trainer: Trainer) -> None:
    if not (turns := find(trainer)) or not turns.rounds or turns.rounds.as_counted:
        return stock(trainer)  # type: ignore[no-any-return]
    counted_rounds = turns.count_rounds(False)
    with showing_ranks(trainer, turns.rounds.unit):
        stock(trainer)
    turns.count_rounds(counted_rounds)
    return None


def _unlimited(stage: object, length: float, limit: object) -> float:
    return length


class _Fit(_FitLoop):
    def run(self) -> None:
        if turns := turns_of(self.trainer):
            turns.count_rounds(False)
        super().run()

    def setup_data(self) -> None:
        if (turns := turns_of(self.trainer)) is None:
            return super().setup_data()
        select = vars(fit_module)["_select_data_fetcher"]

        def fetcher(*arguments: Any) -> _DataFetcher:
            stock: _DataFetcher = select(*arguments)
            if isinstance(stock, _PrefetchDataFetcher):
                return TurnFetcher(turns)
            assert self._combined_loader is not None
            turns.dealer.readers(self._combined_loader.flattened, True)
            set_limits(turns, self._combined_loader, self._combined_loader.flattened)
            return stock

        def length(loader: object) -> int | None:
            whole = sized_len(loader)
            return turns.rounds.counted(whole) if turns.rounds and whole else whole

        changes = {"_select_data_fetcher": fetcher, "_parse_num_batches": _unlimited}
        counted_rounds = turns.count_rounds(False)
        with (
            patch.multiple(fit_module, sized_len=length, **changes),  # type: ignore[call-overload]
            showing_ranks(self.trainer, None),  # a loader may split itself
        ):
            super().setup_data()
        turns.count_rounds(counted_rounds)
        return None


class _InRounds(_TrainingEpochLoop):
    def run(self, data_fetcher: Any) -> None:
        if (turns := in_rounds(self.trainer)) is None:
            return super().run(data_fetcher)
        turns.count_rounds(True)
        try:
            return super().run(data_fetcher)
        finally:
            turns.count_rounds(False)

    def on_run_start(self, data_fetcher: Any) -> None:
        # Lightning's own restart counts on from a checkpoint's batch, with the epoch's first data.
        done = self.batch_progress.current.ready
        super().on_run_start(data_fetcher)
        if done and (turns := in_rounds(self.trainer)):
            data_fetcher.fetched += done * (self.trainer.world_size - 1)
            turns.numbers = range(done * self.trainer.world_size)[-1:]

    def advance(self, data_fetcher: Any) -> None:
        if not isinstance(data_fetcher, TurnFetcher):
            return super().advance(data_fetcher)
        with data_fetcher.this_round:
            return super().advance(data_fetcher)

    def _accumulated_batches_reached(self) -> bool:
        turns = in_rounds(self.trainer)
        return turns.closes_step if turns else super()._accumulated_batches_reached()

    def _num_ready_batches_reached(self) -> bool:
        if in_rounds(self.trainer):
            return self.batch_progress.is_last_batch
        return super()._num_ready_batches_reached()

    def update_lr_schedulers(self, interval: str, update_plateau_schedulers: bool) -> None:
        if self.trainer.lr_scheduler_configs:
            with _at_the_rounds_end(self.trainer):  # a scheduler's `frequency` counts batches
                super().update_lr_schedulers(interval, update_plateau_schedulers)

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        turns, is_last = in_rounds(self.trainer), self.batch_progress.is_last_batch
        if turns and turns.rounds and turns.numbers.stop % turns.rounds.unit and not is_last:
            return False
        with _at_the_rounds_end(self.trainer):
            return super()._should_check_val_fx(data_fetcher)


_AS_IT_IS = nullcontext()


def _at_the_rounds_end(trainer: Trainer) -> Any:
    turns = in_rounds(trainer)
    if turns and turns.rounds and not turns.rounds.as_counted:
        return turns.as_defined(turns.numbers.stop)
    return _AS_IT_IS


class _Cut(Exception):
    pass


class _Optimization(_AutomaticOptimization):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().run(*args, **kwargs)
        except _Cut as cut:  # no step is taken
            return cut.args[0].asdict()

    def _make_zero_grad_fn(self, batch_idx: int, optimizer: Any) -> Callable[[], None] | None:
        if (turns := in_rounds(self.trainer)) and turns.rounds:
            if turns.numbers.start % turns.rounds.per_step:
                return None
            batch_idx = turns.rounds.count(turns.numbers.start)
        return super()._make_zero_grad_fn(batch_idx, optimizer)

    def _make_backward_fn(self, optimizer: Any) -> Callable[[Any], None] | None:
        stock, turns = super()._make_backward_fn(optimizer), in_rounds(self.trainer)
        if not (stock and turns and (hooks := turns.counted_hooks)):
            return stock

        def backward(loss: Any) -> None:
            stock(loss)
            hooks.call_within_the_round()

        return backward

    def _training_step(self, kwargs: "OrderedDict[str, Any]") -> ClosureResult:
        """Give the batch the number and the weight that it has on any devices."""
        turns = in_rounds(self.trainer)
        if not (turns and turns.rounds):
            return super()._training_step(kwargs)
        rounds, number = turns.rounds, turns.numbers.start if turns.own is None else turns.own
        step = partial(super()._training_step, kwargs)
        if rounds.as_counted:
            result: ClosureResult = step()
        else:
            if "batch_idx" in kwargs:
                kwargs["batch_idx"] = number // rounds.unit
            with turns.as_defined(number + 1):
                result = step()
        if turns.is_cut:
            raise _Cut(result)
        for listener in listeners(self.trainer) if turns.some_are_idle else ():
            listener.after_forward_with_idle_ranks()
        divisor = rounds.ranks if turns.ranks_average else 1
        weight = 0 if turns.own is None else divisor / rounds.unit
        if weight != 1 and result.closure_loss is not None:
            result.closure_loss = result.closure_loss * weight  # the hooks get `loss`, which stays
        return result
