import math
from collections import defaultdict
from pathlib import Path

import pytest

from groundrod.runtime.common.storage.metrics_file import MetricsFile
from groundrod.runtime.supervisor.kept_curves import KeptCurves
from groundrod.runtime.supervisor.reports.curves import Series

FILE = Path("metrics.csv")


def resumed(rows):
    """Return how many rows were not parsed, and what a resume then knows."""
    metrics = MetricsFile(FILE)
    series = defaultdict(Series, KeptCurves(Path(), metrics).read(rows)[1])
    skipped = metrics.rows
    for columns in metrics.scan(rows):
        for name in columns.keys() - {"step"}:
            series[name].extend(*columns[name])
    return skipped, {name: (it.extremes(), it.last) for name, it in series.items()}


@pytest.mark.parametrize(
    ("rows", "edit", "skipped"),
    [
        (5100, ("", ""), 5000),
        (4999, ("", ""), 0),
        (5100, ("\n7,,0.6", "\n7,,9.6"), 0),
        (5100, ("loss", "cost"), 0),
    ],
)
def test_kept_curves_count_only_while_they_fit_the_rows(rows, edit, skipped):
    metrics, series = MetricsFile(FILE), defaultdict(Series)
    curves = KeptCurves(Path(), metrics)
    metrics.cut()
    for step in range(5200):
        logged = {"loss": math.sin(step)} | ({"late": step} if step > 5050 else {})
        metrics.append(step, logged)
        for name, value in logged.items():
            series[name].extend([step], [value])
        curves.write_if_due(step, series)
    FILE.write_text(FILE.read_text().replace(*edit))
    found = resumed(rows)
    Path(".curves.json").write_text("[1]")
    assert found == (skipped, resumed(rows)[1])
