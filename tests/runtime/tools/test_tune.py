"""`tune`: its judgement, its search with made-up trials, its file, and one real run."""

import itertools
import json
import math
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from groundrod.runtime import Refusal
from groundrod.runtime.common.storage.stored_run import new_config
from groundrod.runtime.tools.tune import advice, judging
from groundrod.runtime.tools.tune.probe import Measurement, Shares, Traits
from groundrod.runtime.tools.tune.search import Search
from groundrod.runtime.tools.tune.trials import Failure
from groundrod.runtime.tools.tune.tuned_file import TunedFile

import tunable
from warm import command, linux


@pytest.mark.parametrize(("gain", "least", "most"), [(1, 0, 50), (1.3, 950, 1000), (0.7, 0, 0)])
def test_gain_is_reported_only_beyond_the_noise(gain, least, most):
    noise = random.Random(0).lognormvariate
    races = [
        judging.race(lambda: noise(0, 0.05), lambda: noise(0, 0.05) / gain) for _ in range(1000)
    ]
    assert least <= sum(race.is_real for race in races) <= most


def test_machine_that_speeds_up_is_no_gain():
    clock = (0.9**n for n in itertools.count())
    assert not judging.race(lambda: next(clock), lambda: next(clock)).is_real


def test_losses_may_differ_by_rounding_or_as_other_random_numbers_make_them():
    losses = [2.0, 1.0]
    assert judging.distance(losses, [2.0001, 1.0]) < judging.tolerance(losses, losses, None)
    assert judging.distance(losses, [2.1, 1.0]) > judging.tolerance(losses, losses, None)
    assert judging.distance(losses, [2.1, 1.0]) < judging.tolerance(losses, [1.9, 1.0], None)
    assert judging.distance(losses, [math.nan]) == judging.distance(losses, []) == math.inf


class MadeUp:
    """Each setting changes a step's time by its factor, changes the loss, or crashes."""

    def __init__(self, effects, fetching=0.0, fixed_workers=None, strategy="single"):
        self.effects, self.fetching, self.plan = (
            effects,
            fetching,
            SimpleNamespace(strategy=strategy),
        )
        self.traits, self.tried = Traits(1, 0, fixed_workers, True, True), set()

    def measure(self, settings, probe, alone=False):
        self.tried |= set(settings)
        effects = [self.effects.get(f"{key}={value}", 1) for key, value in settings.items()]
        if "crash" in effects:
            raise Failure("it crashed")
        seconds = math.prod(0.1 if it == "loss" else it for it in effects)
        loss = 2.0 if "loss" in effects else 1.0
        if self.plan.strategy == "hogwild" and not alone:
            loss += random.random()
        return Measurement(seconds, self.fetching, 0, [loss], self.traits)

    def search(self, *words):
        self.said = []
        search = Search(self, new_config([tunable.config(), *words]), self.said.append)
        self.gain = search.run(cpus=2)
        return search.kept


@pytest.mark.parametrize("strategy", ["single", "hogwild"])
def test_search_keeps_what_is_faster_and_drops_what_fails_or_changes_the_loss(strategy):
    effects = {"run.channels_last=True": "loss", "run.compile=True": "crash"}
    effects |= {"run.fused_optimizer=True": 0.5, "run.threads=2": 0.8}
    trials = MadeUp(effects, strategy=strategy)
    assert trials.search() == {"run.fused_optimizer": True, "run.threads": 2}
    assert trials.gain == pytest.approx(2.5)
    assert "dropped: the loss differs" in trials.said[0]
    assert "dropped: it crashed" in trials.said[-1]
    assert "run.workers" not in trials.tried


def test_the_wait_that_is_told_is_that_for_a_cold_compiler():
    class Caching(MadeUp):
        def measure(self, settings, probe, alone=False):
            is_cold = "run.compile" in settings.keys() - self.tried
            return replace(super().measure(settings, probe), start_up=40 * is_cold)

    trials = Caching({"run.compile=True": 0.5})
    assert trials.search() == {"run.compile": True}
    assert "the first step takes 40 s longer" in trials.said[-1]


@pytest.mark.parametrize(
    ("shares", "tried"),
    [
        (Shares(0.01, 0.9), set()),
        (Shares(0.2, 0.75), {"run.fused_optimizer"}),
        (Shares(0.01, 0.3), {"run.compile"}),
    ],
)
def test_a_setting_that_can_gain_little_is_not_waited_for(shares, tried):
    class Profiled(MadeUp):
        def measure(self, settings, probe, alone=False):
            return replace(super().measure(settings, probe), shares=shares)

    (trials := Profiled({})).search()
    assert trials.tried == {"run.channels_last", "run.threads", *tried}
    assert sum("is not tried" in it for it in trials.said) == 2 - len(tried)


def test_workers_are_doubled_while_that_helps():
    trials = MadeUp({"run.workers=2": 0.5, "run.workers=4": 0.3}, fetching=0.9)
    assert trials.search() == {"run.workers": 4}
    assert "waits on data" in advice.diagnosis(trials.measure({}, None))


def test_fixed_workers_and_keys_on_the_command_line_are_not_tried():
    trials = MadeUp({}, fetching=0.9, fixed_workers="it is a stream")
    assert trials.search("run.compile=false") == {}
    assert not trials.tried & {"run.workers", "run.compile"}
    assert "it is a stream" in trials.said[0]


def write(*words, path=None):
    TunedFile(path, words, new_config(words)).write({"run.workers": 2})


@pytest.mark.parametrize("path", [None, Path("other folder/fast.yaml")])
@pytest.mark.parametrize(
    "word", ["model.rows=8", "model.fault=010", "model.fault='a: #b'", "model.fault=None"]
)
def test_file_means_the_config_with_its_overrides_and_the_kept_settings(word, path):
    write(tunable.config(), word, path=path)
    tuned = new_config([str(path or "task_tuned.yaml")])
    assert tuned.to_dict() == new_config(["task.yaml", word, "run.workers=2"]).to_dict()


def test_secret_is_not_written():
    write(tunable.config(), "model.api_key=hunter2hunter2")
    assert "hunter2" not in Path("task_tuned.yaml").read_text()


def test_only_a_file_that_tune_wrote_is_replaced():
    write(tunable.config())
    write("task.yaml")
    Path("mine.yaml").write_text("run: {seed: 1}\n")
    with pytest.raises(Refusal, match="tune did not write it"):
        write("task.yaml", path=Path("mine.yaml"))
    with pytest.raises(Refusal, match="part of the config"):
        write("task_tuned.yaml", path=Path("task_tuned.yaml"))
    tuned = Path("task_tuned.yaml")
    tuned.write_bytes(tuned.read_bytes().replace(b"\n", b"\r\n"))  # as git does on Windows
    write("task.yaml")
    tuned.write_text(tuned.read_text() + "vars: {mine: 1}\n")
    with pytest.raises(Refusal, match="tune did not write it as it is now"):
        write("task.yaml")


@linux
def test_real_trials_drop_a_layout_that_changes_the_result_and_leave_no_run():
    fixed = ["run.compile=false", "run.fused_optimizer=false", "run.threads=1", "run.workers=0"]
    output = command("tune", tunable.config(), "model.fault=result", *fixed).output
    assert "run.channels_last=true       dropped: the loss differs" in output
    assert "the task waits on" in output
    assert not Path("runs").exists()
    command("train", "task_tuned.yaml", "run.dir=run")
    assert not json.loads(Path("run/seen.json").read_text())["channels_last"]
