import itertools
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from groundrod import cli
from groundrod.runtime.supervisor.reports.axes import Axis
from groundrod.runtime.supervisor.reports.goals import goal_of
from groundrod.runtime.supervisor.reports.spread import mean_and_band

from scripted import scripted_config, written_run
from starting import EVIL
from warm import command, linux, summary


@pytest.fixture
def printed(capsys):
    def call(*words, expect=0):
        assert cli.main([str(word) for word in words]) == expect
        return "".join(capsys.readouterr())

    return call


@linux
@pytest.mark.parametrize(
    ("setting", "value", "step"),
    [
        ("run.mode=min", 1, 7),
        ("run.mode=max", 3, 3),
        ("model.shown=false", 1, 7),
        ("trainer.enable_checkpointing=false", 1, 7),
    ],
)
def test_summary_has_the_best_value_also_after_a_resume(setting, value, step):
    command("train", scripted_config(), setting, "run.dir=run")
    assert summary("run")["best"] == {"metric": "val/loss", "value": value, "step": step}
    if "checkpointing" not in setting:
        command("resume", "run", "trainer.max_epochs=5")
        assert summary("run")["best"] == {"metric": "val/loss", "value": value, "step": step}


def test_runs_are_ranked_by_their_best_value(printed):
    written_run("steady", {"loss": [3, 2, 2], "acc": [1, 9, 2]}, {"lr": 1}, monitor="loss")
    written_run("overfits", {"loss": [3, 1, math.nan], "acc": [1, 2, 3]}, {"lr": 2}, monitor="loss")
    written_run("gone", {"loss": [math.inf]}, {"lr": 3}, "running", monitor="loss")
    written_run("broken", {"loss": [0]}).joinpath("summary.json").write_text("{")
    header, *rows = (line.split() for line in printed("runs").splitlines())
    assert " ".join(header) == "run status lowest loss, best first settings"
    assert rows[0] == [str(Path("runs/overfits")), "finished", "loss=1", "model.lr=2"]
    assert [row[1] for row in rows] == ["finished", "finished", "killed", "unreadable"]

    def listed(*options):
        found = json.loads(printed("runs", "--json", *options))
        return [(Path(it["name"]).name, it["metric"], it["value"], it["step"]) for it in found[:2]]

    assert listed() == [("overfits", "loss", 1, 10), ("steady", "loss", 2, 10)]
    assert listed("--sort=acc") == [("steady", "acc", 9, 10), ("overfits", "acc", 3, 20)]
    assert {it[2] for it in listed("--sort=acc", "--mode=min")} == {1}
    assert "Did you mean loss?" in printed("runs", "--sort=los", expect=2)


def test_each_monitor_has_its_own_ranking_and_direction(printed):
    written_run("low", {"score_epoch": [5, 1]}, monitor="score", mode="max")
    written_run("high", {"score_epoch": [7, 0]}, monitor="score", mode="max")
    written_run("unmonitored", {"train_loss": [1, 1], "val_loss": [1, 4]})
    found = {Path(it["name"]).name: it["value"] for it in json.loads(printed("runs", "--json"))}
    assert found == {"high": 7, "low": 5, "unmonitored": 4}
    output = printed("runs")
    assert re.search(r"highest score, best first.*\n.*high .*\n.*low ", output)
    assert "last val_loss" in output


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("min", "val/loss val_rmse trainLoss reward_loss top1_error"),
        ("max", "val/acc MulticlassAccuracy val/F1 eval/return acc5"),
        (None, "lr-Adam eval/return_std accumulated glossary perf/samples_per_s"),
    ],
)
def test_direction_from_a_name(direction, names):
    assert {goal_of(name, {}).direction for name in names.split()} == {direction}


def test_compare_shows_differences_and_draws_seeds_as_a_band(printed):
    for seed, low in enumerate([1, 3]):
        metrics = {"loss": [5, low, 4], EVIL: [1, 2, 3]}
        written_run(
            f"a{seed}", metrics, {"name": EVIL, "token": "hf_abcdefgh"}, monitor="loss", seed=seed
        )
    written_run(
        "b", {"loss": [5, 4, 3.5]}, {"name": "\x1b[2J", "token": "hf_other"}, monitor="loss"
    )
    written_run(
        "b again", {"loss": [5, 4, 3.6]}, {"name": "\x1b[2J", "token": "hf_other"}, monitor="loss"
    )
    output = printed("compare", "b a0", "--output=pages/p.html", "a1", "b again")
    page = Path("pages/p.html").read_text(encoding="utf-8")
    assert re.search(r"a0 +1 +3\na1 +3 +3\nb +3.5\n", output)
    assert re.search(r"lowest loss +2 +1.4142 +1 +3 +2\n", output)
    assert "_target_" not in output
    assert "\x1b" not in output
    assert (page.count("<polygon"), page.count("<polyline")) == (2, 4)
    assert "step 10</b>\n2\n4\n4</p>" in page  # on hover
    assert "&lt;script&gt;" in page
    assert not re.search("<script|http|hf_", page + output.replace(EVIL, ""))
    assert "is not a run folder" in printed("compare", "a0", "c", expect=2)
    assert "not a page" in printed("compare", "a0", "--output=runs/b/metrics.csv", expect=2)


def test_compare_counts_the_weights_that_a_run_has_kept_in_any_order(printed):
    written_run("unmonitored", {"val/loss": [1, 5]})
    written_run("monitored", {"val/loss": [2, 9]}, monitor="val/loss")
    written_run("unfinished", {"val/loss": [0, 0]}, status="failed", monitor="val/loss")
    for names in itertools.permutations(["unmonitored", "monitored", "unfinished"]):
        verdict = printed("compare", *names).splitlines()[-2]
        assert re.match(r"Of the finished .*\(monitored\) is ahead of unmonitored by 3 ", verdict)


