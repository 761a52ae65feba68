import math
from pathlib import Path

import pytest
import yaml

from groundrod.runtime import Refusal
from groundrod.runtime.experiments.bayes import BayesianSearch, Evidence
from groundrod.runtime.experiments.halving import Halving
from groundrod.runtime.experiments.search_space import Hyperband, SearchSpace
from groundrod.runtime.reports.goals import Goal


def space(**spec):
    Path("sweep.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    return SearchSpace(Path("sweep.yaml"))


def test_grid_is_every_combination():
    parameters = {
        "model": {"parameters": {"lr": {"values": [1, 2]}}},
        "run.seed": {"min": 0, "max": 1},
    }
    trials = space(method="grid", parameters=parameters).trials()
    assert [(t["model.lr"], t["run.seed"]) for t in trials] == [(1, 0), (1, 1), (2, 0), (2, 1)]


def test_quoted_numbers_are_numbers():
    plain = {"a": {"min": 0.001, "max": 1}, "b": {"values": [1, 2], "probabilities": [0, 1]}}
    quoted = {
        "a": {"min": "1e-3", "max": "1"},
        "b": {"values": [1, 2], "probabilities": ["0", "1"]},
    }
    trials = space(method="random", run_cap="3", parameters=quoted).trials()
    assert trials == space(method="random", run_cap=3, parameters=plain).trials()


def test_random_draws_follow_their_distributions_and_a_longer_sweep_keeps_them():
    parameters = {
        "log": {"distribution": "log_uniform_values", "min": 1e-4, "max": 1.0},
        "stepped": {"distribution": "q_uniform", "min": 8, "max": 32, "q": 8},
        "weighted": {"values": ["a", "b"], "probabilities": [0, 1]},
    }
    trials = space(method="random", run_cap=400, parameters=parameters).trials()
    assert 160 < sum(trial["log"] < 1e-2 for trial in trials) < 240
    assert {trial["stepped"] for trial in trials} == {8, 16, 24, 32}
    assert {trial["weighted"] for trial in trials} == {"b"}
    assert space(method="random", parameters=parameters).trials() == trials[:10]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"method": "bays"}, "line 1: method bays must be grid, random or bayes"),
        (
            {"early_terminate": {"type": "envelope"}},
            "line 6: early_terminate needs type: hyperband",
        ),
        ({"early_terminate": {"type": "hyperband"}}, "needs a number above 0 as min_iter"),
        ({"early_terminate": {"type": "hyperband", "max_iter": 2, "s": 1}}, "never judges"),
        ({"method": None}, "needs the key method"),
        ({"paramters": {}}, "Did you mean parameters"),
        ({"parameters": {"a": [1, 2]}}, "a needs value"),
        ({"parameters": {"a": {"min": 2, "max": 1}}}, "line 3: a: min is above max"),
        ({"parameters": {"a": {"min": 0.1}}}, "needs the key 'max'"),
        ({"parameters": {"a": {"distribution": "unifrom"}}}, "Did you mean uniform"),
        ({"method": "grid", "parameters": {"a": {"min": 0, "max": 10**9}}}, "more than 10,000"),
        ({"command": ["rm", "${args}"]}, "command must"),
    ],
)
def test_bad_file_is_explained(change, expected):
    with pytest.raises(Refusal, match=expected):
        space(**{"method": "random", "parameters": {"a": {"value": 1}}} | change).trials()


@pytest.mark.parametrize(
    ("given", "rungs"),
    [
        ({"min_iter": 3}, [3, 9, 27]),
        ({"min_iter": "1", "eta": 2, "strict": True}, [1, 2, 4]),
        ({"max_iter": 27, "s": 2, "eta": 3}, [3, 9]),
        ({"max_iter": 5, "s": 9, "eta": 2}, [1, 2]),
    ],
)
def test_rungs_lie_where_wandb_puts_its_bands(given, rungs):
    halving = {"type": "hyperband"} | given
    found = space(method="grid", parameters={"a": {"value": 1}}, early_terminate=halving)
    assert found.hyperband.rungs[:3] == rungs


def test_halving_keeps_the_best_third_by_each_trials_best_value():
    halving = Halving(Hyperband([2], 3), Goal("acc", "max"))
    assert halving.keeps(1, [0.1])  # it has reached no rung
    histories = [[0.5, 0.5], [0.4, 0.4], [0.7, 0.1], [0.6, 0.6], [0.1, 0.1], [0.65, math.nan]]
    verdicts = [halving.keeps(number, it) for number, it in enumerate(histories, 1)]
    assert verdicts == [True, False, True, False, False, True]
    assert halving.keeps(1, [0.5, 0.5, 0.5])  # a verdict stands
    assert not halving.keeps(7, [math.nan, math.nan])


def searched(parameters, goal, score, count):
    search, earlier = BayesianSearch(space(method="bayes", parameters=parameters), goal), []
    while len(earlier) < count and (point := search.next_point(earlier)):
        value = score(search.settings(point))
        earlier.append(Evidence(point, "failed" if value is None else "finished", value, 0))
    return [search.settings(it.point) for it in earlier]


@pytest.mark.parametrize(("direction", "sign"), [("min", 1), ("max", -1)])
def test_bayes_closes_in_on_the_best_value_and_avoids_failures(direction, sign):
    parameters = {"lr": {"distribution": "log_uniform_values", "min": 1e-8, "max": 100.0}}

    def score(settings):
        return None if settings["lr"] > 0.1 else sign * abs(math.log10(settings["lr"]) + 3)

    late = [it["lr"] for it in searched(parameters, Goal("m", direction), score, 40)[20:]]
    assert sum(1e-4 < lr < 1e-2 for lr in late) >= 8  # of 20, where random draws give 4
    assert sum(lr > 0.1 for lr in late) <= 3  # and here 6


def test_bayes_tries_nothing_twice_and_ends_when_all_is_tried():
    parameters = {
        "a": {"values": [[1], [2], "never"], "probabilities": [1, 1, 0]},
        "b": {"min": 1, "max": 4},
    }
    tried = searched(parameters, Goal("m", "min"), lambda it: it["b"], 20)
    assert sorted((it["a"], it["b"]) for it in tried) == [
        ([a], b) for a in (1, 2) for b in (1, 2, 3, 4)
    ]
