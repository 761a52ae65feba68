"""Write measured tables into the docs."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median


def replace_table(page: Path, head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Replace the table whose first column has the same heading, and return the new one."""
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in [head, ["---"] * len(head), *rows])
    old = rf"\| {re.escape(head[0])} .*\n\| ?---.*\n(\|.*\n)*"
    page.write_text(re.sub(old, lambda _: table, page.read_text("utf-8")), "utf-8")
    return table


def shown(numbers: Sequence[float]) -> str:
    """Return their median, with their range if there are several."""
    three = (median(numbers), min(numbers), max(numbers))
    texts = [f"{n:,.0f}" if abs(n) >= 100 else f"{n:.3g}" for n in three]
    return texts[0] if len(numbers) == 1 else "{} ({} to {})".format(*texts)
