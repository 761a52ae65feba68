"""A program that the server runs behaves as one that Python has started."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from warm import linux

pytestmark = [linux, pytest.mark.preloaded]
SHOWS = """
import atexit, os, sys
atexit.register(print, "at exit", "lightning" in sys.modules)
print(__name__, sys.argv, sys.path, os.getcwd(), os.environ["WORD"], input())
os.write(int(sys.argv[1]), b"passed on")
left_open = open("notes", "w")
left_open.write("kept")
sys.exit(3)
"""


def outcome(words, seed):
    environment = os.environ | {"WORD": "word", "PYTHONHASHSEED": seed}
    with Path("file").open("wb") as file:
        os.dup2(file.fileno(), 200)
    options = {"input": "typed", "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run(
        [sys.executable, *words, "200"], env=environment, pass_fds=[200], **options
    )
    os.close(200)
    assert (done.returncode, done.stderr) == (3, "")
    assert (Path("file").read_text(), Path("notes").read_text()) == ("passed on", "kept")
    return done.stdout.rsplit(maxsplit=1)


@pytest.mark.parametrize(
    "words", [["shows.py"], ["-m", "shows"], ["-c", SHOWS]], ids=["file", "-m", "-c"]
)
def test_it_differs_only_by_its_imports(words):
    Path("shows.py").write_text(SHOWS)
    (served, imported), (alone, imported_alone) = outcome(words, "0"), outcome(words, "1")
    assert (served, imported, imported_alone) == (alone, "True", "False")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_signal_for_the_stand_in_ends_the_program(name):
    waits = "import os, time; print(os.getpid(), flush=True); time.sleep(200)"
    with subprocess.Popen([sys.executable, "-c", waits], stdout=subprocess.PIPE) as process:
        program = psutil.Process(int(process.stdout.readline()))
        assert program.pid != process.pid
        process.send_signal(getattr(signal, name))
        assert process.wait(30) == -getattr(signal, name)
        program.wait(30)


def test_programs_draw_their_own_random_numbers():
    draws = "import numpy, random, torch\n"
    draws += "print(random.random(), numpy.random.rand(), torch.rand(()).item())"
    first, second = (subprocess.check_output([sys.executable, "-c", draws]).split() for _ in "ab")
    assert set(first).isdisjoint(second)
