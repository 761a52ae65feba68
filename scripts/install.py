"""Create .venv and install the project into it: `python scripts/install.py [EXTRA]`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST_PYTHON = (3, 11)
LOCK_FILE = "requirements.lock"  # written by `make lock`


def run(*command: object, hint: str) -> None:
    if subprocess.run(
        [str(word) for word in command], cwd=ROOT, stdout=sys.stderr, check=False
    ).returncode:
        sys.exit(f"error: set-up failed. {hint}")


def install(extra: str) -> None:
    uv = None if os.environ.get("USE_UV") == "0" else shutil.which("uv")
    if not (PYTHON.exists() and (uv or PYTHON.with_stem("pip").exists())):
        if uv:  # with pip, which our error messages tell people to use
            python = ["--python", sys.executable] if sys.version_info >= OLDEST_PYTHON else []
            create = [uv, "venv", "--seed", "--allow-existing", *python, VENV]
            run(*create, hint="USE_UV=0 uses pip instead.")
        elif sys.version_info < OLDEST_PYTHON:
            sys.exit(
                f"error: this project needs Python 3.11 or newer, not {sys.version.split()[0]}.\n"
                "  try: make install SYSTEM_PYTHON=python3.11"
            )
        else:
            hint = "On Debian and Ubuntu, venv comes with `apt install python3-venv`."
            run(sys.executable, "-m", "venv", VENV, hint=hint)

    print("Installing into .venv. The first time, PyTorch takes a few minutes.", file=sys.stderr)
    pip = [uv, "pip", "install", "--python", PYTHON] if uv else [PYTHON, "-m", "pip", "install"]
    project = "." if extra == "base" else f".[{extra}]"
    pins, hint = [], "The installer's reason is above."
    if (ROOT / LOCK_FILE).exists():
        pins = ["--constraint", LOCK_FILE]
        hint += f" If a pin is in the way, remove its line from {LOCK_FILE}."
    run(*pip, "--quiet", *pins, "--editable", project, hint=hint)
    # make compares these files with pyproject.toml, so a second call installs nothing.
    for name in ("base", extra):
        (VENV / f"installed-{name}").touch()


if __name__ == "__main__":
    install(sys.argv[1] if len(sys.argv) > 1 else "base")
