"""Validation under Hogwild adds up what the workers have kept, or stops with the cause."""

import pytest
import worker_modules as modules
from beside_one import train

from warm import linux, summary

pytestmark = linux


def test_hogwilds_workers_validate_one_moving_average():
    train(modules.AveragesItsWeights, "trainer.strategy=hogwild")
    metrics = summary("many")["metrics"]
    assert metrics["val/least"] == metrics["val/most"]


@pytest.mark.parametrize("module", [modules.AddsUpInValidation, modules.SumsInItsOwnGroup])
@pytest.mark.thorough_except("*AddsUp*")
def test_a_validation_hook_can_add_up_each_workers_own_counter(module):
    train(module, "trainer.strategy=hogwild")
    metrics = summary("many")["metrics"]
    assert (metrics["val/trained"], metrics["val/scored"]) == (2 * 42, 42)


def test_a_worker_that_waits_to_validate_lets_the_first_one_save():
    train(modules.FirstWorkerIsSlow, "trainer.strategy=hogwild", "run.checkpoint_every=1e-6")
    assert summary("many")["metrics"]["val/trained"] == 2 * 42


def test_workers_gather_a_counter_that_only_one_has_changed():
    train(modules.OneWorkerCounts, "trainer.strategy=hogwild")
    assert 0 < summary("many")["metrics"]["val/trained"] < 2 * 42


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (modules.GathersObjectsInValidation, "calls all_gather_object for what each rank keeps"),
        (modules.SumsThroughAPartial, "calls all_reduce for what each rank keeps"),
        (modules.AveragesByAKeptSize, "which is each rank's own, in code that uses ranks"),
        (modules.AveragesInValidation, "gathers trained, which is each rank's own, in code that"),
    ],
)
def test_a_gather_of_the_workers_counters_that_counts_on_one_process_stops_the_run(module, cause):
    assert cause in train(module, "trainer.strategy=hogwild", expect=1)


def test_a_validation_hook_that_may_gather_either_kind_stops_the_run():
    error = train(
        modules.AddsUpInValidation, "trainer.strategy=hogwild", "model.mix=true", expect=1
    )
    assert "uses trained, which is each rank's own, and scored" in error
