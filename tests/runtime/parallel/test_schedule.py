"""Whatever the sampler or stream, the ranks together get what one process would."""

import random
import tracemalloc
from collections import Counter
from itertools import islice, zip_longest
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.data import sized_len
from torch.utils import data
from torch.utils.data._utils.fetch import _MapDatasetFetcher

from groundrod.runtime import loader
from groundrod.runtime.adapter.compat.loaders import seed_each_fetch, with_indices_from
from groundrod.runtime.adapter.loaders.attribute_state import kept_generators
from groundrod.runtime.parallel import peers
from groundrod.runtime.parallel.random_streams import SideStream, seed_stream
from groundrod.runtime.parallel.readers import ScheduleReader
from groundrod.runtime.parallel.rounds import Rounds
from groundrod.runtime.parallel.row_order import RowOrder
from groundrod.runtime.parallel.schedule import Schedule, index_source, rules_for, splits_itself

from forking import as_rank
from warm import linux

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
fewer = settings(seeded, max_examples=100)
shapes = st.integers(1, 60), st.integers(1, 9), st.integers(2, 5)


class Shuffled:
    """A sampler that draws from two global generators, and has no length."""

    def __init__(self, size):
        self.size = size

    def __iter__(self):
        order = np.random.permutation(self.size).tolist()
        random.shuffle(order)
        return iter(order)


class Ragged:
    """A batch sampler that fills one list again and again."""

    def __init__(self, size, most):
        self.size, self.starts = size, [row for row in range(size) if row % (most + 1) < 2]

    def __len__(self):
        return len(self.starts)

    def __iter__(self):
        batch, bounds = [], list(zip(self.starts, [*self.starts[1:], self.size], strict=True))
        for start, end in random.sample(bounds, len(bounds)):
            batch[:] = range(start, end)
            yield batch


SAMPLERS = {
    "sequential": lambda size: data.SequentialSampler(range(size)),
    "random": lambda size: data.RandomSampler(range(size)),
    "subset": lambda size: data.SubsetRandomSampler(range(0, size, 2)),
    "weighted": lambda size: data.WeightedRandomSampler(range(1, size + 1), size),
    "the helper's": lambda size: RowOrder(range(size), shuffle=True),
    "list": lambda size: list(range(size))[::-1],
    "without a length": Shuffled,
}
kinds = st.sampled_from(sorted(SAMPLERS))


class Noisy(data.Dataset):
    def __getitem__(self, index):
        return index, torch.rand(1).item(), np.random.rand(), random.random()


@pytest.fixture(autouse=True, scope="module")
def seeded_fetches():
    with patch.object(_MapDatasetFetcher, "fetch", _MapDatasetFetcher.fetch):
        seed_each_fetch.__wrapped__(kept_generators)
        yield


def epoch_of(plain, ranks, in_lockstep=False, seed=7, epoch=0, skip=0, whole=False):
    """Return each rank's batches, as lists. With `whole`, none is regrouped."""
    sent, shares = [], []
    rules = rules_for(index_source(plain), ranks, in_lockstep, whole) if ranks > 1 else None
    for rank in range(ranks):

        def scatter(given, rank=rank):
            sent.extend(given or ())
            return sent[rank]

        seed_stream(ranks, rank)  # as in training, the ranks' own generators differ
        schedule = Schedule(plain, seed, rank, ranks, rules)
        expected = sized_len(schedule)
        with patch.object(peers, "scatter", scatter):
            schedule.begin(epoch)
        reader = ScheduleReader(with_indices_from(plain, schedule), schedule)
        reader.skip(skip, by_itself=False)
        shares.append([list(batch) for batch in islice(reader, skip, None)])
        assert expected == sized_len(schedule)
        assert expected in (None, skip + len(shares[-1]))
    return shares