def test_long_runs_give_a_small_page_with_their_exact_best(printed):
    for number in range(3):
        losses = [0.25 if step == 4321 else 1 + step % 7 for step in range(30_000)]
        written_run(f"sweep/{number}", {"loss": losses}, {"n": number}, monitor="loss")
    assert printed("compare", "sweep").count("0.25") == 3
    assert Path("runs/compare.html").stat().st_size < 20_000


def test_each_step_of_a_band_counts_the_runs_that_reach_it():
    mean, band = mean_and_band([[(0, 0), (10, 2)], [(0, 2), (5, 3), (20, 6)]])
    assert mean == [(0, 1), (5, 2), (20, 6)]
    assert band == [(0, 0), (5, 1), (20, 6), (20, 6), (5, 3), (0, 2)]


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (0.013, 0.97, "0 0.2 0.4 0.6 0.8 1.0"),
        (8311, 12460, "8k 9k 10k 11k 12k 13k"),
        (-21, 20.3, "-30 -20 -10 0 10 20 30"),
        (0.99281, 0.99342, "0.9928 0.9930 0.9932 0.9934 0.9936"),
        (2e-4, 3, "0.0001 0.001 0.01 0.1 1 10"),
        (1e-7, 3e-7, "1.0e-7 1.5e-7 2.0e-7 2.5e-7 3.0e-7"),
    ],
)
def test_ticks_are_round(low, high, labels):
    assert [label for _, label in Axis.over([low, high]).ticks] == labels.split()


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=3), st.booleans())
def test_any_values_get_an_axis(values, whole):
    axis = Axis.over(values, whole)
    labels = [label for _, label in axis.ticks]
    assert 2 <= len(set(labels)) == len(labels) <= 9
    assert all(0 <= axis.share(value) <= 1 for value in values)


def recorded(folder, **fields):
    (folder / "summary.json").write_text(json.dumps(summary(folder) | fields))


@pytest.mark.parametrize(("status", "loss"), [("finished", math.nan), ("failed", 0.5)])
def test_seeds_that_diverged_count_against_their_setting(printed, status, loss):
    for seed in range(4):
        written_run(
            f"all/slow{seed}", {"loss": [2 + seed / 100]}, {"lr": 1}, monitor="loss", seed=seed
        )
        ending = (
            ({"loss": [loss]}, status) if seed < 2 else ({"loss": [1 + seed / 100]}, "finished")
        )
        written_run(f"all/fast{seed}", ending[0], {"lr": 9}, ending[1], monitor="loss", seed=seed)
    output = printed("compare", "all")
    assert re.search(
        r"model.lr=9: 2 of 4 runs failed or have no finite loss: .*fast0, .*fast1", output
    )
    assert re.search(r"loss +1.025 .* 2 of 4\n", output)
    assert "\nmodel.lr=1 is ahead of model.lr=9, since" in output
    assert "standard errors" not in output


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ({"inputs": {"a.py": "1", "b.py": "1"}}, {"inputs": {"a.py": "1", "b.py": "2"}}, "b.py"),
        ({"inputs": {"a.py": "1"}}, {"inputs": {"a.py": "1", "b.py": "2"}}, None),
        (*({"git": {"commit": it, "dirty": False}} for it in "ab"), "the commit"),
        ({}, {"inputs": {"a.py": "1"}}, "the runtime's version"),
    ],
)
def test_seeds_of_different_code_are_not_averaged(printed, old, new, cause):
    for seed, fields in enumerate([old, new]):
        recorded(written_run(f"all/{seed}", {"loss": [seed]}, monitor="loss", seed=seed), **fields)
    output = printed("compare", "all")
    assert ("over run.seed" in output) == (cause is None)
    assert (f"These runs differ in {cause}," in output) == (cause is not None)
    assert "is ahead" not in output
    versions = {it["version"] for it in json.loads(printed("runs", "--json"))}
    assert versions == ({1, 2} if cause else {1})


def test_a_run_whose_settings_changed_midway_is_not_averaged_with_others(printed):
    runs = [written_run(f"all/{n}", {"loss": [n]}, {"lr": 2}, seed=n) for n in range(2)]
    recorded(runs[1], command="train model.lr=1", resumes=[{"command": "resume 1 model.lr=2"}])
    output = printed("compare", "all")
    assert "over run.seed" not in output
    assert "resumed_with=model.lr" in output


def test_compare_replaces_only_its_own_page(printed):
    written_run("a", {"loss": [1, 2]}), written_run("b", {"loss": [1, 2]})
    (page := Path("runs/compare.html")).write_text("mine")
    for runs in ("a", "a b"):
        assert "compare-2.html" in printed("compare", runs)
    assert page.read_text() == "mine"
    text = page.with_stem("compare-2").read_text(encoding="utf-8")
    assert "2 runs" in text

    page.write_text(text + "notes", encoding="utf-8")  # ours, of a version that kept no record
    assert "compare.html" in printed("compare", "a")
    assert page.with_stem("compare-earlier").read_text(encoding="utf-8") == text + "notes"


def test_each_task_has_a_table_that_fits_a_screen(printed):
    for name, width in (("a", 1), ("b", 2), ("c", 3)):
        settings = {"_target_": "x.Other" if name == "b" else "x.One"}
        settings |= {f"rather_long_name_{it}": width for it in range(12)}
        written_run(name, {"loss": [width]}, settings, monitor="loss")
    lines = printed("runs").splitlines()
    firsts = [
        it.split()[1] if it[0] == "=" else Path(it.split()[0]).name for it in lines if it[0] != " "
    ]
    assert firsts == ["x.One", "run", "a", "c", "x.Other", "run", "b"]
    assert max(map(len, lines)) <= 120
