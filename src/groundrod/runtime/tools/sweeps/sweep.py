"""`sweep`: choose trials from a W&B sweep file, run them, and rank them."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.config.script_words import with_settings
from ...common.config.secrets import Secrets
from ...common.config.sections import SECTIONS
from ...common.errors import Refusal, suggest
from ...common.project import command_line, short_path
from ...common.storage.metrics_file import MetricsFile
from ...supervisor.reports.goals import Goal, goal_of
from ...supervisor.reports.run_view import RunView
from ...supervisor.reports.sweep_results import SweepResults, TrialResult
from ...supervisor.reports.table import table
from .changes import Changes
from .halving import Rules, history
from .ledger import Entry, Ledger, Point
from .local_pool import LocalPool
from .pool import SPOILS_ALL, Pool
from .search_space import SearchSpace
from .trial import DONE, Trial, folder_of, preview

if TYPE_CHECKING:
    from .bayes import BayesianSearch, Evidence

_GET_OPTUNA = "make sweep, which installs it, or pip install optuna"


class Sweep:
    def __init__(
        self, path: Path, count: int | None, jobs: int | None, pool: type[Pool] = LocalPool
    ) -> None:
        self._space = space = SearchSpace(path)
        os.environ.update(space.environment)
        self._folder = space.folder(space.digest)
        # A folder of this name numbers its trials by a grid that includes each max.
        chosen = space.trials(count, closed=self._folder.exists())
        if space.has_an_open_range and not self._folder.exists():
            self._folder = self._folder.with_name(f"{self._folder.name}q")
        self._pool = pool(self._folder, jobs, bool(space.command.script))
        self._chosen: dict[int, dict[str, Any]] = {}  # with their secrets
        self._trials = [self._trial(*pair) for pair in enumerate(chosen, 1)]
        self._count, self._sample = len(self._trials), self._trials[0].config
        self._points: dict[int, Point] = {}
        self._outcomes: dict[Trial, str] = {}
        self._warned = False
        self._values: dict[int, float | None] = {}  # of the trials that are done
        self._monitor = next(
            (
                Goal(run.monitor, run.mode)
                for it in self._trials
                if it.config and (run := it.config.run).monitor
            ),
            None,
        )
        self._goal = space.goal or self._monitor or Goal("None", None)
        if space.method == "bayes":
            if not self._goal.direction:
                raise space.refusal("method", "bayes needs a metric", "metric: {name: val/loss}")
            if not find_spec("optuna"):
                raise space.refusal("method", "bayes needs Optuna", _GET_OPTUNA)

    def _trial(self, number: int, settings: dict[str, Any]) -> Trial:
        space, config = self._space, None
        words = [*space.arguments, *space.wandb, f"wandb.group={self._folder.name}"]
        words += space.command.words(settings, space.paths, self._folder)
        places, self._chosen[number] = space.places(settings), settings
        try:
            config = preview(words, places)
        except SPOILS_ALL as refusal:
            ours = filter(space.command.is_ours, settings)
            if bare := next((it for it in ours if it.split(".")[0] not in SECTIONS), None):
                fix = f"a key of the config as each parameter's name, such as model.{bare}"
                raise type(refusal)(refusal.problem, fix) from None
            raise
        except Refusal:
            if space.command.script and not any(map(space.command.is_ours, settings)):
                raise  # no choice of values can mend it
        folder = folder_of(self._folder, number)
        return Trial(number, folder, Secrets().without(settings), words, places, config)

    def run(self) -> int:
        with self._pool.opened("sweep"):
            self._ledger = Ledger(self._folder)
            search = self._search()
            to_run = self._count - sum(it.status in DONE for it in self._trials[: self._count])
            share = f"{to_run} of {self._count}"
            self._pool.say(f"sweep: {short_path(self._folder)}, {share} trials to run")
            changes = Changes(self._folder, self._ledger, self._trials)
            for note in (*changes.since_the_last_start(goes_on=bool(to_run)), *self._notes()):
                self._pool.say(table([[f"note: {note}"]]))
            self._pool.run(self._to_start(search), to_run, changes, self._sample, self._rules())
            self._report()
            self._check_for_an_effect(at_the_end=not self._pool.interrupted)
        return self._pool.interrupted or int(not any(it.status in DONE for it in self._trials))

    def _notes(self) -> Iterator[str]:
        yield from self._space.without_effect()
        goal, monitor = self._goal, self._monitor
        if monitor and monitor.metric == goal.metric and monitor != goal:
            yield f"metric.goal seeks the {goal}, but run.mode keeps the {monitor.reading}."
        elif goal != monitor and goal_of(goal.metric, {}).direction not in (None, goal.direction):
            yield f"the sweep seeks the {goal}. If that is not meant, set metric.goal."
        if self._space.hyperband and not goal.direction:
            yield "early_terminate needs a metric, so no trial is stopped."

    def _search(self) -> "BayesianSearch | None":
        """Set up a Bayesian search, with the trials that it has chosen so far."""
        if self._space.method != "bayes":
            return None
        from .bayes import BayesianSearch

        self._ledger.require_whole()
        search = BayesianSearch(self._space, self._goal)
        self._points = {number: it.point for number, it in sorted(self._ledger.entries.items())}
        self._trials = [self._trial(n, search.settings(it)) for n, it in self._points.items()]
        return search

    def _to_start(self, search: "BayesianSearch | None") -> Iterator[Trial]:
        for trial in [it for it in self._trials[: self._count] if it.status not in DONE]:
            yield self._noted(trial)
        while search and (number := len(self._trials) + 1) <= self._count:
            if (problem := self._missing_metric()) and self._space.goal:
                raise Refusal(f"{self._space.place('metric.name')}: {problem}")
            if (point := search.next_point([*map(self._evidence, self._trials)])) is None:
                self._pool.say("note: the search finds no settings that it has not tried.")
                return
            self._points[number] = point
            self._trials.append(self._trial(number, search.settings(point)))
            yield self._noted(self._trials[-1])

    def _check_for_an_effect(self, at_the_end: bool) -> None:
        """A script may ignore its words and `wandb.config`, and nothing else would show that."""
        if not (keys := self._without_an_effect()):
            return
        problem = (
            f"all trials have logged the very same values, whatever their {', '.join(keys)}. "
            "So the script seems not to read its parameters."
        )
        if at_the_end and not self._space.command.has_a_macro:
            fix = "${args} in the command, or reading them from wandb.config after wandb.init()"
            raise Refusal(f"{self._space.place('command')}: {problem}", fix)
        if at_the_end or not self._warned:
            self._warned = True
            self._pool.say(table([[f"warning: {problem}"]]))

    def _without_an_effect(self) -> list[str]:
        """Name the script's parameters that vary, once each has, if none has changed a result."""

        def varies(key: str, trials: Iterable[Trial]) -> bool:
            return len({repr(self._chosen[it.number][key]) for it in trials}) > 1

        keys = [key for key in self._space.scripts_parameters if varies(key, self._trials)]
        alike: dict[str, list[Trial]] = defaultdict(list)  # by the run's own settings
        for trial in (it for it in self._trials if keys and it.status == "finished"):
            if trial not in self._outcomes:
                summary = trial.folder.read_summary()
                logged = {k: it for k, it in summary.metrics.items() if not k.startswith("perf/")}
                self._outcomes[trial] = repr([summary.global_step, logged])
            ours = [it for key, it in trial.settings.items() if self._space.command.is_ours(key)]
            alike[repr(ours)].append(trial)
        if any(len({*map(self._outcomes.get, trials)}) > 1 for trials in alike.values()):
            return []
        return keys if all(any(varies(key, it) for it in alike.values()) for key in keys) else []

    def _noted(self, trial: Trial) -> Trial:
        self._check_for_an_effect(at_the_end=False)
        self._space.command.write_files(self._chosen[trial.number], self._space.paths, self._folder)
        point = self._points.get(trial.number, {})
        self._ledger.note(trial.number, Entry(fingerprint=trial.fingerprint, point=point))
        return trial

    def _evidence(self, trial: Trial) -> "Evidence":
        from .bayes import Evidence

        logged = len(self._history(trial)) if trial.status == "stopped_early" else 0
        value = self._value(trial)
        if trial.status == "failed" and self._space.impute != "worst":
            values = [*filter(math.isfinite, self._history(trial))]
            counted = values[-1:] if self._space.impute == "latest" else values
            value = min(counted, key=self._goal.order, default=None)
        return Evidence(self._points[trial.number], trial.status, value, logged)

    def _rules(self) -> Rules | None:
        hyperband = self._goal.direction and self._space.hyperband
        return Rules(hyperband, self._goal, self._folder) if hyperband else None

    def _history(self, trial: Trial) -> list[float]:
        return history(trial.folder.path, self._goal.metric)

    def _value(self, trial: Trial) -> float | None:
        if trial.status in DONE and trial.number not in self._values:
            with suppress(Refusal):
                score = RunView(trial.folder).score(self._goal)
                self._values[trial.number] = score.value if score else None
        return self._values.get(trial.number)

    def _scripts_goal(self) -> Goal | None:
        """Return what the script's own checkpoints watch, which only a run of it shows."""
        for trial in (it for it in self._trials if it.status in DONE):
            with suppress(Refusal):
                goal = RunView(trial.folder).goal
                return goal if goal and goal.direction else None
        return None

    def _report(self) -> None:
        if self._space.command.script and not self._goal.direction:
            self._goal = self._scripts_goal() or self._goal
        rows = {
            it.name: TrialResult(it.name, it.status, self._value(it), it.settings)
            for it in self._trials
        }
        results = SweepResults([*rows.values()], self._goal, [*self._space.parameters])
        winner = next((it for it in self._trials if rows[it.name] is results.winner), None)
        command = self._rerun_command(winner) if winner else ""
        spread = {key: str(it.get("distribution")) for key, it in self._space.parameters.items()}
        log_keys = [key for key, kind in spread.items() if "log" in kind]
        sheet = results.write_csv(self._folder / "results.csv")
        page = results.write_page(self._folder / "report.html", command, log_keys)
        self._pool.say(results.describe())
        if sheet.name != "results.csv":
            self._pool.say(f"note: results.csv is yours, so this table is in {short_path(sheet)}.")
        if winner:
            self._pool.say(f"Ranked by each trial's {self._goal}, best first.")
            self._pool.say(f"page: {short_path(page)}\nto rerun the winner: {command}")
        elif problem := self._missing_metric():
            self._pool.say(f"note: {problem} Set metric.name, and run this again.")

    def _missing_metric(self) -> str | None:
        finished = [it for it in self._trials if it.status == "finished"]
        if not finished or any(self._value(it) is not None or self._history(it) for it in finished):
            return None
        names = MetricsFile(finished[0].folder.metrics).names()
        metric = self._goal.metric if self._goal.direction else "a metric to rank by"
        return f"no trial logged {metric}. {suggest(metric, names)}"

    def _rerun_command(self, winner: Trial) -> str:
        secrets = winner.config.secrets if winner.config else Secrets()
        words = [word for word in winner.words if word != f"wandb.group={self._folder.name}"]
        if winner.config and winner.config.run.remote:  # which holds the trials
            words = with_settings(words, "run.remote=null")
        return command_line("train", *secrets.in_arguments(words))