def by_turns(plain, ranks, passes, done=0):
    """Return each rank's items of so many passes, of which the first `done` are behind it."""
    sent, shares = [], []
    for rank in range(ranks):
        received = iter(sent)

        def scatter(given, rank=rank, received=received):
            sent.extend([given] if given else [])
            return next(received)[rank]

        seed_stream(ranks, rank)
        rules = rules_for(index_source(plain), ranks, True) if ranks > 1 else None
        schedule = Schedule(plain, 7, rank, ranks, rules)
        schedule.take_turns(Rounds(ranks, ranks))
        reader = ScheduleReader(with_indices_from(plain, schedule), schedule)
        schedule.begin(0)
        reader.skip(done, by_itself=False)
        with patch.object(peers, "scatter", scatter):
            shares.append([item for _ in range(passes) for item in reader])
    return shares


def alone_and_dealt(plain, ranks, in_lockstep):
    """Return one process's batches, and each rank's."""
    plain.collate_fn = list
    return epoch_of(plain, 1)[0], epoch_of(plain, ranks, in_lockstep)


def in_turn(shares):
    return [batch for step in zip_longest(*shares) for batch in step if batch is not None]


def noisy(size, batch, kind="random", **options):
    return data.DataLoader(Noisy(), batch, sampler=SAMPLERS[kind](size), collate_fn=list, **options)


def rows(*shares):
    return Counter(row for share in shares for batch in share for row in batch)


@seeded
@given(*shapes, kinds, st.booleans())
def test_any_sampler_gives_the_rows_of_one_process(size, batch, ranks, kind, in_lockstep):
    plain = data.DataLoader(range(size), batch, sampler=SAMPLERS[kind](size))
    alone, shares = alone_and_dealt(plain, ranks, in_lockstep)
    assert all(0 < len(each) <= batch for share in shares for each in share)
    assert all(len(each) == batch for share in shares for each in share[:-2])
    assert len({*map(len, shares)}) == 1 or not in_lockstep
    if rows(alone).total() < ranks:  # too few to give each rank one
        assert rows(*shares) >= rows(alone)
        assert {*map(len, shares)} == {1}
    elif batch == 1 and in_lockstep:  # batches of one can't be regrouped
        assert rows(*shares) >= rows(alone)
        assert rows(*shares).total() == len(alone) + -len(alone) % ranks
    else:
        assert rows(*shares) == rows(alone)


@seeded
@given(*shapes, kinds)
def test_drop_last_gives_full_batches_and_drops_less_than_a_round(size, batch, ranks, kind):
    plain = data.DataLoader(range(size), batch, sampler=SAMPLERS[kind](size), drop_last=True)
    alone, shares = alone_and_dealt(plain, ranks, in_lockstep=True)
    dealt = [each for step in zip(*shares, strict=True) for each in step]
    if len(alone) >= ranks:
        assert dealt == alone[: len(alone) - len(alone) % ranks]
    else:
        assert dealt == (alone * ranks)[:ranks]


@seeded
@given(*shapes, st.booleans())
def test_own_batch_sampler_keeps_its_batches_whole(size, batch, ranks, in_lockstep):
    plain = data.DataLoader(range(size), batch_sampler=Ragged(size, batch))
    alone, shares = alone_and_dealt(plain, ranks, in_lockstep)
    dealt = [each for share in shares for each in share]
    assert set(map(tuple, dealt)) == set(map(tuple, alone))
    filled = in_lockstep or len(alone) < ranks
    assert len(dealt) == len(alone) + (-len(alone) % ranks if filled else 0)


@fewer
@given(*shapes, kinds, st.integers(0, 2**32), st.integers(0, 99))
def test_a_batchs_number_decides_its_rows_and_random_numbers(size, batch, ranks, kind, seed, epoch):
    plain = noisy(size, batch, kind)
    (alone,) = epoch_of(plain, 1, seed=seed, epoch=epoch)
    dealt = in_turn(epoch_of(plain, ranks, seed=seed, epoch=epoch, whole=True))
    assert dealt[: len(alone)] == alone
    assert len(dealt) == max(len(alone), ranks)
    drawn = [row[1:] for each in alone for row in each]
    assert len(set(drawn)) == len(drawn)


