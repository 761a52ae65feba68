import pytest

from groundrod.runtime.common.collectives import Wait
from groundrod.runtime.common.protocol.messages import Beat
from groundrod.runtime.supervisor.suspects import describe, suspect

STANDINGS = {
    "waits": ({"stack": "File ...", "wait": Wait("mine.py:1")}, True),
    "works": ({"stack": "File ..."}, True),
    "goes on": ({"stack": "File ..."}, False),
    "silent": ({}, True),
}


@pytest.mark.parametrize(
    ("ranks", "blamed"),
    [
        (["waits", "works", "waits"], "rank 1"),
        (["goes on", "works"], "rank 1"),
        (["works", "waits", "silent"], "rank 2"),
        (["works", "works"], "rank 0, rank 1"),
    ],
)
def test_rank_that_has_come_least_far_is_blamed(ranks, blamed):
    found = {
        rank: suspect(Beat(rank, 100 + rank, 0, **beat), stands_still, 7)
        for rank, (beat, stands_still) in enumerate(map(STANDINGS.get, ranks))
    }
    text = describe(found)
    assert text.startswith(f"{blamed} stalled: no progress for 7 s.")
    assert all(f"rank {rank} (pid {100 + rank}):" in text for rank in found)
