"""The run's one W&B run. It lives in the supervisor, so it is finished however the ranks end."""

import logging
import os
import pickle
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import wandb

from ..common.config.settings import WandbSettings
from ..common.config.tree import leaves, with_values
from ..common.config.wandb_variables import split_tags
from ..common.errors import Refusal
from ..common.project import python_module, shell_line, short_path
from ..common.storage.run_folder import SHARDS, RunFolder
from ..common.storage.shard_folders import shards_of
from .wandb_login import require_valid, require_valid_variables, why_not_online

INIT_SECONDS = 15
FINISH_SECONDS = 20  # for the metrics; a checkpoint's upload gets more
_STEP = "trainer/global_step"


class WandbRun:
    def __init__(self, settings: WandbSettings) -> None:
        self._settings = settings
        self._run: wandb.Run | None = None
        self._why_offline: str | None = None
        self._mode = "offline" if settings.mode == "dryrun" else settings.mode
        self._tags = split_tags(settings.tags) if isinstance(settings.tags, str) else settings.tags
        self._lost = False
        self._step = 0
        self.api_key: str | None = None
        self.run_id: str | None = None
        self.git_settings: dict[str, Any] = {}

    def connect(self) -> None:
        """Decide between online and offline."""
        require_valid_variables()
        if self._mode == "disabled":
            return
        if self._tags and isinstance(self._settings.tags, str):  # a list was checked by its type
            require_valid("wandb.tags", "WANDB_TAGS", ",".join(self._tags))
        os.environ.pop("WANDB_MODE", None)  # already merged into the settings
        os.environ.setdefault("WANDB_SILENT", "true")
        # Once W&B's service has gone, each printed line would bring a warning.
        logging.getLogger("asyncio").setLevel(logging.ERROR)
        logging.getLogger("opentelemetry").setLevel(logging.ERROR)  # wandb shuts it down twice
        with _refusing():
            session = wandb.setup().settings
        if self._mode == "auto" and session.mode != "online":  # after `wandb offline`
            self._mode = "disabled" if session.mode == "disabled" else "offline"
        if self._mode in ("auto", "online") and (obstacle := why_not_online()):
            self._fall_back(obstacle)
        self.api_key = session.api_key

    def _fall_back(self, reason: str) -> None:
        if self._mode == "online":
            raise Refusal(f"wandb.mode is online, but {reason}.", "wandb.mode=auto")
        self._mode, self._why_offline = "offline", reason

    def start(self, folder: Path, config: dict[str, Any], run_id: str | None) -> str:
        """Start the run, or continue the one with this id. Return a line for the screen."""
        self.run_id, self._folder = run_id, RunFolder(folder)
        self._found = (
            {folder / "wandb", *folder.glob("wandb/*")} if (folder / "wandb").exists() else set()
        )
        if self._mode == "disabled":
            return "wandb: disabled"
        if self._mode != "offline":
            try:
                # The page of a resumed run keeps its settings until the new ones are accepted.
                self._run = self._init(folder, {} if run_id else config, "online")
                return f"wandb: {self._run.url}"
            except (wandb.Error, ValueError) as error:
                self._fall_back(f"W&B did not start the run ({error})")
        with _refusing():
            self._run = self._init(folder, config, "offline")
        return "wandb: offline" + (f", because {self._why_offline}" if self._why_offline else "")

    def _init(self, folder: Path, config: dict[str, Any], mode: Any) -> wandb.Run:
        settings = self._settings
        run = wandb.init(
            mode=mode,
            id=self.run_id,
            resume="allow" if self.run_id and mode == "online" else None,
            allow_val_change=True,
            dir=folder,
            project=settings.project,
            entity=settings.entity or None,
            name=settings.name or folder.name,
            group=settings.group or None,
            tags=self._tags,
            config=_as_plain_text(config),
            settings=wandb.Settings(
                init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", INIT_SECONDS)),
                finish_timeout=_finish_seconds() * (15 if settings.log_model else 1),
                finish_timeout_raises=True,
                symlink=False,
                **self.git_settings,
            ),
        )
        self.run_id = run.id
        run.define_metric(_STEP)
        run.define_metric("*", step_metric=_STEP, step_sync=True)
        return run

    def configure(self, config: dict[str, Any]) -> None:
        if self._run:
            with self._surviving():
                self._run.config.update(_as_plain_text(config), allow_val_change=True)

    def remove_files(self) -> None:
        """Remove what this launch has added to the run's folder, once it has finished."""
        root = self._folder.path / "wandb"
        for path in sorted({root, *root.glob("*")} - self._found):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)

    def for_ranks(self) -> tuple[bytes | None, dict[str, str]]:
        """Return the pickled run and the variables with which a rank can log images to it."""
        if self._run is None:
            return None, {"WANDB_MODE": "disabled"}
        environment = {name: os.environ[name] for name in ("WANDB_SERVICE", "WANDB_SILENT")}
        environment["WANDB_MODE"] = self._run.settings.mode  # wandb rejects our own `auto`
        return pickle.dumps(self._run), environment | {"WANDB_DIR": self._run.settings.root_dir}

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if self._run and not self._lost:
            with self._surviving():
                self._run.log({**metrics, _STEP: step})

    @property
    def step(self) -> int:
        if self._run and not self._lost:
            with self._surviving():
                self._step = self._run.step
        return self._step

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """Go on without W&B's service, which ends if a scheduler sends SIGTERM to everything."""
        try:
            yield
        except Exception:  # which kind depends on where the connection broke
            self._lost = True

    def skip_to(self, step: int) -> None:
        """Move W&B's step on. Offline, it would count a resumed run's steps from 0 again."""
        if self._run and step > self.step:
            self._run.log({}, step=step)

    def finish(
        self, exit_code: int, checkpoint: Path | None, out_of_time: Callable[[], bool]
    ) -> tuple[str | None, bool]:
        """Close the run. Return a line for the screen, and whether W&B is done with it."""
        if (run := self._run) is None:
            wandb.teardown()
            return None, True
        sync = self._sync_command(run)
        lines = [f"wandb: the upload did not finish. To complete it: {sync}"]
        if self._lost:
            return f"wandb: its service ended early. To upload what it has: {sync}", False
        success = f"wandb: to upload this run: {sync}" if run.offline else f"wandb: {run.url}"

        def close() -> None:
            with self._surviving():
                if checkpoint and self._settings.log_model and exit_code < 128:
                    artifact = wandb.Artifact(f"model-{run.id}", type="model")
                    # A copy, since the run may be resumed or moved before it is synced.
                    artifact.add_file(str(checkpoint), name="model.ckpt", policy="mutable")
                    if checkpoint.with_name(SHARDS).exists() and (name := shards_of(checkpoint)):
                        inside = f"{SHARDS}/{name}"
                        artifact.add_dir(str(checkpoint.parent / inside), name=inside)
                    run.log_artifact(artifact, aliases=[checkpoint.stem])
                run.finish(exit_code)
                wandb.teardown()
                lines.append(success)

        thread = threading.Thread(target=close, daemon=True)
        thread.start()
        while thread.is_alive() and not out_of_time():
            thread.join(0.05)
        return lines[-1], lines[-1] == success

    def _sync_command(self, run: wandb.Run) -> str:
        """W&B skips what it has already, and uploads the launches of one run in their order."""
        own = Path(run.settings.sync_dir)
        launches = self._folder.wandb_launches()
        earlier = [
            each for each in launches if each.name.startswith("offline") and each.name != own.name
        ]
        online = [] if run.offline else ["--include-online"]
        return shell_line(
            [*python_module("wandb"), "sync", *online, *map(short_path, [*earlier, own])]
        )


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (wandb.Error, ValueError, TypeError) as error:
        problem = f"W&B can't start the run: {str(error).rstrip('.')}."
        raise Refusal(problem, "correcting that setting, or wandb.mode=disabled") from None


def _as_plain_text(config: dict[str, Any]) -> Any:
    """Quote each artifact's address, which wandb would take for the artifact, and reject."""
    links = {key: it for key, it in leaves(config) if str(it).startswith("wandb-artifact://")}
    return with_values(config, {key: f"<{link}>" for key, link in links.items()})


def _finish_seconds() -> float:
    return float(os.environ.get("WANDB_FINISH_TIMEOUT", FINISH_SECONDS))
