"""Keep the checkpoints that the user's code saves apart from the run's own."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from ...common import audit_events
from ...common.project import RUNTIME
from ...common.storage.atomic_write import partial_of, write_text
from ...common.storage.run_folder import RunFolder
from ...common.storage.spare_checkpoints import record_saved
from ...common.user_code import is_foreign_hook
from ..compat.model_checkpoint import (
    after_each_save,
    forget_missing_files,
    rename_files,
    treat_as_free,
)
from .background import is_writing, writer
from .contents import converted

_LOOKS = {"open", "os.listdir", "os.scandir", "os.system", "subprocess.Popen"}  # audit events
_HOOKS = [
    f"on_{stage}_{moment}"
    for stage in ("train_epoch", "validation", "validation_epoch")
    for moment in ("start", "end")
]


class UsersFiles:
    """After a kill, the user's callbacks come again to steps at which they have saved already.

    So a journal lists what they have saved since last.ckpt, and a resumed run may overwrite that.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._journal = folder.checkpoints / ".saved-since"
        self._own = self._may_be_read = False
        self._to_redo: set[Path] = set()
        self._saved: set[str] = set()  # by this launch, as the run's own

    @contextmanager
    def own_save(self, foreseen: bool = True) -> Iterator[None]:
        """Code can count on a save that is `foreseen`, unlike one that a timer has called for."""
        self._own, writer().at_once = True, foreseen and self._may_be_read
        try:
            yield
        finally:
            self._own = writer().at_once = False

    def place(self, name: str | Path, is_writer: bool) -> str | Path:
        """Return where a checkpoint goes that is about to be saved under this name."""
        if self._own:
            self._saved.add(str(name))
            return name
        writer().finish()
        if "://" in str(name):
            return name
        path = Path(self._beside_ours(str(name))).resolve()
        self._to_redo.discard(path)
        if is_writer and self.folder.path.is_dir():
            self._journal.parent.mkdir(exist_ok=True)
            with self._journal.open("a", encoding="utf-8") as journal:
                journal.write(self._entry(path))
        return path if self.folder.owns(Path(name)) else name

    def wait_for(self, name: str) -> None:
        """Hold up the user's code, on any rank, until one of the run's own files is written."""
        while name in self._saved and not self._own and partial_of(Path(name)).exists():
            writer().check()
            time.sleep(0.01)

    def _before_opening(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Also wait before a look into the folder, and before another program that may take one."""
        if not is_writing():
            looks = event == "open" or event.endswith("dir")
            path = os.path.abspath(str(arguments[0])) if looks else None  # noqa: PTH100
            for name in list(self._saved):
                if path in (None, name, os.path.dirname(name)):  # noqa: PTH120
                    self.wait_for(name)

    def _entry(self, path: Path) -> str:
        root = self.folder.path.resolve()
        return json.dumps(str(path.relative_to(root) if path.is_relative_to(root) else path)) + "\n"

    def _beside_ours(self, name: str) -> str:
        """Number a name that is one of ours, as Lightning does with one that is taken."""
        path = Path(name)
        return str(path.with_stem(f"{path.stem}-v1")) if self.folder.owns(path) else name

    def forget_journal(self) -> None:
        """Call this once last.ckpt holds what the callbacks know of their files."""
        if self._to_redo:  # this launch has not yet come as far as an earlier one
            write_text(self._journal, "".join(map(self._entry, self._to_redo)))
        else:
            self._journal.unlink(missing_ok=True)

    def adapt(self, trainer: Trainer, ours: type) -> None:
        """Adapt the user's ModelCheckpoints, once they have their saved state."""
        self._may_be_read = _has_foreign_hooks(trainer)
        audit_events.hear(_LOOKS, self._before_opening)
        with suppress(FileNotFoundError, ValueError, TypeError):
            for line in self._journal.read_text(encoding="utf-8").splitlines():
                self._to_redo.add((self.folder.path / json.loads(line)).resolve())
        for saver in trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and not isinstance(saver, ours):
                best = saver.best_model_path
                forget_missing_files(saver, trainer)
                if best != saver.best_model_path and not self._to_redo:  # else a better one came
                    trainer.print(f"warning: {best} is gone, so another will count as the best.")
                self._to_redo -= {Path(name).resolve() for name in saver.best_k_models}
                rename_files(saver, self._beside_ours)
                after_each_save(saver, lambda name: record_saved(self.folder, Path(name)))
                treat_as_free(saver, lambda name: Path(name).resolve() in self._to_redo)


def _has_foreign_hooks(trainer: Trainer) -> bool:
    """Tell whether code runs between the epochs, where it may look for a file or pass it on."""
    owners = [trainer.lightning_module, *vars(trainer)["callbacks"]]
    hooks = [getattr(it, name, None) for it in owners for name in _HOOKS]
    hooks += [it.on_save_checkpoint for it in owners[1:]]
    announced = (
        type(it).after_save_checkpoint is not Logger.after_save_checkpoint
        and not type(it).__module__.startswith(RUNTIME)
        for it in trainer.loggers
    )
    return any(hook and is_foreign_hook(hook) for hook in hooks) or any(announced)


def moved(states: Any, then: str, now: Path) -> Any:
    """Return callbacks' states with their paths in the folder that the run has been moved to."""
    return converted(states, partial(_moved_path, then, str(now)), keys=True)


def _moved_path(then: str, now: str, value: Any) -> Any:
    if isinstance(value, str) and value.startswith((f"{then}/", f"{then}\\")):
        return os.path.normpath(now + value.removeprefix(then).replace("\\", "/"))
    return value
