"""Run a function in a fork of this process. As a pytest plugin, this does so for some tests."""

import gc
import inspect
import itertools
import os
import shutil
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import distributed

import preloading
from preloaded import huge_pages

BASELINES = "TEST_BASELINES"  # names the folder in which a session keeps its unbroken runs
PYTEST, FORKS = os.getpid(), itertools.count(1)


def fork(function, out, err):
    if os.getpid() == PYTEST and next(FORKS) % 25 == 3:  # a few forks don't repay it
        huge_pages.gather()
    if pid := os.fork():
        return pid
    code = 70
    try:
        gc.freeze()  # or a collection would copy all of pytest's memory, page by page
        os.setpgid(0, 0)
        os.fsync = os.fstat  # which fails alike. Only a power cut could tell the two apart.
        torch.set_num_threads(1)  # remakes torch's pool now, or autograd's threads race to do so
        for name, source, number in (("stdout", out, 1), ("stderr", err, 2)):
            os.dup2(source, number)
            setattr(sys, name, open(number, "w", 1, "utf-8", closefd=False))  # noqa: SIM115
        code = function()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def on_ranks(count, function):
    """Call `function(rank)` in `count` forks that form a gloo group, and require that all pass."""

    def join_and_call(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        options = {"rank": rank, "world_size": count, "timeout": timedelta(seconds=60)}
        distributed.init_process_group(
            "gloo", store=distributed.FileStore("ranks", count), **options
        )
        function(rank)
        distributed.barrier()
        return 0

    pids = [fork(partial(join_and_call, rank), 1, 2) for rank in range(count)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0] * count, "see the captured output"


def as_rank(rank, ranks):
    """Pretend to be a rank, for code that calls no collective."""
    fakes = {"is_initialized": lambda: True, "get_rank": lambda: rank}
    return patch.multiple(distributed, get_world_size=lambda: ranks, **fakes)


def pytest_configure(config):
    config.addinivalue_line("markers", "in_fork: trains or patches, so it runs in a fork")
    config.addinivalue_line("markers", "warm: its harness.train forks, where that is safe")
    config.addinivalue_line("markers", "preloaded(but=glob): its new programs skip their imports")
    if not hasattr(config, "workerinput"):  # the workers of xdist inherit the variable
        os.environ[BASELINES] = tempfile.mkdtemp(prefix="baselines-")
        config.add_cleanup(partial(shutil.rmtree, os.environ[BASELINES]))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests' imports make millions of objects that live to the end."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def warm_if_marked(request, monkeypatch):
    if sys.platform == "linux" and request.node.get_closest_marker("warm"):
        import warm

        monkeypatch.setattr(request.module, "train", warm.train)


@pytest.fixture(scope="session")
def preloading_server():
    with preloading.server() as variables:
        yield variables


@pytest.fixture(autouse=True)
def preloaded_if_marked(request, monkeypatch):
    mark = request.node.get_closest_marker("preloaded") if sys.platform == "linux" else None
    if mark and not fnmatchcase(request.node.name, mark.kwargs.get("but", "")):
        for name, value in request.getfixturevalue("preloading_server")().items():
            monkeypatch.setenv(name, value)
        monkeypatch.syspath_prepend(preloading.FOLDER)  # run() makes its PYTHONPATH from this


@pytest.fixture
def hurried_deadlocks(monkeypatch):
    """Forked supervisors wait for a deadlock by a fast clock. Returns how many times faster."""
    from groundrod.runtime.supervisor.deadlock import DeadlockWatch

    monkeypatch.setattr(DeadlockWatch, "clock", staticmethod(lambda: 4 * time.monotonic()))
    return 4


def pytest_pyfunc_call(pyfuncitem):
    """Keep pytest's own process clean: after a backward pass, no fork of it could train."""
    if sys.platform != "linux" or not pyfuncitem.get_closest_marker("in_fork"):
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    status = os.waitpid(fork(lambda: test(**arguments) or 0, 1, 2), 0)[1]
    assert status == 0, "its traceback is in the captured output"
    return True
