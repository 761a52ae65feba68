"""report.html: one file with no script, that needs no network."""

import base64
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..planning.plan import Plan
from ..protocol.messages import Review
from ..storage.atomic_write import write_text
from ..storage.run_folder import RunFolder
from ..storage.summary import Summary
from .curves import curve


def write_report(
    folder: RunFolder, summary: Summary, rows: list[dict[str, float]], review: Review | None
) -> None:
    names = dict.fromkeys(name for row in rows for name in row if name not in ("step", "epoch"))
    series = {name: [(row["step"], row[name]) for row in rows if name in row] for name in names}
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["base64"] = lambda content: base64.b64encode(content).decode()
    page = pages.get_template("report.html.jinja").render(
        title=folder.path.name,
        summary=summary,
        last_values={name: points[-1][1] for name, points in series.items()},
        curves={name: drawn for name, points in series.items() if (drawn := curve(points))},
        pictures=sorted([*folder.path.glob("*.gif"), *folder.path.glob("*.png")]),
        review=review,
        plan=Plan.from_json(folder.plan.read_bytes()),
        config=folder.config.read_text(encoding="utf-8"),
    )
    write_text(folder.report, page + "\n")
