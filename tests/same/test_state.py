"""What training batches change is that of one process, or the run stops with the user's line."""

import pytest
import stateful_modules as modules
import torch
from beside_one import beside_one, line_of, results, train, words

from warm import baseline, checkpoint, command, linux, summary

pytestmark = linux
COMBINED = [
    *("Outputs", "Counters", "MetersInACallback", "GathersItsCount", "Buffers", "BeginsLate"),
    *("Harmless", "RareTrainingMetric"),
]


@pytest.mark.parametrize("name", COMBINED)
@pytest.mark.parametrize(("ranks", "per_step"), [(2, 2), (3, 4)])
@pytest.mark.thorough_except(
    "2-2-Outputs", "3-4-Counters", "2-2-Buffers", "2-2-Harm*", "2-2-Begins*"
)
def test_it_is_combined_where_one_result_is_meant(name, ranks, per_step):
    assert "depends on" not in beside_one(getattr(modules, name), ranks=ranks, per_step=per_step)


@pytest.mark.parametrize("at", [4, 5])
def test_a_request_to_stop_ends_the_run_where_it_would_on_one_process(at):
    beside_one(modules.StopsInAStep, f"model.at={at}")
    assert checkpoint("many")["global_step"] == (at + 1) // 2


def test_a_counter_that_batches_read_counts_all_batches():
    assert "depends on" not in beside_one(modules.WarmsUp)


STOPS = [
    (modules.Codebook, "the buffer model.codes", "self.codes +=", "run.combine=mean"),
    (modules.Queue, "the buffer model.queue", "self.queue[", "run.combine="),
    (modules.Recurrent, "model.hidden", "self.hidden = hidden", "run.combine=own"),
    (modules.CentresOnce, "model.centre", "self.centre =", "run.combine=own"),
    (modules.InitsFromABatch, "values of shift", "self.shift.data", "setup()"),
    (modules.EditsOnRankZero, "on rank 0, but not on every", "clamp_", "every rank"),
    (modules.OwnBackward, "calls backward() itself", ".backward()", "manual_backward"),
    (modules.ContrastsWithoutGradients, "net.weight gets no gradient", "all_gather", "sync_grads"),
]


@pytest.mark.parametrize(
    ("module", "cause", "line", "fix"), STOPS, ids=[it[0].__name__ for it in STOPS]
)
@pytest.mark.thorough_except("Codebook", "Recurrent", "EditsOn*", "Contrasts*")
def test_a_stop_has_one_cause_and_the_users_line(module, cause, line, fix):
    error = train(module, expect=1).partition("error: ")[2]
    assert cause in error
    assert line_of(module, line) in error
    assert fix in error.partition("try: ")[2]
    assert summary("many")["global_step"] <= (6 if module is modules.EditsOnRankZero else 2)


@pytest.mark.parametrize("setting", ["run.combine=mean", "run.combine.codes=first"])
@pytest.mark.thorough_except("*mean")
def test_one_setting_says_how_to_combine_a_buffer(setting):
    assert "depends on the number of devices" in train(modules.Codebook, setting)
    assert checkpoint("many")["state_dict"]["uses"].sum() == 2 * 42


@pytest.mark.thorough
def test_compiled_code_hides_no_carried_state():
    assert "different values of model.hidden" in train(modules.CompiledRecurrent, expect=1)


@pytest.mark.thorough
def test_each_rank_may_carry_its_own():
    assert "run.combine is own" in train(modules.Recurrent, "run.combine=own")


@pytest.mark.thorough
def test_a_buffer_that_the_code_keeps_alike_is_not_counted_twice():
    assert "warning" not in train(modules.KeepsItsCentreAlike)
    assert checkpoint("many")["state_dict"]["total"] == 2 * 42


def test_hogwilds_counters_cover_all_workers():
    train(modules.Counters, "trainer.strategy=hogwild")
    metrics = summary("many")["metrics"]
    assert (metrics["train/rows"], metrics["train/seen"]) == (2 * 42, 42)


@pytest.mark.thorough
def test_hogwild_raises_no_alarm():
    assert "warning" not in train(modules.Codebook, "trainer.strategy=hogwild")


@pytest.mark.thorough
def test_combined_buffers_outlast_a_resume():
    baseline("one", *words(modules.Counters, 1, "run.batches_per_step=2"))
    train(modules.Counters, "run.batches_per_step=2", "trainer.max_epochs=1")
    command("resume", "many", "trainer.max_epochs=2", "trainer.devices=3")
    totals = [
        {k: v for k, v in results(it)[0].items() if "total" in k[1]} for it in ("many", "one")
    ]
    assert totals[0] == pytest.approx(totals[1])


def test_gradients_pass_through_a_gather_as_on_one_process():
    baseline("one", *words(modules.Contrasts, 1, "model.size=8"))
    train(modules.Contrasts)
    ours, theirs = (checkpoint(it)["state_dict"] for it in ("many", "one"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["cycle", "lambda", "sequence"])
@pytest.mark.thorough_except("cycle")
def test_a_schedule_that_is_sized_for_one_device_stops_the_run_before_it_trains(kind):
    error = train(modules.SizedForOneDevice, f"model.kind={kind}", expect=1).partition("error: ")[2]
    assert "sized for the 22 steps" in error
    assert "estimated_stepping_batches" in error
    assert summary("many")["global_step"] == 0


@pytest.mark.parametrize(
    ("kind", "cause"), [("length", "43 on rank 1"), ("file", "row 0"), ("split", "row 0")]
)
@pytest.mark.thorough_except("split*")
def test_ranks_with_different_data_stop_before_training(kind, cause):
    error = train(modules.OtherData, f"model.kind={kind}", expect=1).partition("error: ")[2]
    assert cause in error
    assert line_of(modules.OtherData, "val_data" if kind == "split" else "train_data") in error
    assert summary("many")["global_step"] == 0


@pytest.mark.thorough
def test_rows_that_no_seed_controls_raise_no_alarm():
    assert "warning" not in train(modules.AugmentsWithoutASeed)
