"""Tables for the terminal."""

from collections.abc import Collection, Iterator, Sequence
from textwrap import wrap

Rows = Sequence[Sequence[str]]

_WIDTH = 120


def table(rows: Rows) -> str:
    # A stranger's run must not send control codes to the terminal.
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def wrapped_table(rows: Rows, but: Collection[str | None]) -> str:
    """The last column goes on in further lines, to fit a screen, `but` for those texts."""
    taken = sum(max(map(len, column)) + 2 for column in [*zip(*rows, strict=True)][:-1])
    lines = []
    for *cells, last in rows:
        printable = last if last.isprintable() else ascii(last)
        parts = wrap(printable, max(_WIDTH - taken, 50), break_on_hyphens=False)
        first, *rest = parts if parts and last not in but else [last]
        lines += [[*cells, first], *([*[""] * len(cells), it] for it in rest)]
    return table(lines)


def narrow_tables(rows: Rows) -> Iterator[str]:
    """Split a wide table into several that fit a screen, each with the first column."""
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    start = 1
    for end in range(2, len(widths) + 1):
        if end == len(widths) or widths[0] + sum(widths[start : end + 1]) > _WIDTH:
            yield table([[row[0], *row[start:end]] for row in rows])
            start = end


def number(value: float) -> str:
    """Spell a metric's value with five digits, or as a whole number."""
    return f"{value:.0f}" if 1e5 <= abs(value) < 1e10 else f"{value:.5g}"