@seeded
@given(
    *shapes, st.sampled_from([*sorted(SAMPLERS), "ragged"]), st.integers(1, 3), st.integers(0, 40)
)
def test_by_turns_each_batch_of_one_process_is_loaded_once(size, batch, ranks, kind, passes, done):
    plain = data.DataLoader(Noisy(), batch_sampler=Ragged(size, batch), collate_fn=list)
    plain = plain if kind == "ragged" else noisy(size, batch, kind)
    (alone,) = by_turns(plain, 1, passes)
    assert None not in alone
    for rank, items in enumerate(by_turns(plain, ranks, passes, done)):
        assert items == [
            it if n % ranks == rank and n >= done else None for n, it in enumerate(alone)
        ]


class KeepsGenerators(data.Dataset):
    def __init__(self, seed):
        self.numpy, self.torch = np.random.default_rng(seed), torch.Generator()
        self.parts = [random.Random(), np.random.RandomState()]

    def __getitem__(self, index):
        drawn = torch.rand(1, generator=self.torch).item(), self.numpy.random()
        return *drawn, *(part.random() for part in self.parts)


def test_generators_that_a_dataset_keeps_follow_the_batch_and_their_own_seed():
    def drawn(seed, ranks):
        plain = data.DataLoader(KeepsGenerators(seed), 2, sampler=range(8), collate_fn=list)
        schedules = [
            Schedule(
                plain,
                7,
                it,
                ranks,
                rules_for(plain.batch_sampler, ranks, False),
                kept=lambda: kept_generators(plain),
            )
            for it in range(ranks)
        ]
        return in_turn([list(with_indices_from(plain, it)) for it in schedules])

    assert drawn(None, 1) == drawn(None, 2)
    assert drawn(1, 1) == drawn(1, 3) != drawn(2, 1)
    assert len({number for batch in drawn(1, 2) for row in batch for number in row}) == 8 * 4


@fewer
@given(*shapes, kinds)
def test_regrouping_changes_only_the_last_two_rounds(size, batch, ranks, kind):
    plain = noisy(size, batch, kind)
    (alone,), dealt = epoch_of(plain, 1), in_turn(epoch_of(plain, ranks, in_lockstep=True))
    same = max(0, len(dealt) - 2 * ranks)
    assert dealt[:same] == alone[:same]


@fewer
@given(st.integers(1, 60), st.integers(1, 9), st.integers(1, 4), kinds, st.data())
def test_an_epoch_goes_on_from_any_batch(size, batch, ranks, kind, choices):
    plain = noisy(size, batch, kind)
    whole = epoch_of(plain, ranks, in_lockstep=True)
    done = choices.draw(st.integers(0, len(whole[0]) - 1))
    assert epoch_of(plain, ranks, in_lockstep=True, skip=done) == [it[done:] for it in whole]


def test_another_seed_or_epoch_gives_other_rows_and_random_numbers():
    settings = ({}, {"seed": 8}, {"epoch": 1})
    epochs = [epoch_of(noisy(30, 30), 1, **each)[0][0] for each in settings]
    assert len({tuple(row[0] for row in rows) for rows in epochs}) == 3
    assert len({number for rows in epochs for row in rows for number in row[1:]}) == 3 * 30 * 3


@linux
@pytest.mark.in_fork
def test_workers_change_no_random_number():
    workers = noisy(20, 3, num_workers=2, multiprocessing_context="fork")
    assert in_turn(epoch_of(workers, 2, whole=True)) == epoch_of(noisy(20, 3), 1)[0]


