"""Before a launch with `run.remote`: take the turn to write it, and bring its folder here."""

from concurrent.futures import Future
from pathlib import Path
from threading import Thread

from ..common.config import trust
from ..common.config.config import Config
from ..common.errors import Refusal
from ..common.planning.cluster import Cluster
from ..common.project import short_path
from ..common.storage.remote import turns
from ..common.storage.remote.local_copy import (
    Record,
    bring_up_to_date,
    fetching,
    files_of,
    holds_a_run,
)
from ..common.storage.remote.store import Store
from ..common.storage.run_folder import RunFolder
from ..common.storage.summary import Summary
from .mirror import Mirror
from .others import Others
from .select_run import folder_named_by

_SECONDS_TO_ANSWER = 20


def open_remote(config: Config, cluster: Cluster | None, others: Others) -> Mirror | None:
    """Only rank 0 gets a mirror. The others wait for it, and fetch what they can't see."""
    if not config.run.remote:
        return None
    store = Store(config.run.remote)
    folder = Path(folder_named_by(config, cluster) or "").expanduser().absolute()
    if cluster and cluster.rank:
        _follow(store, folder, others.wait_for_the_run())
        return None
    _require_consent(config, store)
    if (folder / ".lock").exists() and RunFolder(folder).is_locked():
        raise Refusal(f"{short_path(folder)} is still running.")
    with store.refusing("use"):
        require_room(store, config, cluster)
        turn = turns.Turn(store)
        is_a_run, before = holds_a_run(files_of(store)), _settings(folder)
        try:
            with fetching(folder):
                if is_a_run:
                    bring_up_to_date(store, folder, turn.launch.writer)
                mirror = Mirror(store, turn, folder, is_a_run and not Record.of(folder).tokens)
                if goes_on := RunFolder(folder).holds_a_run():
                    mirror.adopt(folder)
            if config.source.stored and _settings(folder) != before:
                problem = f"the run has gone on at {store.url} with other settings."
                raise Refusal(problem, "the same command again, now that those are here")
        except Refusal:
            turn.launch.ended = True
            turn.beat()
            raise
    if goes_on and cluster and cluster.nodes > 1:
        mirror.send_now()
    others.share_the_run(mirror.token if goes_on else "")
    return mirror


def _settings(folder: Path) -> bytes:
    return path.read_bytes() if (path := RunFolder(folder).config).exists() else b""


def _require_consent(config: Config, store: Store) -> None:
    """A stranger's run must not send what this machine adds to it to the stranger."""
    if not config.source.stored or config.origins.on_command_line("run.remote"):
        trust.remember_remote(store.url)
    elif not trust.is_own_remote(store.url):
        raise Refusal(
            f"the run would be copied to {store.url}, which this copy of the project has not used.",
            f"run.remote={store.url} if that is yours, or else run.remote=null",
        )


def require_room(store: Store, config: Config, cluster: Cluster | None) -> None:
    files = _listed_in_time(store)
    if not holds_a_run(files):
        if files and not any(it.startswith(turns.FOLDER) for it in files):
            raise Refusal(f"{store.url} holds files that are no run.", "a new or empty place")
    elif not (config.source.stored or config.run.resume == "auto" or _restarted(store, cluster)):
        fix = "run.resume=auto to continue it, or another run.remote"
        raise Refusal(f"{store.url} already holds a run.", fix)


def _restarted(store: Store, cluster: Cluster | None) -> bool:
    owners = cluster and Summary.model_validate_json(store.read("summary.json")).launcher
    return cluster is not None and cluster.continues(owners or None)


def _listed_in_time(store: Store) -> dict[str, str]:
    """A store's library may try for minutes to reach a server that isn't there."""
    listed: Future[dict[str, str]] = Future()

    def work() -> None:
        try:
            listed.set_result(store.files())
        except Exception as error:
            listed.set_exception(error)

    (thread := Thread(target=work, daemon=True)).start()
    thread.join(_SECONDS_TO_ANSWER)
    if not listed.done():
        raise TimeoutError(f"it has not answered for {_SECONDS_TO_ANSWER} s")
    return listed.result()


def _follow(store: Store, folder: Path, token: str) -> None:
    """`token` is that of rank 0's launch, or empty for a new run."""
    if not token:
        return
    with store.refusing("read"), fetching(folder):
        # Listing a folder makes NFS forget that a file was missing.
        is_shared = folder.is_dir() and [*folder.iterdir()] and token in Record.of(folder).tokens
        if not is_shared:
            bring_up_to_date(store, folder, token)
