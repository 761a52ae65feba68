"""Notice early that `run.monitor` names a metric which is never logged."""

import ast
import inspect
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from difflib import get_close_matches

from lightning.pytorch import Callback, LightningModule, Trainer

from ..compat.logged_values import validation_names
from ..errors import suggest
from ..user_code import is_users_file
from . import peers
from .alarm import Alarm


def not_logged(monitor: str, names: Collection[str]) -> tuple[str, str]:
    """Return the problem and its fix."""
    problem = f"run.monitor is {monitor}, but nothing is logged under that name."
    if numbered := sorted(name for name in names if name.startswith(f"{monitor}/dataloader_idx_")):
        why = "With several validation loaders, Lightning adds each one's number to it."
        return f"{problem} {why}", " or ".join(f"run.monitor={name}" for name in numbered)
    return f"{problem} {suggest(monitor, names)}", "a name that the module passes to self.log"


class MonitorCheck(Callback):
    """The sanity check doesn't show what training logs, so it refuses only a clear mistake."""

    def __init__(self, monitor: str, alarm: Alarm) -> None:
        self._monitor = monitor
        self._alarm = alarm

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            return
        monitor, names = self._monitor, set().union(*peers.gather(validation_names(trainer)))
        if monitor in names:
            return
        numbered = any(name.startswith(f"{monitor}/dataloader_idx_") for name in names)
        near = get_close_matches(monitor.lower(), [name.lower() for name in names], cutoff=0.7)
        owners = [*pl_module.modules(), *vars(trainer)["callbacks"]]
        # A module with several loaders may log their mean itself, under the plain name.
        if (numbered or near) and _mentions(monitor, owners) <= numbered:
            self._alarm.error("monitor", *not_logged(monitor, names))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        names = trainer.callback_metrics
        if names and self._monitor not in names and not trainer.enable_validation:
            self._alarm.warn("monitor", *not_logged(self._monitor, names))


def _mentions(name: str, owners: Iterable[object]) -> int:
    """Count the texts, in the files that define `owners`, which can give this name."""
    name = re.sub(r"_(step|epoch)$", "", name)
    modules = {inspect.getmodule(kind) for owner in owners for kind in type(owner).__mro__}
    count = 0
    for module in modules:
        with suppress(OSError, TypeError):  # it has no source
            if module and is_users_file(inspect.getfile(module)):
                nodes = ast.walk(ast.parse(inspect.getsource(module)))
                count += sum(_can_give(node, name) for node in nodes)
    return count


def _can_give(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Constant(str(text)):
            return text == name
        case ast.JoinedStr(parts) if any(isinstance(part, ast.Constant) for part in parts):
            return re.fullmatch("".join(map(_pattern, parts)), name) is not None
        case ast.BinOp(left, ast.Add(), right) if ast.Constant in (type(left), type(right)):
            return re.fullmatch(_pattern(left) + _pattern(right), name) is not None
    return False


def _pattern(part: ast.expr) -> str:
    return re.escape(str(part.value)) if isinstance(part, ast.Constant) else ".+"
