"""Whether W&B can be used online."""

import threading
import urllib.error
import urllib.request
from contextlib import suppress

import wandb

CONNECT_SECONDS = 4


def why_not_online(verify: bool = False) -> str | None:
    """Return what stands in the way, if anything. `verify` has the server check the login."""
    session = wandb.setup().settings
    session.mode, url = "online", session.base_url
    try:
        if not wandb.login(prompt=False, verify=False):
            return "you are not logged in (`wandb login`)"
    except wandb.Error as error:
        return f"the login is not valid ({error})"
    answered = threading.Event()

    def knock() -> None:
        with suppress(OSError, ValueError):
            with suppress(urllib.error.HTTPError):  # any status is an answer
                urllib.request.urlopen(url, timeout=CONNECT_SECONDS).close()
            answered.set()

    # In a thread, because a name lookup ignores the timeout.
    thread = threading.Thread(target=knock, daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    if not answered.is_set():
        return f"{url} does not answer"
    if verify:
        wandb.login(prompt=False, verify=True)
    return None
