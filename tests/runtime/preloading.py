"""Spare new programs their imports of torch and Lightning, by running them in forks of a server.

Each still has its own memory, `__main__`, environment and files, and imports our code anew. But its
parent's child is only a stand-in, which passes on signals and the exit code. So this is not for a
test of the process tree, of memory, or of what happens before Lightning is imported.

As a program, this runs the command that it is given in that way.
"""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from groundrod.runtime.supervisor.allocator import ALLOCATOR

FOLDER = Path(__file__).with_name("preloaded")


@contextmanager
def server():
    """Yield a function that returns the variables with which programs use the server."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(address := f"{folder}/socket")
        listener.listen()

        def variables():
            paths = filter(None, [os.environ.get("PYTHONPATH"), str(FOLDER)])
            own = {"PRELOADED_PREFIX": sys.prefix, "PRELOADED_SOCKET": address}
            return own | {"PYTHONHASHSEED": "0", "PYTHONPATH": os.pathsep.join(paths)}

        settings = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            [sys.executable, FOLDER / "server.py", str(listener.fileno())],
            env=ALLOCATOR | dict(os.environ) | settings,
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            cwd=folder,
            start_new_session=True,
        ) as process:
            listener.close()  # so that a program fails at once if the server has
            yield variables
            with suppress(BrokenPipeError):  # forks of this process may hold the pipe open
                os.write(process.stdin.fileno(), b"end")


if __name__ == "__main__":
    with server() as variables:
        sys.exit(subprocess.call(sys.argv[1:], env=os.environ | variables()))
