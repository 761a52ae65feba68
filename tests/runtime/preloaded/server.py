"""Import the libraries once, and run each program that sitecustomize.py sends in a fork.

It imports nothing of ours or of a test's. It ends, with all its forks, on any input, or its end.
"""

import atexit
import faulthandler
import fcntl
import gc
import io
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

import huge_pages

LIBRARIES = ("lightning.pytorch", "torch._dynamo", "wandb")


def serve(listener):
    """Return only in a fork, with its program and that program's open files."""
    running = {}  # by pid: the connection to the stand-in, and a descriptor that shows the end
    while True:
        watched = [sys.stdin, listener, *(it for pair in running.values() for it in pair)]
        ready = select.select(watched, [], [])[0]
        for pid, (connection, ended) in list(running.items()):
            if ended not in ready:
                if connection not in ready and sys.stdin not in ready:
                    continue
                with suppress(ConnectionError):
                    if sys.stdin not in ready and (number := connection.recv(16)):
                        os.kill(pid, int(number))
                        continue
                os.killpg(pid, signal.SIGKILL)  # as its stand-in was
            with connection, suppress(ConnectionError):
                connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os.close(ended)
            del running[pid]
        if sys.stdin in ready:
            os._exit(0)
        if listener not in ready:
            continue
        connection = listener.accept()[0]
        text, files, *_ = socket.recv_fds(connection, 2**20, 250)
        if not text:
            continue
        if not (pid := os.fork()):
            os.setpgid(0, 0)
            for each in (listener, connection, *(it for it, _ in running.values())):
                each.close()
            return json.loads(text), files
        os.setpgid(pid, pid)
        running[pid] = connection, os.pidfd_open(pid)
        for number in files:
            os.close(number)


def take_over(program, files, set_by_imports):
    """Become the process that Python would have started."""
    above = max(files + program["files"]) + 1
    copies = [fcntl.fcntl(it, fcntl.F_DUPFD, above) for it in files]
    for number in files:
        os.close(number)
    for copy, number in zip(copies, program["files"], strict=True):
        os.dup2(copy, number)
        os.close(copy)
    for stream, settings in zip((sys.stdout, sys.stderr), program["streams"], strict=True):
        file = open(stream.fileno(), "wb", 0 if settings["write_through"] else -1, closefd=False)  # noqa: SIM115
        stream.__init__(file, **settings)  # in place, since the libraries' loggers hold it
    os.chdir(program["folder"])
    os.environ.clear()
    os.environ.update(set_by_imports | program["environment"])
    for number in program["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    if os.environ.get("PYTHONFAULTHANDLER"):
        faulthandler.enable()
    sys.orig_argv, sys.path[:] = program["command"], program["path"]
    sys.path_importer_cache.clear()


def repeat_what_imports_do():
    import numpy as np
    import torch
    from lightning.fabric.utilities import rank_zero

    multiprocessing.process.ORIGINAL_DIR, tempfile.tempdir = str(Path.cwd()), None
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0)))))
    torch.default_generator.seed()
    np.random.seed()


def run(first, *others):
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    if first == "-m":
        sys.path.insert(0, str(Path.cwd()))
        sys.argv[:] = [first, *others[1:]]
        runpy._run_module_as_main(others[0])
    elif first == "-c":
        sys.path.insert(0, "")
        sys.argv[:] = [first, *others[1:]]
        exec(others[0], vars(main))
    else:
        sys.path.insert(0, str(Path(first).resolve().parent))
        sys.argv[:], main.__file__ = [first, *others], str(Path(first).absolute())
        exec(compile(Path(first).read_bytes(), main.__file__, "exec"), vars(main))


def exit_code(words):
    try:
        run(*words)
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    else:
        return 0
    return 1


def end(code):
    """End as Python does, but free nothing: that would copy the server's memory, page by page."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for each in (*gc.get_objects(), sys.stdout, sys.stderr):
        if issubclass(type(each), io.IOBase):
            with suppress(Exception):
                each.flush()
    os._exit(code)


if __name__ == "__main__":
    listener, before = socket.socket(fileno=int(sys.argv[1])), set(os.environ)
    gc.disable()
    for name in LIBRARIES:
        import_module(name)
    gc.freeze()
    gc.enable()
    huge_pages.gather()
    set_by_imports = {name: os.environ[name] for name in os.environ.keys() - before}
    take_over(*serve(listener), set_by_imports)
    repeat_what_imports_do()
    end(exit_code(sys.orig_argv[1:]))
