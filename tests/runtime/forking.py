"""Run a function in a fork of this process. As a pytest plugin, this does so for some tests."""

import inspect
import os
import sys
import traceback

import torch


def fork(function, out, err):
    if pid := os.fork():
        return pid
    code = 70
    try:
        os.setpgid(0, 0)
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


def pytest_configure(config):
    config.addinivalue_line("markers", "in_fork: trains or patches, so it runs in a fork")


def pytest_pyfunc_call(pyfuncitem):
    """Keep pytest's own process clean: after a backward pass, no fork of it could train."""
    if sys.platform != "linux" or not pyfuncitem.get_closest_marker("in_fork"):
        return None
    test = pyfuncitem.obj
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    status = os.waitpid(fork(lambda: test(**arguments) or 0, 1, 2), 0)[1]
    assert status == 0, "its traceback is in the captured output"
    return True
