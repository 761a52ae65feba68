import errno
import os
import sys
from pathlib import Path

import pytest

from groundrod.runtime.common.storage import locks
from groundrod.runtime.common.storage.locks import Lock

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no flock")


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK])
def path(request, monkeypatch):
    def fail(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr("fcntl.flock", fail)
    monkeypatch.setattr(locks, "_SECONDS_BETWEEN_WRITES", 0.05)
    return Path(".lock")


def test_a_second_launch_is_kept_out_until_the_first_lets_go(path):
    first, second = Lock(path), Lock(path)
    assert not second.is_held()
    assert first.acquire()
    assert second.is_held()
    assert not second.acquire()
    first.release()
    assert not second.is_held()
    assert second.acquire()
    second.release()


def test_what_a_killed_launch_has_left_on_another_machine_keeps_no_one_out(path, monkeypatch):
    monkeypatch.setattr(locks, "_SECONDS_TO_WATCH", 0.3)
    path.write_text("its last words")
    lock = Lock(path)
    assert lock.acquire()
    lock.release()
