"""Decide which step to replay and where to start, or refuse. It runs none of the user's code."""

import pickle
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.errors import Refusal
from ...common.planning.plan import Plan
from ...common.project import short_path
from ...common.storage.run_folder import POSITION, RunFolder
from ...common.storage.summary import Summary


@dataclass(frozen=True)
class Route:
    folder: RunFolder
    summary: Summary
    plan: Plan  # the run's
    step: int
    named: bool  # by --step, or else it is where the run failed
    checkpoint: Path | None
    shape: dict[str, Any] | None  # of the run's steps, as its checkpoints have it


def find_route(folder: RunFolder, named: int | None) -> Route:
    summary, name = folder.read_summary(), short_path(folder.path)
    try:
        plan = Plan.from_json(folder.plan.read_bytes())
    except (OSError, ValueError, TypeError):
        problem = f"{short_path(folder.plan)} is missing or damaged."
        raise Refusal(problem, "restoring it") from None
    saved = {it: _outline(it) for it in (folder.last_checkpoint, folder.previous_checkpoint)}
    saved = {path: it for path, it in saved.items() if POSITION in it}
    shape = next((it[POSITION].get("step") for it in saved.values()), None)
    if plan.strategy == "hogwild":
        problem = f"{name} trained with Hogwild, whose steps depend on its workers' timing"
        raise Refusal(f"{problem}, so none can be replayed.", _ON_ONE)
    if plan.ranks > 1 and summary.bound:
        problem = f"one process can't take the steps of {name}'s {plan.ranks} ranks"
        raise Refusal(f"{problem}, because {summary.bound}.", _ON_ONE)
    step = _step(summary, name, named)
    before = [path for path, it in saved.items() if it["global_step"] <= step]
    start = max(before, key=lambda path: saved[path]["global_step"], default=None)
    return Route(folder, summary, plan, step, named is not None, start, shape)


_ON_ONE = "training it with trainer.strategy=single trainer.devices=1, and replaying that run"


def _step(summary: Summary, name: str, named: int | None) -> int:
    failed = summary.failed_step
    if named is None:
        if failed is None:
            how = "has recorded no step of training with its error"
            raise Refusal(f"{name} {how if summary.error else 'has not failed'}.", "--step N")
        return failed
    if named < 0:
        raise Refusal("--step must be at least 0, which is the first step.")
    if failed is not None and named > failed:
        raise Refusal(f"{name} failed at step {failed}, so it has no step {named}.", "no --step")
    fits = summary.script.fits if summary.script else []
    done = summary.global_step - (fits[-1].first_step if fits else 0)
    if (summary.training_ended or summary.status == "stopped_early") and named >= done != failed:
        raise Refusal(f"{name} has no step {named}. Its last was step {done - 1}, counted from 0.")
    return named


def _outline(path: Path) -> dict[str, Any]:
    """Return a checkpoint's plain values. The classes of its objects may be a script's own."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # it may be missing or damaged
        (name,) = (it for it in archive.namelist() if it.endswith("/data.pkl"))
        return dict(_PlainValues(archive.open(name)).load())
    return {}


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Ignored

    def persistent_load(self, pid: object) -> None:
        """Read no tensor."""


class _Ignored:
    def __init__(self, *_: Any, **__: Any) -> None: ...

    __call__ = __setstate__ = __setitem__ = append = extend = __init__
