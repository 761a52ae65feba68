"""metrics.csv: a row for each logging call, and a column for each metric."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..errors import Refusal
from ..project import short_path
from .atomic_write import write_text
from .csv_cells import from_cell, to_cell


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns = ["step", "epoch"]
        self.rows = len(self.read())

    def read(self) -> list[dict[str, float]]:
        """Return the rows, without a last line that a kill has cut short."""
        try:
            text = self._path.read_text(encoding="utf-8-sig").rstrip("\0")
            return [
                {from_cell(column): _number(cell) for column, cell in row.items() if cell}
                for row in csv.DictReader(io.StringIO(text[: text.rfind("\n")]))
            ]
        except FileNotFoundError:
            return []
        except (ValueError, TypeError, AttributeError, csv.Error) as error:
            problem = f"{short_path(self._path)} is damaged: {error}."
            raise Refusal(problem, "restoring it, or moving it away") from None

    def truncate(self, count: int) -> tuple[int, dict[str, float]]:
        """Keep the first rows, and return their last step, and the last value of each metric."""
        rows = self.read()[:count]
        latest = {name: value for row in rows for name, value in row.items()}
        self._columns = list(dict.fromkeys([*self._columns, *latest]))
        self._rewrite(rows)
        self.rows = len(rows)
        return int(latest.pop("step", 0)), latest

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {**metrics, "step": step}
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._rewrite(self.read())
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)
        self.rows += 1

    def sync(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _rewrite(self, rows: Iterable[dict[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, lineterminator="\n")
        writer.writerow({name: to_cell(name) for name in self._columns})
        writer.writerows(rows)
        write_text(self._path, text.getvalue())


def _number(cell: str) -> float:
    return int(cell) if cell.removeprefix("-").isdecimal() else float(cell)
