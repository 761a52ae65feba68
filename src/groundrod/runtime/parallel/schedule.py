"""(seed, epoch, batch number) -> the batch's rows, and the random numbers that load them.

The batches are those that the user's sampler gives one process. Ranks only take turns at them.
"""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, TypedDict, cast

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    Sampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from . import generators, peers
from .dealing import Round, Rules, deal
from .random_streams import SideStream
from .rounds import Rounds
from .row_order import RowOrder, is_plain_shuffle, shuffled
from .seeded_indices import for_a_worker, for_this_process

_BATCHES_AT_ONCE = 256


class SamplerState(Protocol):
    """Whatever the sampler and the dataset carry from one batch to the next."""

    def get(self) -> dict[str, Any]: ...
    def set(self, state: dict[str, Any]) -> None: ...


class SamplerPosition(TypedDict):
    at_start: dict[str, Any]  # of the epoch
    now: dict[str, Any]
    handed: int  # batches and ends of passes, with those that the workers have fetched ahead


@dataclass
class Pass:
    """One run through the sampler."""

    number: int
    batches: Iterable[tuple[int, Any]]  # this rank's, each with its number in the pass
    length: int | None = None  # once it is known


class Schedule:
    """Stands in for a loader's sampler or batch sampler, and gives one rank's batches.

    Without `rules` nothing is dealt: there is one process, or each rank has data of its own.
    `kept` finds the random generators of the dataset.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        seed: int,
        rank: int = 0,
        ranks: int = 1,
        rules: Rules | None = None,
        state: SamplerState | None = None,
        kept: Callable[[], Iterable[Any]] = tuple,
    ) -> None:
        self._source, self._state, self._kept = index_source(loader), state, kept
        self._seed, self._rank, self._ranks, self._rules = seed, rank, ranks, rules
        self._has_workers, self._may_draw = loader.num_workers > 0, _may_draw(loader)
        self._identity: tuple[int, ...] = (seed,)
        self._signature = generators.signature(kept())
        self._passes = self._handed = 0
        self._rounds: Rounds | None = None
        self._unit = 0  # until it takes turns
        self._opened: Pass | None = None
        self._running: Iterator[Any] = iter(())
        self._from_rank_zero: list[Any] | None = None
        self._at_start: dict[str, Any] = {}
        self._catch_up: SamplerPosition | None = None

    @property
    def is_dealt(self) -> bool:
        return self._rules is not None or self._ranks == 1

    @property
    def has_rules(self) -> bool:
        return self._rules is not None

    def take_turns(self, rounds: Rounds) -> None:
        """Keep every batch whole, in place of the rules. Each pass must then be opened."""
        self._rounds, self._unit = rounds if self._ranks > 1 else None, rounds.unit

    @property
    def takes_turns(self) -> bool:
        return self._rounds is not None

    def is_own(self, number: int) -> bool:
        return not self._rounds or number % self._ranks == self._rank

    def begin(self, epoch: int, *which: int) -> None:
        """Start an epoch or a validation of the loader `which`. All ranks call this together."""
        self._identity, self._passes, self._handed = (self._seed, epoch, *which), 0, 0
        self._at_start = self._state.get() if self._state else {}
        self._signature = generators.signature(self._kept())
        if self._rules and not self._rounds and self._runs_on_rank_zero():
            shares = None
            if self._rank == 0:
                rounds = list(deal(self._whole_order(1), self._rules))
                shares = [_share(rounds, rank) for rank in range(self._ranks)]
            self._from_rank_zero = peers.scatter(shares)

    def _runs_on_rank_zero(self) -> bool:
        """A sampler may have random numbers of its own. One without a length may be endless."""
        sampler = _sampler_in(self._source)
        is_alike = type(sampler) in (RowOrder, SequentialSampler) or is_plain_shuffle(sampler)
        return _length_of(self._source) is not None and not is_alike

    @property
    def can_jump(self) -> bool:
        """Tell whether it can begin at any batch, without giving the earlier ones."""
        is_dealt_out = self._rules and not self._rounds
        return _length_of(self._source) is not None and not (
            is_dealt_out or self._runs_on_rank_zero()
        )

    def _order(self, pass_number: int, start: int = 0) -> Iterator[Any]:
        """Yield the batches of one process."""
        own_data = 0 if self._rules else self._rank  # which the ranks must not all shuffle alike
        stream = SideStream(*self._identity, own_data, pass_number)
        # A sampler of the user's own may look at the model, so it is not asked ahead of time.
        ahead = _BATCHES_AT_ONCE if _is_known(_sampler_in(self._source)) else 1
        return stream.drawing(_copies_of(self._source, start), ahead)

    def _whole_order(self, pass_number: int) -> list[Any]:
        length = len(self._source)
        return list(islice(self._order(pass_number), length + 1))[:length]

    def open_pass(self, first: int = 0, done: int = 0) -> Pass:
        """Prepare what the loader reads next. All ranks call this together.

        `first` is the number of its first batch in the epoch. Those before `done` are left out.
        """
        self._passes += 1
        opened = self._opened = Pass(self._passes, ())
        batches: Iterable[tuple[int, Any]]
        if self._rounds and self._runs_on_rank_zero():
            shares = None
            if self._rank == 0:
                order, ranks = list(enumerate(self._whole_order(opened.number))), self._ranks
                shares = [(len(order), order[(it - first) % ranks :: ranks]) for it in range(ranks)]
            opened.length, batches = peers.scatter(shares)
        else:
            opened.length = _length_of(self._source) if self._rounds else None
            start = max(0, min(done - first, len(self._source))) if self.can_jump else 0
            self._handed += start
            self._running = iter(
                self._order(opened.number, start) if start else self._batches(opened.number)
            )
            batches = _measured(self._running, opened, start)
        opened.batches = self._wanted(batches, first, done)
        return opened

    def _batches(self, pass_number: int) -> Iterable[Any]:
        """Return this rank's, or all where the ranks take turns."""
        if self._from_rank_zero is not None:
            return self._from_rank_zero
        if self._rounds or not self._rules:
            return self._order(pass_number)
        rounds = deal(self._order(pass_number), self._rules)
        return (it[self._rank] for it in rounds if self._rank < len(it))

    def _wanted(
        self, batches: Iterable[tuple[int, Any]], first: int, done: int
    ) -> Iterator[tuple[int, Any]]:
        for number, batch in batches:
            self._count()
            if first + number >= done and self.is_own(first + number):
                yield number, batch
        self._count()  # a sampler may change its state as a pass ends

    def end_epoch(self, whole: bool) -> None:
        """Let the sampler run to its end, as it has where workers or other ranks fetch ahead.

        After a limit on the batches, a sampler of the user's own may mean to go on from there.
        """
        known = _is_known(_sampler_in(self._source)) and self._state and self._state.get()
        if self._runs_on_rank_zero() and (known or whole):
            for _ in islice(self._running, len(self._source) if known else 1):
                pass

    def __iter__(self) -> Iterator[Any]:
        """Validation opens no pass, and nor does the user's own code that reads the loader."""
        opened, self._opened = self._opened or Pass(1, enumerate(self._batches(1))), None
        hand_over = for_a_worker if self._has_workers else for_this_process
        identity = (*self._identity, *self._signature, -1, opened.number)
        for number, batch in opened.batches:
            in_pass = number if self._rounds else number * self._ranks + self._rank
            yield hand_over(batch, (*identity, in_pass)) if self._may_draw else batch

    def _count(self) -> None:
        self._handed += 1
        if self._catch_up and self._handed >= self._catch_up["handed"]:
            self.set_state(self._catch_up["now"])
            self._catch_up = None

    def position(self) -> SamplerPosition:
        assert self._state
        waiting = self._catch_up  # nothing has been fetched since the resume
        return waiting or {
            "at_start": self._at_start,
            "now": self._state.get(),
            "handed": self._handed,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        assert self._state
        self._state.set(state)

    def catch_up(self, saved: SamplerPosition | None) -> None:
        """Take up the state that the sampler had at a save, once it has come as far again."""
        self._catch_up = saved

    def whole_length(self) -> int:
        """Return the items of its reader."""
        return len(self._source) if self._unit else len(self)

    def __len__(self) -> int:
        if self._unit:  # as the run counts batches
            return -(-len(self._source) // self._unit)
        if not self._rules:
            return len(cast(Sized, self._source))
        whole_rounds, rest = self._outline(self._rules)
        return whole_rounds + len(rest)

    def _outline(self, rules: Rules) -> tuple[int, list[Any]]:
        """Return a count of rounds, and this rank's share of the rest. The sampler is not run."""
        if self._from_rank_zero is not None:
            return 0, self._from_rank_zero
        source = self._source
        whole_rounds = max(0, len(source) // rules.ranks - 2)
        rest: Iterable[Any] = range(whole_rounds * rules.ranks, len(source))
        if rules.regroup:
            rows = range(whole_rounds * rules.ranks * source.batch_size, len(source.sampler))
            rest = BatchSampler(rows, source.batch_size, drop_last=False)
        return whole_rounds, _share(list(deal(rest, rules)), self._rank)

    def __getattr__(self, name: str) -> Any:
        """Pass on `set_epoch`, `batch_size` and whatever else the user's code asks of it."""
        if name.startswith("_") or name.endswith("state_dict"):  # its position is kept here
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name.startswith("_") else self._source, name, value)


def index_source(loader: DataLoader[Any]) -> Any:
    """Return what gives the loader each batch's indices."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def splits_itself(loader: DataLoader[Any], rank: int, ranks: int) -> bool:
    source = index_source(loader)
    for sampler in (loader.sampler, source, getattr(source, "sampler", None)):
        count = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
        knows_its_rank = (getattr(sampler, "rank", None), count) == (rank, ranks)
        if knows_its_rank or (isinstance(sampler, DistributedSampler) and count != 1):
            return True
    return False


def rules_for(source: object, ranks: int, in_lockstep: bool, one_of_several: bool = False) -> Rules:
    """`in_lockstep` means that all ranks must take equally many batches.

    The batches of `one_of_several` loaders in a step may have to match the others' in size.
    """
    wants_full = getattr(source, "drop_last", False) is True
    regroup = type(source) is BatchSampler and not wants_full and not one_of_several
    return Rules(
        ranks, regroup, "uneven" if not in_lockstep else "drop" if wants_full else "repeat"
    )


def _share(rounds: list[Round], rank: int) -> list[Any]:
    return [each[rank] for each in rounds if rank < len(each)]


def _measured(batches: Iterable[Any], opened: Pass, start: int) -> Iterator[tuple[int, Any]]:
    count = start
    for count, batch in enumerate(batches, start + 1):
        yield count - 1, batch
    opened.length = count


def _length_of(sampler: object) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a BatchSampler asks its sampler
        return len(sampler) if isinstance(sampler, Sized) else None
    return None


def _copies_of(source: Any, start: int) -> Iterator[Any]:
    """Put off `iter`, in which a sampler may shuffle. A batch sampler may fill one list again."""
    if is_plain_shuffle(sampler := _sampler_in(source)):
        size = 1 if source is sampler else source.batch_size
        rows, start = shuffled(len(cast(Sized, sampler)), start * size), 0
        source = (
            rows if source is sampler else BatchSampler(rows, source.batch_size, source.drop_last)
        )
    for batch in islice(source, start, None):
        yield list(batch) if isinstance(batch, list) else batch


def _sampler_in(source: object) -> object:
    return source.sampler if type(source) is BatchSampler else source


def _is_known(sampler: object) -> bool:
    is_torchs = type(sampler).__module__ == Sampler.__module__
    return type(sampler) is RowOrder or (is_torchs and not isinstance(sampler, BatchSampler))


def _may_draw(loader: DataLoader[Any]) -> bool:
    """Slicing tensors draws nothing, and is so quick that seeding it would show in the rate."""
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return type(dataset) is not TensorDataset or loader.collate_fn is not default_collate
