"""`compare`: how runs differ, how they did, and a page with their curves."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..storage.metrics_file import MetricsFile, logged_name
from .chart import Chart, Line
from .curves import Series
from .goals import Goal
from .pages import write_page
from .run_view import RunView, Score, as_words, differing_keys, shared_goal, shown_settings
from .spread import Spread, alike, describe_lead, is_a_seed, mean_and_band
from .table import Rows, narrow_tables, number, table

_MOST_POINTS = 128  # of a line
_MOST_KEYS_IN_A_NAME = 3


class Comparison:
    """The runs are ranked by their commonest monitor, and so are their groups."""

    def __init__(
        self,
        runs: Sequence[RunView],
        groups: Mapping[str, list[RunView]] | None = None,
        averaged: Sequence[str] = (),
    ) -> None:
        """`groups` has the runs that differ only in the `averaged` keys, by the settings that they
        share. By default, the seeds are averaged.
        """
        self._series = {run: _read_series(run) for run in runs}
        self._keys = differing_keys(runs)
        self._averaged = averaged or [key for key in self._keys if is_a_seed(key)]
        self._main = main = _commonest_goal(runs)
        names = dict.fromkeys(name for run in runs for name in self._series[run])
        monitored = main and logged_name(main.metric, names)
        self._goals = [main] if main else []
        self._goals += [shared_goal(name, runs) for name in names if name != monitored]
        self._runs, self._groups = list(runs), [*groups.values()] if groups else alike(runs)
        self._given_names = {group[0]: name for name, group in (groups or {}).items()}
        if main:
            self._runs.sort(key=lambda run: self._rank(main, [run]))
            self._groups.sort(key=lambda group: self._rank(main, group))
        self._have_one_parent = len({run.folder.path.parent for run in runs}) == 1

    @staticmethod
    def _ends_on_last(run: RunView) -> bool:
        return not (run.goal and run.goal.direction)

    def _score(self, run: RunView, goal: Goal) -> Score | None:
        if goal == self._main and self._ends_on_last(run):
            return run.recorded_score(Goal(goal.metric, None))
        if (recorded := run.recorded_score(goal)) or goal.direction is None:
            return recorded
        name = logged_name(goal.metric, self._series[run])
        point = self._series[run][name].best(goal.direction) if name else None
        return Score(point[1], int(point[0])) if point else None

    def _spread(self, group: Sequence[RunView], goal: Goal) -> Spread | None:
        values = [score.value for run in group if (score := self._score(run, goal))]
        return Spread(values) if values else None

    def _rank(self, goal: Goal, group: Sequence[RunView]) -> tuple[bool, float]:
        spread = self._spread(group, goal)
        return goal.order(spread.mean if spread else None)

    def _label(self, goal: Goal) -> str:
        """Say how a metric is read, unless it has only one value, as a test's has."""
        logged = [
            it[name] for it in self._series.values() if (name := logged_name(goal.metric, it))
        ]
        return goal.metric if logged and all(len(it.means()) < 2 for it in logged) else str(goal)

    def _short_name(self, run: RunView) -> str:
        return run.folder.path.name if self._have_one_parent else run.name

    def _group_name(self, group: Sequence[RunView]) -> str:
        if (given := self._given_names.get(group[0])) is not None:
            return given or "all runs"
        keys = [key for key in self._keys if len(group) == 1 or key not in self._averaged]
        words = (
            as_words(shown_settings(group[0], keys)) if len(keys) <= _MOST_KEYS_IN_A_NAME else ""
        )
        if len(group) == 1:
            return (
                f"{words} ({self._short_name(group[0])})" if words else self._short_name(group[0])
            )
        return words or (f"runs like {self._short_name(group[0])}" if keys else "all runs")

    def _setting_rows(self) -> Rows:
        commits = {run: run.summary.git.commit[:8] for run in self._runs if run.summary.git}
        rows = [["run", "status", "settings that differ"]]
        for run in self._runs:
            own = shown_settings(run, self._keys)
            own |= {"commit": commits.get(run)} if len(set(commits.values())) > 1 else {}
            rows.append([run.name, run.status, as_words(own)])
        return rows

    def _metric_rows(self) -> Rows:
        rows = [["run", *map(self._label, self._goals)]]
        for run in self._runs:
            scores = [self._score(run, goal) for goal in self._goals]
            rows.append([self._short_name(run), *(number(it.value) if it else "" for it in scores)])
        return rows

    def _spread_tables(self) -> Iterator[tuple[str, Rows]]:
        for group in (group for group in self._groups if len(group) > 1 or self._given_names):
            rows = [["metric", "mean", "std", "min", "max", "count"]]
            spreads = {goal: self._spread(group, goal) for goal in self._goals}
            rows += [[self._label(goal), *it.cells()] for goal, it in spreads.items() if it]
            yield f"{self._group_name(group)}, over {', '.join(self._averaged)}", rows

    def _verdict(self) -> str:
        if (goal := self._main) is None:
            return ""
        lines = [f"Ranked by the {goal}, best first."]
        if goal.direction and any(map(self._ends_on_last, self._runs)):
            lines.append("A run with no monitor counts with its last value, which it has kept.")
        finished = [group for group in self._groups if group[0].status == "finished"]
        spreads = [(self._group_name(group), self._spread(group, goal)) for group in finished]
        if len(scored := [(name, spread) for name, spread in spreads if spread]) > 1:
            among = "Of the finished runs, " if len(finished) < len(self._groups) else ""
            lines.append(among + describe_lead(goal, *scored[:2]))
        return "\n".join(lines)

    def describe(self) -> str:
        parts = [table(self._setting_rows()), *narrow_tables(self._metric_rows())]
        parts += [f"{table([[title]])}\n{table(rows)}" for title, rows in self._spread_tables()]
        parts.append(table([[line] for line in self._verdict().split("\n")]))
        return "\n\n".join(filter(None, parts))

    def write(self, path: Path, title: str) -> None:
        sizes = [f" (mean of {len(it)})" if len(it) > 1 else "" for it in self._groups]
        legend = [(i, self._group_name(it) + sizes[i]) for i, it in enumerate(self._groups)]
        charts = []
        for goal in self._goals:
            lines = [self._line(goal, style, name) for style, name in legend]
            if any(len(line.points) > 1 for line in lines):
                charts.append(Chart.of_lines(goal.metric, [it for it in lines if it.points]))
        write_page(
            path,
            "comparison",
            title=title,
            verdict=self._verdict(),
            legend=legend,
            charts=charts,
            tables=[("Runs", self._setting_rows()), ("Metrics", self._metric_rows())],
            spreads=list(self._spread_tables()),
        )

    def _line(self, goal: Goal, style: int, name: str) -> Line:
        group = self._groups[style]
        logged = [(run, logged_name(goal.metric, self._series[run])) for run in group]
        curves = [means for run, it in logged if it and (means := self._series[run][it].means())]
        if len(curves) > 1:
            mean, band = mean_and_band(curves)
            best = min(mean, key=lambda it: goal.order(it[1])) if goal.direction else None
            return Line(name, mean, style, best, band)
        score = self._score(group[0], goal)
        marked = (score.step, score.value) if score and score.step is not None else None
        return Line(name, curves[0] if curves else [], style, marked)


def _commonest_goal(runs: Sequence[RunView]) -> Goal | None:
    counts = Counter(run.goal for run in runs if run.goal)
    return min(counts, key=lambda it: (not it.direction, -counts[it], str(it)), default=None)


def _read_series(run: RunView) -> dict[str, Series]:
    series: dict[str, Series] = defaultdict(lambda: Series(_MOST_POINTS))
    file = MetricsFile(run.folder.metrics)
    for columns in file.pieces(file.names()):
        for name, (steps, values) in columns.items():
            series[name].extend(steps, values)
    return dict(series)
