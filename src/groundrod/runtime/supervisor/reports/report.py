"""report.html: the page of one run."""

from collections.abc import Mapping
from typing import Any

import yaml

from ...common.planning.plan import Plan
from ...common.protocol.messages import Review
from ...common.storage.media import Entry
from ...common.storage.metrics_file import logged_name
from ...common.storage.run_folder import RunFolder
from ...common.storage.summary import Summary
from .axes import Axis
from .chart import Chart, Dot, Line
from .curves import Point, Series
from .goals import declared_directions, goal_of
from .pages import render, write_own_page


def write_report(
    folder: RunFolder,
    summary: Summary,
    settings: dict[str, Any],
    metrics: Mapping[str, Series],
    review: Review | None,
    repeat: str = "",
    media: Mapping[str, list[Entry]] | None = None,
) -> None:
    """`repeat` is the command that repeats the run."""
    series = {name: it for name, it in metrics.items() if name not in ("step", "epoch")}
    goals = {name: goal_of(name, declared_directions(settings)) for name in series}
    best: dict[str, Point | None] = {
        name: series[name].best(it.direction) if it.direction else None
        for name, it in goals.items()
    }
    if summary.best and (monitored := logged_name(summary.best.metric, series)):
        goals[monitored] = goal_of(summary.best.metric, declared_directions(settings))
        best[monitored] = summary.best.step, summary.best.value
        series = {monitored: series[monitored]} | series
    lines = [Line(name, it.extremes(), best=best[name]) for name, it in series.items()]
    page = render(
        "report",
        title=folder.path.name,
        summary=summary,
        max_steps=max((settings.get("trainer") or {}).get("max_steps") or 0, 0),
        metrics=[(goals[name], name, best[name], it.last) for name, it in series.items()],
        charts=[Chart.of_lines(line.name, [line]) for line in lines if len(line.points) > 1],
        pictures=sorted([*folder.path.glob("*.gif"), *folder.path.glob("*.png")]),
        review=review,
        media=media or {},
        finder_chart=_finder_chart,
        plan=Plan.from_json(folder.plan.read_bytes()),
        config=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True),
        repeat=repeat,
        origin_files=[path.name for path in (folder.packages, folder.patch) if path.exists()],
    )
    write_own_page(folder.report, page)


def _finder_chart(entry: Entry) -> Chart:
    x = Axis.over((rate for rate, _ in entry.curve), log=True)
    y = Axis.over(loss for _, loss in entry.curve)
    dots = [
        Dot(*it, f"suggested: {it[0]:.3g}", "best")
        for it in entry.curve
        if it[0] == entry.suggested
    ]
    return Chart("loss", "learning rate", x, y, [Line("loss", entry.curve)], dots)
