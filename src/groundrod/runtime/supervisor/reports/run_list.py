"""`runs`: the runs from best to worst, each with the settings in which it differs."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from ...common.config.settings import Direction
from ...common.errors import Refusal, suggest
from ...common.project import short_path
from ...common.storage.run_folder import RunFolder
from .goals import Goal
from .run_view import RunView, Score, as_words, differing_keys, shared_goal, shown_settings
from .table import table, wrapped_table
from .versions import by_version, listed

_MODULE, _DATA = "model._target_", "data._target_"


@dataclass
class Entry:
    name: str
    status: str
    score: Score | None = None
    module: str = ""  # only if the runs of its task have several
    settings: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    version: int = 1  # of the code and data, among the runs of its ranking
    differs_in: Sequence[str] = ()  # from the versions before it
    folder: Path | None = None
    task: str = ""  # what makes its data
    job: str | None = None  # SLURM's, while it is queued or running


Rankings = dict[Goal | None, list[Entry]]


def rank_runs(metric: str | None = None, direction: Direction | None = None) -> Rankings:
    """Rank all runs by `metric`, or without one, each among those that have the same monitor."""
    runs, unreadable = [], []
    for folder in RunFolder.all():
        try:
            runs.append(RunView(folder))
        except Refusal as refusal:
            unreadable.append(Entry(short_path(folder.path), "unreadable", problem=refusal.problem))
    asked = _asked_goal(metric, direction, runs) if metric and runs else None
    rankings: Rankings = defaultdict(list)
    listing = dict(zip(runs, _entries(runs), strict=True))
    for run, entry in listing.items():
        goal, entry.folder = asked or run.goal, run.folder.path
        try:
            entry.score = run.score(goal) if goal else None
        except Refusal as refusal:
            entry.problem = refusal.problem
        rankings[goal].append(entry)
    for goal, entries in rankings.items():
        newest_first = [run for run in reversed(runs) if (asked or run.goal) == goal]
        for number, version in enumerate(by_version(newest_first), 1):
            for run in version.runs:
                listing[run].version, listing[run].differs_in = number, version.causes
        if goal:
            _sort(entries, goal)
    if unreadable:
        rankings[next(reversed(rankings), None)] += unreadable
    return rankings


def note_job(rankings: Rankings, folder: Path, job: str, state: str, reason: str) -> None:
    """A job's run may have no folder yet."""
    entry = next((it for each in rankings.values() for it in each if it.folder == folder), None)
    if entry is None:
        rankings[None].append(entry := Entry(short_path(folder), state))
    entry.status, entry.job = state, job
    entry.problem = f"SLURM's reason: {reason}" if reason else entry.problem


def _sort(entries: list[Entry], goal: Goal) -> None:
    entries.sort(key=lambda it: (it.version, goal.order(it.score.value if it.score else None)))


def _asked_goal(metric: str, direction: Direction | None, runs: list[RunView]) -> Goal:
    known = {name for run in runs for name in (*run.summary.metrics, *run.directions)}
    if not {metric, f"{metric}_epoch"} & known:
        raise Refusal(f"no run has logged {metric}. {suggest(metric, known)}")
    return Goal(metric, direction or shared_goal(metric, runs).direction or "min")


def _entries(runs: list[RunView]) -> list[Entry]:
    """Compare each run with those of its module. Between modules nearly everything differs."""
    peers, modules = defaultdict(list), defaultdict(set)
    for run in runs:
        peers[_module(run), _task(run)].append(run)
        modules[_task(run)].add(_module(run))
    keys = {module: differing_keys(its_runs) for module, its_runs in peers.items()}
    entries = []
    for run in runs:
        module = _module(run)
        short = _short(run, module) if len(modules[_task(run)]) > 1 else ""
        entry = Entry(
            run.name, run.status, None, short, shown_settings(run, keys[module, _task(run)])
        )
        entries.append(replace(entry, task=_task(run)))
    return entries


def _short(run: RunView, module: str) -> str:
    return module if run.summary.script else ".".join(module.split(".")[-2:])


def _task(run: RunView) -> str:
    return str(run.settings.get(_DATA) or _module(run))


def _module(run: RunView) -> str:
    return str(run.settings.get("script") or run.settings.get(_MODULE))


def describe(rankings: Rankings) -> str:
    blocks = []
    has_tasks = len({it.task for each in rankings.values() for it in each} - {""}) > 1
    for goal, ranking in rankings.items():
        for _, version in groupby(ranking, key=lambda it: it.version):
            entries, tasks = [*version], dict[str, list[Entry]]()
            for it in entries:  # one of no known task joins the last table
                tasks.setdefault(it.task or next(reversed(tasks), ""), []).append(it)
            causes = entries[0].differs_in
            lines = [table([[f"Ranked apart, as they differ in {listed(causes)}:"]])] * bool(causes)
            for task, own in tasks.items():
                lines += [table([[f"== {task} =="]])] if has_tasks and task else []
                lines.append(_table(goal, own))
            blocks.append("\n".join(lines))
    return "\n\n".join(blocks) or "There is no run in runs/."


def _table(goal: Goal | None, entries: list[Entry]) -> str:
    rows = [["run", "status", f"{goal}, best first" if goal else "metric", "settings"]]
    for it in entries:
        value = f"{goal.metric}={it.score.value:.5g}" if goal and it.score else ""
        status = f"{it.status} (job {it.job})" if it.job else it.status
        rows.append([it.name, status, value, it.problem or _differences(it)])
    return wrapped_table(rows, but={it.problem for it in entries})


def _differences(entry: Entry) -> str:
    return f"{entry.module} {as_words(entry.settings)}".strip()


def to_json(rankings: Rankings) -> str:
    objects = [
        {
            "name": it.name,
            "status": it.status,
            "metric": goal.metric if goal and it.status != "unreadable" else None,
            "value": it.score.value if it.score else None,
            "step": it.score.step if it.score else None,
            "mode": goal.direction if goal else None,
            # As text where JSON has no such number, as for a limit of .inf.
            "settings": json.loads(json.dumps(it.settings), parse_constant=str),
            "problem": it.problem,
            "version": it.version,
            "task": it.task or None,
            **({"job": it.job} if it.job else {}),
        }
        for goal, entries in rankings.items()
        for it in entries
    ]
    return json.dumps(objects, indent=2)
