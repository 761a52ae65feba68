"""Hand this program to a fork of server.py, and stand in for it until it ends.

A fork keeps the server's hash seed, 0, so a program that was started with another runs by itself.
"""

import os
import sys


def can_be_served():
    words = sys.orig_argv[1:]
    return (
        os.environ.get("PYTHONHASHSEED") == "0"
        and os.environ.get("PRELOADED_PREFIX") == sys.prefix
        and words
        and (words[0] in ("-c", "-m") or words[0].endswith(".py"))
        and "resource_tracker" not in " ".join(words)
    )


def stand_in():
    import json
    import signal
    import socket
    from contextlib import suppress
    from pathlib import Path

    files = [int(it.name) for it in Path("/proc/self/fd").iterdir() if it.exists()]
    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}
    settings = "encoding", "errors", "line_buffering", "write_through"
    program = {
        "command": sys.orig_argv,
        "environment": dict(os.environ),
        "files": files,
        "folder": str(Path.cwd()),
        "ignored": [it for it in catchable if signal.getsignal(it) == signal.SIG_IGN],
        "path": sys.path,
        "streams": [
            {it: getattr(stream, it) for it in settings} for stream in (sys.stdout, sys.stderr)
        ],
    }
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(os.environ["PRELOADED_SOCKET"])

    def pass_on(number, _):
        with suppress(ConnectionError):  # the program has just ended
            server.send(b"%d" % number)

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, catchable)
    socket.send_fds(server, [json.dumps(program).encode()], files)
    for number in catchable:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        code = int(server.recv(16))
    except ConnectionResetError:  # comes first if the server has closed with a signal unread
        code = int(server.recv(16))
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code


if can_be_served():
    status = 70
    try:
        status = stand_in()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)  # or Python would go on to run the program itself
