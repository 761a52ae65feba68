"""metrics.csv: a row for each logging call, and a column for each metric.

It can be larger than the memory, so it is only ever read in pieces.
"""

import csv
import io
import os
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from ..errors import Damaged
from ..project import short_path
from .atomic_write import replacing
from .csv_cells import from_cell, to_cell

Columns = dict[str, tuple[list[int], list[float]]]  # each metric's steps and values

_WAY_ON = "restoring it, or moving it away to go on without its rows"
_ROWS_AT_ONCE, _BYTES_AT_ONCE = 2000, 2**18
_LINE_END = ord("\n")
_EMPTY = b"-nan"  # stands for an empty cell while parsing. A logged NaN is written with no sign.


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns = ["step", "epoch"]
        self.rows = 0
        self._end = 0  # of the rows that are kept, in bytes
        self.checksum = 0  # of those rows, however many columns are added later

    def read(self) -> list[dict[str, float]]:
        with self._reading() as (names, file):
            rows = csv.reader(map(bytes.decode, _whole_lines(file)))
            return [{k: _number(v) for k, v in zip(names, row, strict=False) if v} for row in rows]

    def scan(self, count: int) -> Iterator[Columns]:
        """Yield the first rows in pieces, but for those skipped. `cut` then keeps just those."""
        with self._reading() as (names, file):
            yield from (_columns_of(names, it) for it in self._advance(names, file, count))
        if self.rows < count and self._path.exists():
            problem = f"it has {self.rows} of the {count} rows that the checkpoint counts"
            raise Damaged(f"{short_path(self._path)} is damaged: {problem}.", _WAY_ON)

    def skip(self, count: int, checksum: int, columns: list[str]) -> bool:
        """Pass over the first rows without parsing them, if they are still those of `checksum`."""
        with self._reading() as (names, file):
            deque(self._advance(names, file, count), maxlen=0)
        if (self.rows, self.checksum, names[: len(columns)]) != (count, checksum, columns):
            self.rows = self.checksum = 0
        return bool(self.rows)

    def _advance(self, names: list[str], file: IO[bytes], count: int) -> Iterator[list[bytes]]:
        self._columns = names or self._columns
        self._end = file.seek(self._end) if self.rows else file.tell()
        lines = islice(_whole_lines(file), count - self.rows)
        while piece := list(islice(lines, _ROWS_AT_ONCE)):
            self._end = file.tell()
            self._count(piece)
            yield piece

    def _count(self, lines: list[bytes]) -> None:
        self.rows += len(lines)
        for line in lines:
            self.checksum = zlib.crc32(line.rstrip(b",\r\n"), self.checksum)

    @property
    def columns(self) -> list[str]:
        return self._columns

    def pieces(self, only: Collection[str] | None = None) -> Iterator[Columns]:
        """Yield all rows in pieces, with all metrics or with `only` those."""
        with self._reading() as (names, file):
            while lines := file.readlines(_BYTES_AT_ONCE):
                if piece := [*_whole_lines(lines)]:
                    yield _columns_of(names, piece, only)

    def names(self) -> list[str]:
        with self._reading() as (names, _):
            return [name for name in names if name not in ("step", "epoch")]

    def values(self, metric: str) -> tuple[list[int], list[float]]:
        """Return the steps and values of one metric."""
        steps, values = [], []
        for columns in self.pieces({metric, f"{metric}_epoch"}):
            if name := logged_name(metric, columns):
                steps += columns[name][0]
                values += columns[name][1]
        return steps, values

    def rows_after(self) -> int:
        """Count the rows that `cut` would drop."""
        with self._reading() as (_, file):
            file.seek(self._end)
            return sum(1 for _ in _whole_lines(file))

    def cut(self) -> None:
        if self._end:
            os.truncate(self._path, self._end)
        else:
            self._path.write_bytes(self._header())

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        row = {**metrics, "step": step}
        if new := [name for name in row if name not in self._columns]:
            self._columns += new
            self._widen(len(new))
        csv.DictWriter(text := io.StringIO(), self._columns, lineterminator="\n").writerow(row)
        with self._path.open("ab") as file:
            file.write(line := text.getvalue().encode())
        self._count([line])

    def sync(self) -> None:
        with self._path.open("ab") as file:
            os.fsync(file.fileno())

    def _header(self) -> bytes:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerow(map(to_cell, self._columns))
        return text.getvalue().encode(errors="backslashreplace")

    def _widen(self, columns: int) -> None:
        with replacing(self._path) as wider, self._reading() as (_, file):
            wider.write(self._header())
            while piece := file.read(2**20):
                wider.write(piece.replace(b"\r", b"").replace(b"\n", b"," * columns + b"\n"))

    @contextmanager
    def _reading(self) -> Iterator[tuple[list[str], IO[bytes]]]:
        """Yield the columns' names, and the file at its first row."""
        with self._path.open("rb", _BYTES_AT_ONCE) if self._path.exists() else io.BytesIO() as file:
            try:
                lines = (line.decode("utf-8-sig") for line in _whole_lines(file))
                names = [from_cell(cell) for cell in next(csv.reader(lines), [])]
                if not names:
                    file.seek(0)
                elif "step" not in names:
                    raise ValueError("its first line names no column step")
                yield names, file
            except (ValueError, csv.Error) as error:
                raise Damaged(f"{short_path(self._path)} is damaged: {error}.", _WAY_ON) from None


def logged_name(metric: str, names: Collection[str]) -> str | None:
    """Return a metric's column. Lightning renames one that is logged by step and by epoch."""
    return next((name for name in (metric, f"{metric}_epoch") if name in names), None)


def _whole_lines(file: Iterable[bytes]) -> Iterator[bytes]:
    """Leave out empty lines, and a last one that a kill has cut short."""
    return (line for line in file if line[-1] == _LINE_END and line.strip(b",\r\n"))


def _columns_of(
    names: list[str], lines: list[bytes], only: Collection[str] | None = None
) -> Columns:
    import numpy as np  # here, as most commands read no metrics

    text = b"".join(lines)
    if text.count(b",") != (len(names) - 1) * len(lines):
        raise ValueError("its rows don't all have a cell for each column")
    wanted = {n: i for i, n in enumerate(names) if only is None or n in only or n == "step"}
    text = text.translate(None, b'\r"').replace(b",\n", b",%s\n" % _EMPTY)
    text = text.replace(b",,", b",%s," % _EMPTY).replace(b",,", b",%s," % _EMPTY)
    table = np.loadtxt(
        text.decode().splitlines(), delimiter=",", usecols=[*wanted.values()], ndmin=2
    )
    cells = dict(zip(wanted, table.T, strict=True))
    if not np.isfinite(cells["step"]).all():
        raise ValueError("a row has no step")
    columns = {}
    for name, column in cells.items():
        if only is not None and name not in only:
            continue
        if len(rows := np.flatnonzero(~(np.isnan(column) & np.signbit(column)))):
            values = column[rows].tolist()
            values[-1] = _number(lines[rows[-1]].split(b",")[wanted[name]].decode().strip('"\r\n'))
            columns[name] = cells["step"][rows].astype(int).tolist(), values
    return columns


def _number(cell: str) -> float:
    return int(cell) if cell.removeprefix("-").isdecimal() else float(cell)
