"""Split any sampler or batch sampler over the ranks."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ..safeguards import peers
from .dealing import Round, Rules, deal
from .random_streams import SideStream


def index_source(loader: DataLoader[Any]) -> Any:
    """Return what gives the loader each batch's indices."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def needs_dealing(loader: object, rank: int, ranks: int) -> bool:
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    source = index_source(loader)
    for sampler in (loader.sampler, source, getattr(source, "sampler", None)):
        count = getattr(sampler, "num_replicas", getattr(sampler, "world_size", None))
        knows_its_rank = (getattr(sampler, "rank", None), count) == (rank, ranks)
        if knows_its_rank or isinstance(sampler, DistributedSampler):
            return False
    return True


def rules_for(source: object, ranks: int, in_lockstep: bool) -> Rules:
    """`in_lockstep` means that all ranks must take equally many batches."""
    wants_full = getattr(source, "drop_last", False) is True
    regroup = type(source) is BatchSampler and not wants_full
    return Rules(
        ranks, regroup, "uneven" if not in_lockstep else "drop" if wants_full else "repeat"
    )


class DealtSampler:
    """One rank's share of the batches that the user's sampler would give one process.

    Only rank 0 runs the sampler, so it doesn't matter where that gets its random numbers.
    """

    def __init__(self, source: Iterable[Any], rules: Rules, rank: int) -> None:
        self._source, self._rules, self._rank = source, rules, rank
        self._identity: tuple[int, ...] = ()
        self._share: list[Any] | None = None  # None until it is drawn, or without a length
        self._length: int | None = None
        self._only_repeats = False

    @property
    def only_repeats(self) -> bool:
        """Whether there were too few batches for this rank to get one."""
        return self._only_repeats

    def expect(self, *identity: int) -> bool:
        """Work out the length without running the sampler. Return whether it has one."""
        self._identity, source = identity, self._source
        if (length := _length_of(source)) is None:
            return False
        batches: Iterable[Any] = range(length)
        if self._rules.regroup and isinstance(source, BatchSampler):
            batches = BatchSampler(range(_length_of(source.sampler) or 0), source.batch_size, False)
        self._length = sum(self._rank < len(each.batches) for each in deal(batches, self._rules))
        return True

    def draw(self, *identity: int) -> None:
        """Fix the batches of the next pass. All ranks call this together."""
        self._identity = identity
        if (length := _length_of(self._source)) is None:  # it may be endless
            return
        shares = None
        if self._rank == 0:
            with SideStream(*identity):
                rounds = list(deal(map(_copied, islice(self._source, length)), self._rules))
            shares = [_share(rounds, rank) for rank in range(self._rules.ranks)]
        self._share, self._only_repeats = peers.scatter(shares)
        self._length = len(self._share)

    def __iter__(self) -> Iterator[Any]:
        if self._share is not None:
            yield from self._share
            return
        # Each rank runs this sampler itself, and all give it the same random numbers.
        rounds = deal((_copied(batch) for batch in _later(self._source)), self._rules)
        for each in SideStream(*self._identity).drawing(rounds):
            yield from each.batches[self._rank : self._rank + 1]

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"{type(self._source).__name__} has no length")
        return self._length

    def __getattr__(self, name: str) -> Any:
        """Pass on `set_epoch`, `batch_size` and whatever else the user's code asks of it."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self if name.startswith("_") else self._source, name, value)


def _length_of(sampler: object) -> int | None:
    with suppress(TypeError, NotImplementedError):  # a BatchSampler asks its sampler
        return len(sampler) if isinstance(sampler, Sized) else None
    return None


def _later(items: Iterable[Any]) -> Iterator[Any]:
    """Put off `iter`, in which a sampler may shuffle, until the first item is asked for."""
    yield from items


def _copied(batch: Any) -> Any:
    """A batch sampler may fill one list again and again."""
    return list(batch) if isinstance(batch, list) else batch


def _share(rounds: list[Round], rank: int) -> tuple[list[Any], bool]:
    own = [each.batches[rank] for each in rounds if rank < len(each.batches)]
    first_repeat = rounds[0].repeats_from if rounds else None
    return own, first_repeat is not None and rank >= first_repeat
