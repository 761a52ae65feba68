from types import SimpleNamespace

from groundrod.runtime.adapter.compat.alone import FurtherRank, View, among_the_ranks


def test_a_further_rank_is_not_the_first_but_has_its_place():
    rank = FurtherRank()
    assert [rank == 0, rank != 0, rank > 0, not rank] == [False, True, True, False]
    assert (["own"][rank], 8 * rank) == ("own", 0)


def test_a_view_can_be_left_for_a_while():
    owner, table, seen = SimpleNamespace(size=2), {}, []
    with View([(owner, "size", 1), (table, "shown", True)]):
        seen.append((owner.size, dict(table)))
        with among_the_ranks():
            seen.append((owner.size, dict(table)))
        seen.append((owner.size, dict(table)))
    assert seen == [(1, {"shown": True}), (2, {}), (1, {"shown": True})]
    assert (owner.size, table) == (2, {})
