"""Keep a long run's curves beside metrics.csv, so that a resume need not parse all its rows."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..common.storage.atomic_write import write_text
from ..common.storage.metrics_file import MetricsFile
from .reports.curves import Series

_ROWS_BETWEEN_WRITES = 5000


class KeptCurves:
    """The file only saves time. If it is missing or does not fit, the rows are read."""

    def __init__(self, folder: Path, metrics: MetricsFile) -> None:
        self._path, self._metrics, self._rows = folder / ".curves.json", metrics, 0

    def read(self, most_rows: int) -> tuple[int, dict[str, Series]]:
        """Return a step and the curves up to it, whose rows the metrics' file has then skipped."""
        with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
            rows, checksum, columns, step, states = json.loads(self._path.read_bytes())
            found = int(step), {name: Series().with_state(it) for name, it in states.items()}
            if rows <= most_rows and self._metrics.skip(rows, checksum, columns):
                self._rows = rows
                return found
        return 0, {}

    def write_if_due(self, step: int, series: Mapping[str, Series]) -> None:
        if (metrics := self._metrics).rows - self._rows >= _ROWS_BETWEEN_WRITES:
            states, self._rows = {name: it.state() for name, it in series.items()}, metrics.rows
            kept = [metrics.rows, metrics.checksum, metrics.columns, step, states]
            write_text(self._path, json.dumps(kept))
