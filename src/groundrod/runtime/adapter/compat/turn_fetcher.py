"""Fetch the batches of one process, and hand each rank its own of each round."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import CombinedLoader

from ...parallel.even_rows import share_of
from ...parallel.random_streams import seeded_next
from ...parallel.readers import ScheduleReader
from ...parallel.rounds import Rounds
from .loop_events import listeners

if TYPE_CHECKING:
    from .turn_loop import Turns


class TurnFetcher(_PrefetchDataFetcher):
    def __init__(self, turns: "Turns") -> None:
        super().__init__()
        self._turns = turns
        self.readers: list[Any] = []
        self.this_round = ExitStack()

    def setup(self, combined_loader: CombinedLoader) -> None:
        super().setup(combined_loader)
        self.readers = self._turns.dealer.readers(combined_loader.flattened, False)
        set_limits(self._turns, combined_loader, self.readers)

    def __iter__(self) -> "TurnFetcher":
        with self.starting_anew():
            return self

    @contextmanager
    def starting_anew(self) -> Iterator[None]:
        """The block runs before any batch is read."""
        for reader in self.readers:
            reader.rewind()
        self._turns.numbers = range(0)
        yield
        with patch.object(self.combined_loader, "_flattened", self.readers):
            super().__iter__()

    def pass_over(self, batches: int, each: Callable[[], None]) -> None:
        if len(self.readers) == 1 and isinstance(self.readers[0], ScheduleReader):
            self.fetched += (jumped := self.readers[0].jump())
            batches -= jumped
        for _ in range(batches):
            with suppress(StopIteration), seeded_next:
                super().__next__()
            each()

    def _fetch(self) -> Any:
        for listener in listeners(self._turns.trainer):
            listener.before_fetch()
        with seeded_next:
            return super().__next__()

    def __next__(self) -> Any:
        turns, trainer = self._turns, self._turns.trainer
        if turns.rounds:
            fetched, number = self._fetch_round(turns.rounds), turns.own
        else:
            fetched = self._fetch()
            number = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            number = number * trainer.world_size + trainer.global_rank
        for listener in listeners(trainer):
            listener.after_fetch(number)
        return fetched

    def _fetch_round(self, rounds: Rounds) -> Any:
        turns, fetched = self._turns, [self._fetch()]
        numbers = rounds.numbers(turns.numbers.stop, turns.next_validation())
        try:
            while len(fetched) < len(numbers) and not self.done:
                fetched.append(self._fetch())
        except StopIteration:  # sooner than its length said, so one process would not step now
            self.done = False
        turns.begin_round(numbers[: len(fetched)])
        batch = None if turns.own is None else fetched[turns.own - numbers.start][0]
        if (
            turns.idle.exchanges
            and self.done
            and (batches := turns.idle.if_uneven(batch, turns.own))
        ):
            if rounds.as_counted:  # every rank gets a share
                turns.begin_round(numbers)
            place = 0 if turns.own is None else turns.own - numbers.start
            batch = turns.idle.earlier = share_of(batches, len(turns.numbers), place)
        around = turns.counted_hooks.call if turns.counted_hooks else None
        is_idle = turns.own is None
        return turns.idle.enter(self.this_round, batch, is_idle, turns.numbers, around), 0, 0


def set_limits(turns: "Turns", combined: CombinedLoader, readers: Iterable[Any]) -> None:
    unit, limit = turns.rounds.unit if turns.rounds else 1, turns.trainer.limit_train_batches
    lengths = (sized_len(reader) for reader in readers)
    counted = (inf if length is None else -(-length // unit) for length in lengths)
    combined.limits = [
        _parse_num_batches(RunningStage.TRAINING, it, limit) * unit for it in counted
    ]
