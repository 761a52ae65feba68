"""`runs`: each run with its status, its main metric, and the settings in which it differs."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..config.reading import read_file
from ..errors import Refusal
from ..project import short_path
from ..runs.folder import RunFolder


def describe_runs() -> str:
    rows, settings = [], {}
    for folder in RunFolder.all():
        name = short_path(folder.path)
        try:
            summary = folder.read_summary()
            settings[name] = dict(_flat(read_file(folder.path / "config.yaml").values))
        except Refusal as refusal:
            rows.append([name, "unreadable", "", refusal.problem])
            continue
        status = str(summary.get("status"))
        status = "killed" if status == "running" and not folder.is_locked() else status
        metrics = summary["metrics"]
        main = next(
            (m for m in [settings[name].get("run.monitor"), *metrics] if m in metrics), None
        )
        rows.append([name, status, f"{main}={metrics[main]:.5g}" if main else ""])
    for row in rows:
        if row[0] in settings:
            row.append(_differences(settings[row[0]], list(settings.values())))
    if not rows:
        return "There is no run in runs/."
    return table([["run", "status", "metric", "settings"], *rows])


def _flat(values: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        elif f"{prefix}{name}" not in ("run.dir", "wandb.name"):
            yield f"{prefix}{name}", str(value)


def _differences(own: dict[str, str], everyone: list[dict[str, str]]) -> str:
    """From other runs of the same module. Between modules nearly everything differs."""
    key = "model._target_"
    peers = [other for other in everyone if other.get(key) == own.get(key)]
    shown = [f"{k}={v}" for k, v in own.items() if any(other.get(k) != v for other in peers)]
    task = [".".join(own.get(key, "").split(".")[-2:])] if len(peers) < len(everyone) else []
    return " ".join(task + shown)


def table(rows: Sequence[Sequence[str]]) -> str:
    # A stranger's run must not send control codes to the terminal.
    rows = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