def test_loading_leaves_the_steps_random_numbers_alone():
    plain = noisy(8, 2, generator=torch.Generator())
    seed_stream(1)
    expected = Noisy()[0]
    seed_stream(1)
    assert len(list(with_indices_from(plain, Schedule(plain, 7)))) == 4
    assert Noisy()[0] == expected


def test_ranks_with_data_of_their_own_shuffle_and_draw_differently():
    plain = noisy(30, 30)
    (first,), (second,) = (with_indices_from(plain, Schedule(plain, 7, it, 2)) for it in (0, 1))
    assert [row[0] for row in first] != [row[0] for row in second]
    assert {row[1:] for row in first}.isdisjoint(row[1:] for row in second)


def test_the_helpers_order_is_dealt_without_an_exchange_or_a_list_of_all_rows():
    plain = loader(range(2_000_000), 8, shuffle=True)
    schedule = Schedule(plain, 7, 1, 2, rules_for(plain.batch_sampler, 2, in_lockstep=True))
    tracemalloc.start()
    try:
        schedule.begin(0)
        assert (len(schedule), len(next(iter(schedule)))) == (125_000, 8)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000  # a list would take 40 bytes a row
    finally:
        tracemalloc.stop()


def test_sampler_that_splits_by_itself_is_left_alone():
    split = data.DistributedSampler(range(8), 2, 1)
    assert splits_itself(data.DataLoader(range(8), sampler=split), 1, 2)
    batches = data.BatchSampler(split, 2, False)
    assert splits_itself(data.DataLoader(range(8), batch_sampler=batches), 1, 2)
    assert not splits_itself(data.DataLoader(range(8)), 1, 2)


class Stream(data.IterableDataset, Shuffled):
    __iter__ = Shuffled.__iter__


def streamed(size, batch, ranks, **options):
    shares = []
    for rank in range(ranks):
        seed_stream(rank)
        with as_rank(rank, ranks):
            batches = loader(Stream(size), batch, shard=True, **options)
        shares.append([[each.tolist() for each in batches] for epoch in range(2)])
    return zip(*shares, strict=True)


@seeded
@given(*shapes)
def test_sharded_stream_gives_each_row_once_in_equally_many_batches(size, batch, ranks):
    for shares in streamed(size, batch, ranks):
        assert len({*map(len, shares)}) == 1
        assert rows(*shares).keys() == set(range(size))
        assert rows(*shares).total() == size or batch == 1 or size < ranks


@linux
@pytest.mark.in_fork
@pytest.mark.parametrize("persistent", [True, False])
def test_sharded_stream_is_split_over_workers_too_and_reshuffles(persistent):
    options = {"multiprocessing_context": "fork", "persistent_workers": persistent}
    first, second = streamed(37, 4, 2, num_workers=2, **options)
    assert rows(*first) == rows(*second) == Counter(range(37))
    assert first != second


def test_side_stream_leaves_the_global_generators_alone():
    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    seed_stream(1)
    expected = draw()
    seed_stream(1)
    with SideStream(2):
        assert set(draw()).isdisjoint(expected)
    assert draw() == expected


@fewer
@given(st.integers(1, 9000), st.none() | st.integers(1, 70), st.booleans())
def test_a_plain_shuffle_has_torchs_order(size, batch_size, drop_last):
    plain = data.DataLoader(range(size), batch_size, True, drop_last=drop_last and bool(batch_size))
    with SideStream(5, 0, 1):
        wanted = list(index_source(plain))
    assert list(Schedule(plain, seed=5)) == wanted


def test_a_plain_shuffle_is_no_list_and_is_not_sent():
    plain = data.DataLoader(range(10**6), 8, shuffle=True)
    schedule = Schedule(plain, 0, 1, 2, rules_for(index_source(plain), 2, True))
    schedule.take_turns(Rounds(2, 2))
    tracemalloc.start()
    with patch.object(peers, "scatter", side_effect=AssertionError):
        schedule.open_pass()
        assert len(next(iter(schedule))) == 8
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 10**6
