"""Validation on several ranks gives the values of one process, whatever its code does."""

import pytest
import scoring_modules
from beside_one import beside_one, line_of, train

from warm import linux

pytestmark = linux
WHOLE = {  # what the run gives as its reason, if it can't split
    "Plain": None,
    "Keeps": "change model.kept",
    "Counts": "change model.",
    "WritesInACallback": "write ",
    "OnRankZero": "change model.kept",
    "GathersItself": "change model.kept",
    "GathersInEachStep": None,
    "KeepsTheWorldSize": None,
    "BroadcastsByName": "change model.kept",
    "SumsInItsOwnGroup": "change model.kept",
    "SumsInTheKeptWorld": None,
    "KeepsLate": "change model.late",
    "RareGroup": None,
    "OneRow": None,
    "Streamed": "change model.kept",
    "TwoLoaders": None,
    "StopsInValidation": None,
    "LogsARunningScore": "compute a metric",
}


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("sanity", [2, 0])
@pytest.mark.thorough_except(
    "0-Keeps",
    "2-Counts",
    "0-Writes*",
    "2-GathersIt*",
    "2-KeepsLate",
    "0-Rare*",
    "0-KeepsThe*",
    "2-*OwnGroup",
)
def test_it_is_that_of_one_process(name, sanity):
    module, settings = getattr(scoring_modules, name), [f"trainer.num_sanity_val_steps={sanity}"]
    output = beside_one(module, *settings, ranks=2 if sanity else 3)
    reason = output.partition("all of validation, because its batches ")[2]
    assert reason.startswith(WHOLE[name]) if WHOLE[name] else not reason


@pytest.mark.parametrize("name", ["KeepsRoomForAllRanks", "KeepsRoomAndGathersByName"])
@pytest.mark.thorough_except("*ByName*")
def test_room_that_was_made_for_several_ranks_stops_the_run(name):
    module = getattr(scoring_modules, name)
    cause = f"{line_of(module, 'all_gather')} calls all_gather_object with room for several ranks"
    assert cause in train(module, expect=1)


@pytest.mark.parametrize(
    ("name", "scaling", "kept"),
    [
        ("KeepsTheWorldSizeInADict", "loss /", "ranks"),
        ("GathersObjectsByName", "sum(losses) /", "ranks"),
        ("SumsFunctionally", "total /", "ranks"),
        ("SumsSeveralAtOnce", "loss /", "ranks"),
        ("KeepsTheRowsOfAllRanks", "/ self.rows", "rows"),
        ("LogsItsShareOfASum", "share =", "ranks"),
    ],
)
@pytest.mark.thorough_except("*InADict*")
def test_a_world_size_that_cannot_be_set_stops_the_run(name, scaling, kept):
    module = getattr(scoring_modules, name)
    output = train(module, "trainer.num_sanity_val_steps=0", expect=1)
    assert f"{line_of(module, scaling)} scales by {kept}, which stems from the number" in output


@pytest.mark.parametrize(
    "name",
    [
        "KeepsAGroupInADict",
        "SumsInAGroupAtTheEnd",
        "GathersInAGroupFromADict",
        "SumsFunctionallyInAGroup",
    ],
)
@pytest.mark.thorough_except("*AtTheEnd*")
def test_a_group_that_cannot_be_replaced_stops_the_run(name):
    module = getattr(scoring_modules, name)
    output = train(module, "trainer.num_sanity_val_steps=0", expect=1)
    assert f"{line_of(module, 'self.loss')} calls all_" in output
    assert "in a group of several ranks" in output


@pytest.mark.thorough
def test_splitting_can_be_switched_off():
    assert "all of validation" not in beside_one(
        scoring_modules.Keeps, "run.split_validation=false"
    )
