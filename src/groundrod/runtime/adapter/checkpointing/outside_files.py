"""Take along what the user's ModelCheckpoints keep outside the run's folder, for `run.remote`."""

import hashlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ...common.storage.atomic_write import link_or_copy, replacing
from ...common.storage.run_folder import POSITION, RunFolder
from ...parallel import peers
from ..compat import loop_events
from .own_checkpoint import OwnCheckpoint
from .users_files import moved


class OutsideFiles(Callback, loop_events.LoopListener):
    """Files come back into the callback's present folder, never to a place that a file names."""

    def __init__(self, folder: RunFolder, keeps: bool) -> None:
        self._run, self._home, self._keeps = folder.path, folder.checkpoints / "outside", keeps

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._trainer = trainer
        loop_events.listen(trainer, self)

    def _savers(self) -> Iterator[ModelCheckpoint]:
        for saver in self._trainer.checkpoint_callbacks:
            if isinstance(saver, ModelCheckpoint) and not isinstance(saver, OwnCheckpoint):
                yield saver

    def _copies(self, saver: ModelCheckpoint, state: Mapping[str, Any]) -> dict[Path, Path]:
        """Return the copy's place for each file, by the file's name in the callback's folder."""
        named = (state.get(it) for it in ("best_model_path", "last_model_path"))
        paths = map(Path, filter(None, (*state.get("best_k_models", ()), *named)))
        home, found = state.get("dirpath") or "", {}
        for name in (it.relative_to(home) for it in paths if home and it.is_relative_to(home)):
            if ".." not in name.parts:
                key = f"{saver.state_key} {name.as_posix()}".encode(errors="replace")
                found[name] = self._home / hashlib.sha256(key).hexdigest()[:16]
        return found

    def on_save_checkpoint(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not (self._keeps and trainer.is_global_zero):
            return
        files = {
            copy: path
            for saver in self._savers()
            for name, copy in self._copies(saver, saver.state_dict()).items()
            if (path := Path(saver.dirpath or "", name)).is_file()
            and not path.is_relative_to(self._run.resolve())
        }
        for copy, path in files.items():
            if not (copy.exists() and _version(copy) == _version(path)):
                link_or_copy(path.resolve(), copy)
        for copy in {*self._home.glob("*")} - files.keys():
            copy.unlink()

    def before_restoring_modules(self, checkpoint: dict[str, Any]) -> None:
        for saver in self._savers() if POSITION in checkpoint else ():
            key, state = saver.state_key, checkpoint["callbacks"].get(saver.state_key, {})
            is_back = self._trainer.is_global_zero and self._bring_back(saver, state)
            if peers.gather(is_back)[0]:
                for states in (checkpoint["callbacks"], checkpoint[POSITION]["callbacks"]):
                    states[key] = moved(
                        states.get(key, {}), state["dirpath"], Path(saver.dirpath or "")
                    )
                checkpoint["callbacks"][key]["dirpath"] = saver.dirpath

    def _bring_back(self, saver: ModelCheckpoint, state: Mapping[str, Any]) -> bool:
        copies = {name: it for name, it in self._copies(saver, state).items() if it.is_file()}
        if not saver.dirpath or all(Path(state["dirpath"], it).exists() for it in copies):
            return False
        for name, copy in copies.items():
            if not os.path.lexists(path := Path(saver.dirpath, name)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with copy.open("rb") as source, replacing(path) as file:
                    shutil.copyfileobj(source, file)
        return True


def _version(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
