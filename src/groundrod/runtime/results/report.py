"""report.html: one file with no script, that needs no network."""

import base64
import json
import math
from collections.abc import Iterable
from html import escape
from typing import Any

from ..runs.folder import RunFolder

_MOST_POINTS = 400
_MOST_CLASSES = 30
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 66em; margin: 2em auto; padding: 0 1em;
  color: #1c2430; background: #fff; overflow-wrap: anywhere }
h2 { margin-top: 1.6em; border-bottom: 1px solid #d8dde4 }
td, th { padding: .15em .7em; text-align: left; vertical-align: top; overflow-wrap: normal }
table { border-collapse: collapse } .matrix td, .matrix th { text-align: right }
pre { background: #f4f6f8; padding: 1em; white-space: pre-wrap }
figure { display: inline-block; margin: .4em .8em .4em 0; vertical-align: top }
.mistake { width: 112px; font-size: 13px } .mistake img { width: 96px; image-rendering: pixelated }
svg text { font-size: 11px; fill: #5a6675 }
"""


def write_report(
    folder: RunFolder,
    summary: dict[str, Any],
    rows: list[dict[str, float]],
    review: dict[str, Any] | None,
) -> None:
    plan = json.loads((folder.path / "plan.json").read_bytes())
    names = dict.fromkeys(name for row in rows for name in row if name not in ("step", "epoch"))
    series = {name: [(row["step"], row[name]) for row in rows if name in row] for name in names}
    results = [(name, f"{points[-1][1]:.6g}") for name, points in series.items()]
    git = summary.get("git") or {"commit": "not a git repository", "dirty": False}
    origin = [
        ("command", summary.get("command")),
        *(("resumed by", launch.get("command")) for launch in summary.get("resumes", [])),
        ("commit", git["commit"] + (", with uncommitted changes" if git["dirty"] else "")),
        *summary.get("versions", {}).items(),
    ]
    sections = {
        "Error": _pre(summary.get("error") or ""),
        "Last values": _table([("status", summary["status"]), *results]),
        "Curves": "".join(_curve(name, points) for name, points in series.items()),
        "Pictures": "".join(
            f"<figure>{_image(path.suffix[1:], base64.b64encode(path.read_bytes()).decode())}"
            f"<figcaption>{escape(path.name)}</figcaption></figure>"
            for path in sorted([*folder.path.glob("*.gif"), *folder.path.glob("*.png")])
        ),
        **(_review(**review) if review else {}),
        "Plan": _table((name, plan[name], why) for name, why in plan["reasons"].items())
        + _pre("\n".join(plan["warnings"])),
        "Config": _pre((folder.path / "config.yaml").read_text(encoding="utf-8")),
        "Origin": _table(origin),
    }
    title = escape(folder.path.name)
    body = "\n".join(f"<h2>{name}</h2>\n{html}" for name, html in sections.items() if html)
    folder.write(
        "report.html",
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>'
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>\n'
        f"<h1>{title}</h1>\n{body}\n</html>\n",
    )


def _pre(text: str) -> str:
    return f"<pre>{escape(text)}</pre>" if text else ""


def _table(rows: Iterable[Iterable[object]]) -> str:
    cells = ("".join(f"<td>{escape(str(cell))}</td>" for cell in row) for row in rows)
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in cells) + "</table>"


def _image(kind: str, encoded: str) -> str:
    return f'<img alt="" src="data:image/{kind};base64,{encoded}">'


def _curve(name: str, points: list[tuple[float, float]]) -> str:
    points = [point for point in points if math.isfinite(point[1])]
    if len(points) < 2:
        return ""
    # Each stretch is drawn by its lowest and highest point, so that no spike is lost.
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    points = [
        point
        for part in stretches
        for point in sorted({pick(part, key=lambda point: point[1]) for pick in (min, max)})
    ]
    (left, right), (low, high) = ((min(axis), max(axis)) for axis in zip(*points, strict=True))
    line = " ".join(
        f"{62 + 250 * (x - left) / (right - left or 1):.1f},"
        f"{140 - 130 * (y - low) / (high - low or 1):.1f}"
        for x, y in points
    )
    labels = [(57, 14, f"{high:.4g}"), (57, 142, f"{low:.4g}"), (80, 157, left)]
    return (
        f"<figure><figcaption>{escape(name)}</figcaption>"
        '<svg width="320" height="162" role="img" fill="none" text-anchor="end">'
        '<path d="M62 6V144H316" stroke="#b8c0cb"/>'
        f'<polyline points="{line}" stroke="#1769c2" stroke-width="1.5"/>'
        + "".join(f'<text x="{x}" y="{y}">{text}</text>' for x, y, text in labels)
        + f'<text x="316" y="157">step {right}</text></svg></figure>'
    )


def _review(
    stage: str, names: list[str], counts: list[tuple[int, int, int]], worst: list[Any]
) -> dict[str, str]:
    if len(names) > _MOST_CLASSES:
        wrong = sorted((each for each in counts if each[0] != each[1]), key=lambda each: -each[2])
        commonest = [(names[label], names[guess], n) for label, guess, n in wrong[:_MOST_CLASSES]]
        matrix = _table([("label", "predicted", "count"), *commonest])
    else:
        cells = {(label, guess): count for label, guess, count in counts}
        matrix = "<table class=matrix><tr><th>label \\ predicted</th>"
        matrix += "".join(f"<th>{escape(name)}</th>" for name in names) + "</tr>"
        for label, name in enumerate(names):
            row = [cells.get((label, guess), 0) for guess in range(len(names))]
            matrix += f"<tr><th>{escape(name)}</th>"
            for guess, count in enumerate(row):
                hue, depth = 210 if guess == label else 10, math.sqrt(count / (sum(row) or 1))
                matrix += (
                    f'<td style="background:hsl({hue} 80% {100 - 25 * depth:.0f}%)">{count}</td>'
                )
            matrix += "</tr>"
        matrix += "</table>"
    mistakes = "".join(
        f"<figure class=mistake>{_image('png', png) if png else ''}<figcaption>"
        f"{escape(names[label])}, taken for {escape(names[guess])} ({sure:.0%})"
        "</figcaption></figure>"
        for sure, label, guess, png in worst
    )
    return {f"Confusion matrix, {stage} set": matrix, "Worst mistakes": mistakes or "None."}
