"""However many ranks share them, the steps hold the batches of one process."""

from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from groundrod.runtime.parallel.rounds import Rounds

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)
shapes = st.integers(1, 9), st.integers(1, 12), st.integers(1, 80)


def epoch(rounds, batches, every=inf):
    first = 0
    while first < batches:
        pause = min(batches, inf if every == inf else first - first % every + every)
        yield (numbers := rounds.numbers(first, pause))
        first = numbers.stop


@seeded
@given(*shapes, st.just(inf) | st.integers(1, 20))
def test_each_batch_has_one_rank_and_stays_in_its_step(ranks, per_step, batches, every):
    rounds, dealt = Rounds(ranks, per_step), []
    for numbers in epoch(rounds, batches, every):
        own = [it for rank in range(ranks) if (it := rounds.own(numbers, rank)) is not None]
        assert len({it // per_step for it in own}) == len({it // every for it in own}) == 1
        dealt += sorted(own)
    assert dealt == list(range(batches))


@seeded
@given(*shapes)
def test_a_step_takes_the_fewest_rounds_and_lightning_counts_its_steps(ranks, per_step, batches):
    rounds = Rounds(ranks, per_step)
    ends = [numbers.stop for numbers in epoch(rounds, batches)]
    assert [rounds.count(end) for end in ends] == list(range(1, len(ends) + 1))
    assert (rounds.per_rank - 1) * ranks < per_step <= rounds.per_rank * ranks
    assert -(-rounds.count(batches) // rounds.per_rank) == -(-batches // per_step)
